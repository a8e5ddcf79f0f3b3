"""`trainer.stateful`: how its parts get into a checkpoint and out again."""

from collections import deque
from collections.abc import Mapping
from typing import TypeAlias, cast

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from base.contracts import Stateful
from utils.errors import CheckpointError, ConfigError, format_names, one_line
from utils.hardware.parallel import Parallel
from utils.log import log
from utils.run.checkpoint import checked_serializable, from_serializable
from utils.tensors import map_tensors
from utils.types import Checkpoint, Json, State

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

    def check(self, optimizers: list[Optimizer]) -> None:
        """Refuse now what would otherwise fail at the first checkpoint. `optimizers` are those that the loop steps."""
        if not set(map(id, optimizers)) <= set(map(id, self.values())):
            raise ConfigError('An optimizer in self.optimizers must be saved too: self.stateful["name"] = it.')
        for name in self._users():
            part = self[name]
            if isinstance(part, Optimizer) and part not in optimizers:
                log.warning(
                    'stateful["%s"] is not in self.optimizers, so the loop neither unscales nor steps it.', name
                )
            self.parallel.check_state(name, checked_serializable(self._state_of(part), name), part)

    def snapshot(self) -> dict[str, State]:
        """Return the state of the user's parts, for `put_back`. All but its tensors are copies, so it is quick."""
        names = [name for name in self._users() if not isinstance(self[name], Optimizer)]
        return {name: checked_serializable(self._state_of(self[name]), name) for name in names}

    def put_back(self, snapshot: dict[str, State]) -> None:
        for name, state in snapshot.items():
            self._load(name, self[name], state)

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
            elif saved[name] or (isinstance(part, dict) and name not in _OWN_KEYS):
                self._load(name, part, cast(State, saved[name]))
        self._unclaimed = {name: state for name, state in checkpoint["stateful"].items() if name not in self}
        if self._unclaimed:
            log.warning(
                f"The run had {format_names(self._unclaimed)} in trainer.stateful, and this trainer does not. "
                "That state stays in the checkpoints, but no longer changes."
            )

    def _load(self, name: str, part: Part, state: State) -> None:
        state = from_serializable(state)
        try:
            if part is self.parallel.optimizer:
                self.parallel.load_optimizer_state(state)
            elif isinstance(part, Stateful):
                part.load_state_dict(state)
            else:
                _restored(part, state, self.parallel.device)
        except (ValueError, RuntimeError, LookupError, TypeError, AttributeError) as error:
            raise CheckpointError(
                f"The checkpoint's {name} does not fit this trainer's: {one_line(error)}\n"
                "Undo the change to the code, or start a new run from these weights with --init."
            ) from error


def _restored(current: object, saved: Json, device: torch.device) -> Json:
    """Return `current`, changed in place to hold `saved` wherever that can be done, as other names may refer to it."""
    if isinstance(current, dict) and isinstance(saved, dict):
        olds = dict(current)
        current.clear()
        for key, value in saved.items():
            current[key] = _restored(olds.get(key), value, device)
    elif isinstance(current, list | deque) and isinstance(saved, list | deque):
        olds = dict(enumerate(current))
        current.clear()
        current.extend(_restored(olds.get(index), value, device) for index, value in enumerate(saved))
    elif isinstance(current, Tensor | np.ndarray) and (current.shape, current.dtype) == (
        getattr(saved, "shape", None),
        getattr(saved, "dtype", None),
    ):
        with torch.no_grad():
            current[...] = saved.to(current.device) if isinstance(saved, Tensor) else saved
    else:
        return map_tensors(lambda tensor: tensor.to(current.device if isinstance(current, Tensor) else device), saved)
    return current
