"""`trainer.stateful`: how its parts get into a checkpoint and out again."""

from collections.abc import Mapping
from typing import TypeAlias, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from base.contracts import Stateful
from utils.errors import CheckpointError, ConfigError, listing, one_line
from utils.hardware.gradients import is_sharded
from utils.hardware.parallel import Parallel
from utils.log import log
from utils.run.checkpoint import checked_plain, with_arrays
from utils.tensors import map_tensors, tensors_in, to_device
from utils.types import Checkpoint, State

Part: TypeAlias = Stateful | State

# The trainer's own parts, each with its key in a checkpoint. The user's go under "stateful".
_OWN_KEYS = {
    "model": "state_dict",
    **{name: name for name in ("progress", "parameters", "optimizer", "lr_scheduler", "scaler", "loss")},
}


class StatefulParts(dict[str, Part]):
    """What a checkpoint saves, by name. They are restored in this order."""

    def __init__(self, parallel: Parallel) -> None:
        super().__init__()
        self.parallel = parallel
        self._unclaimed: dict[str, State] = {}  # in the checkpoint, but with no part to take it

    def __setitem__(self, name: str, part: Part) -> None:
        if name in _OWN_KEYS and self.get(name, part) is not part:
            raise ConfigError(f'stateful["{name}"] is the trainer\'s own. Give yours another name.')
        if not isinstance(part, Stateful | dict):
            raise ConfigError(
                f'stateful["{name}"] must have state_dict and load_state_dict, and a {type(part).__name__} does not. '
                f'Put it in a dict, which is saved as it is: stateful["{name}"] = {{"value": ...}}.'
            )
        super().__setitem__(name, part)

    def _users(self) -> list[str]:
        return [name for name in self if name not in _OWN_KEYS]

    def check(self) -> None:
        """Refuse now what would otherwise fail at the first checkpoint."""
        for name in self._users():
            part = self[name]
            state = checked_plain(self._state_of(part), name)
            tensors = tensors_in([state, getattr(part, "param_groups", None)])
            if any(map(is_sharded, tensors)):
                problem = f'stateful["{name}"] holds sharded tensors, which cannot be saved'
                raise ConfigError(f'{problem}. Set trainer.strategy to "ddp" or "zero".')

    def versions(self) -> list[object]:
        """Changes when one of the user's parts does. It reads no tensor, so it is cheap enough for every step."""
        states = [self._state_of(self[name]) for name in self._users() if not isinstance(self[name], Optimizer)]
        return [repr(map_tensors(lambda tensor: (tensor.data_ptr(), tensor._version), state)) for state in states]

    def _state_of(self, part: Part) -> Mapping[str, object]:
        # These two may be spread over the processes.
        if part is self.parallel.model:
            return self.parallel.model_state()
        if part is self.parallel.optimizer:
            return self.parallel.optimizer_state()
        if isinstance(part, Stateful):
            return part.state_dict()
        return part

    def collect(self) -> Checkpoint:
        """Every process must call it."""
        states = {name: self._state_of(part) for name, part in self.items()}
        checkpoint = {key: states.pop(name) for name, key in _OWN_KEYS.items() if name in states}
        checkpoint["stateful"] = self._unclaimed | states
        return cast(Checkpoint, checkpoint)

    def restore(self, checkpoint: Checkpoint, done: tuple[str, ...]) -> None:
        """All but the parts named in `done`."""
        saved = {name: checkpoint.get(key) for name, key in _OWN_KEYS.items()} | checkpoint["stateful"]
        for name, part in self.items():
            if name in done:
                continue
            if name not in saved:
                log.warning('The checkpoint has no stateful["%s"], so that starts afresh.', name)
            elif saved[name]:
                self._load(name, part, cast(State, saved[name]))
        self._unclaimed = {name: state for name, state in checkpoint["stateful"].items() if name not in self}
        if self._unclaimed:
            log.warning(
                f"The run had {listing(self._unclaimed)} in trainer.stateful, and this trainer does not. "
                "That state stays in the checkpoints, but no longer changes."
            )

    def _load(self, name: str, part: Part, state: State) -> None:
        state = with_arrays(state)
        try:
            if part is self.parallel.optimizer:
                self.parallel.load_optimizer_state(state)
            elif isinstance(part, Stateful):
                part.load_state_dict(state)
            else:
                for key, value in state.items():
                    on_device = any(tensor.device.type != "cpu" for tensor in tensors_in(part.get(key)))
                    part[key] = to_device(value, self.parallel.device) if on_device else value
        except (ValueError, RuntimeError, LookupError, TypeError) as error:
            raise CheckpointError(
                f"The checkpoint's {name} does not fit this trainer's: {one_line(error)}\n"
                "Undo the change to the code, or start a new run from these weights with --init."
            ) from error


class UnsavedStateCheck:
    """Warns of an attribute that the user gave the trainer, if it changes in training and is not being saved."""

    def __init__(self, attributes: dict[str, object], parts: StatefulParts) -> None:
        """`attributes` is the trainer's own __dict__, before the user has added to it."""
        self.attributes = attributes
        self.parts = parts
        self.ignored = set(attributes)
        self.at_start: dict[str, str] = {}

    def start(self) -> None:
        self.at_start = self._summaries()

    def warn(self) -> None:
        for name, summary in self._summaries().items():
            if summary != self.at_start.get(name):
                self.ignored.add(name)
                log.warning(
                    f"The trainer's {name} changes in training but is in no checkpoint, so a resume would lose it. "
                    "Keep it in self.stateful."
                )

    def _summaries(self) -> dict[str, str]:
        parts = list(self.parts.values())
        # What lies inside a saved module is saved too.
        for module in [part for part in parts if isinstance(part, nn.Module)]:
            parts += [*module.modules(), *module.parameters(), *module.buffers()]  # type: ignore[list-item]
        saved = set(map(id, parts))
        summaries = {}
        for name, value in self.attributes.items():
            if name not in self.ignored and (summary := _summary(value, saved)):
                summaries[name] = summary
        return summaries


def _summary(value: object, saved: set[int]) -> str:
    """Text that changes when the numbers in `value` do, leaving out the objects whose ids are in `saved`."""
    if id(value) in saved:
        return ""
    if isinstance(value, Optimizer):
        value = list(value.state.values())
    elif isinstance(value, nn.Module):
        value = [*value.parameters(), *value.buffers()]
    elif isinstance(value, Stateful):
        value = value.state_dict()
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return "".join(_summary(item, saved) for item in value)
    if isinstance(value, Tensor) and not is_sharded(value):
        return f"{value.detach().abs().sum(dtype=torch.float32).item()},"
    if isinstance(value, int | float):
        return f"{value},"
    return ""
