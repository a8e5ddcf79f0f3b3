"""Undoing a step that was begun, and knowing when that can no longer be done."""

from torch import nn
from torch.optim import Optimizer

from base.stateful import StatefulParts
from base.step.parameters import TrainedParameters
from utils.hardware.gradients import is_sharded
from utils.tensors import tensors_in
from utils.types import State


class BufferBackup:
    """A copy of the buffers that a model's state_dict holds, such as batch norm's running statistics."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        saved = model.state_dict().keys()
        self.names = [name for name, _ in model.named_buffers() if name in saved]
        self.save()

    def save(self) -> None:
        self.copies = [self.model.get_buffer(name).clone() for name in self.names]

    def restore(self) -> None:
        for name, copy in zip(self.names, self.copies, strict=True):
            self.model.get_buffer(name).detach().copy_(copy)


class Rollback:
    """Until its update, a step changes only what is cheap to keep, so the last whole step can be had back."""

    def __init__(self, parameters: TrainedParameters, stateful: StatefulParts) -> None:
        self.parameters = parameters
        self.stateful = stateful
        self.buffers = BufferBackup(parameters.model)
        self._is_changing = False
        self._at_start: object = None  # of the step under way
        self._snapshot: dict[str, State] = {}
        self._passes_at_start = 0
        self._checksum: str | None = None
        self._watched: list[Optimizer] = []

    @property
    def sees_steps(self) -> bool:
        """Whether the loop calls `start_step`, so that it is known where a step begins."""
        return bool(self._watched)

    def start_step(self) -> None:
        for optimizer in self.parameters.optimizers:
            if optimizer not in self._watched:
                optimizer.register_step_pre_hook(lambda *_: self.begin_change())
                self._watched.append(optimizer)
        self.buffers.save()
        self._snapshot = self.stateful.snapshot()
        self._at_start = self._versions()
        self._passes_at_start = self.parameters.backward_passes
        self._is_changing = False
        self._checksum = None

    def begin_change(self) -> None:
        """From here to `end_change`, the run's state is that of no whole step."""
        self._is_changing = True

    def end_change(self, watch_weights: bool = False) -> None:
        """Watch them during a validation, which the user's code may give other weights, such as an average."""
        self._is_changing = False
        self._at_start = None
        self._checksum = None
        if watch_weights:
            self._checksum = self._sum_of_weights()

    def _sum_of_weights(self) -> str:
        weights = [parameter.detach() for parameter in self.parameters.model.parameters() if not is_sharded(parameter)]
        return repr(float(sum(weight.sum().float() for weight in weights)))  # as text, so that NaN equals NaN

    def weights_have_changed(self) -> bool:
        return self._checksum is not None and self._checksum != self._sum_of_weights()

    def _versions(self) -> object:
        """torch counts the times that a tensor is changed in place."""
        return [tensor._version for tensor in [*self.parameters.model.parameters(), *tensors_in(self._snapshot)]]

    def undo(self) -> bool:
        """Go back to the last whole step. False if something has changed that cannot be put back."""
        if self._is_changing or self.weights_have_changed():
            return False
        if self._at_start is not None:
            # A second backward pass usually follows a change to the weights, which .data would hide from us.
            if self.parameters.backward_passes > self._passes_at_start + 1 or self._versions() != self._at_start:
                return False
            self.buffers.restore()
            self.stateful.put_back(self._snapshot)
        self._at_start = None
        self.parameters.model.zero_grad()
        for optimizer in self.parameters.optimizers:
            optimizer.zero_grad()
        return True
