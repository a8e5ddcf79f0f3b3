"""Keeping the optimizers, the scheduler and DDP in step with which parameters are being trained."""

import itertools
from collections.abc import Iterator, Mapping

from torch import Tensor, nn
from torch.optim import Optimizer

from utils.config.optimizer import GroupRules
from utils.errors import CheckpointError, ConfigError, format_names
from utils.hardware.gradients import average_gradients
from utils.hardware.parallel import Parallel
from utils.log import log
from utils.run.schedule import LRSchedule
from utils.types import JsonObject, State


def _held_by(optimizers: list[Optimizer]) -> list[Tensor]:
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return [parameter for group in groups for parameter in group["params"]]


class TrainedParameters:
    """Iterates over the model's parameters, and then the others that an optimizer holds, such as the loss's.

    A parameter that is unfrozen joins the main optimizer in a new group, with the settings of its config. Such
    changes are this object's state, so a resumed run makes them again before its optimizer is loaded.
    """

    def __init__(
        self,
        parallel: Parallel,
        optimizers: list[Optimizer],
        schedule: LRSchedule,
        rules: GroupRules | None,
        stateful: Mapping[str, object],
    ) -> None:
        """`optimizers` and `stateful` are the trainer's own, which may grow. The first optimizer is the main one."""
        self.parallel = parallel
        self.model = parallel.model
        self.optimizers = optimizers
        self.optimizer = optimizers[0]
        self.schedule = schedule
        self.rules = rules
        self.stateful = stateful
        self.loss: nn.Module | None = None
        self.backward_passes = 0  # over whole batches, counted by `refresh`

        self._first_groups = len(self.optimizer.param_groups)
        self._first_names = set(self.model.state_dict())
        # If one of these is in no optimizer, it was left out on purpose.
        self._first_trainable = {parameter for parameter in self.model.parameters() if parameter.requires_grad}
        self._flags_at_start: dict[str, bool] = {}
        self._outside: list[Tensor] = []  # of the model
        self._frozen: list[Tensor] = []
        self._layout: object = None

    def __iter__(self) -> Iterator[Tensor]:
        return itertools.chain(self.model.parameters(), self._outside)

    def _modules(self) -> dict[str, nn.Module]:
        """Those whose weights are saved, by the prefix of their parameters' names."""
        modules = {"": self.model}
        for name, part in {**self.stateful, "loss": self.loss}.items():
            if isinstance(part, nn.Module) and part is not self.model:
                modules[f"{name}:"] = part
        return modules

    def _by_name(self) -> dict[str, nn.Parameter]:
        return {
            prefix + name: parameter
            for prefix, module in self._modules().items()
            for name, parameter in module.named_parameters()
        }

    def start(self) -> None:
        """Call once the user's code has set things up, and before anything is restored."""
        self._flags_at_start = {name: parameter.requires_grad for name, parameter in self._by_name().items()}
        self._first_trainable = {parameter for parameter in self._first_trainable if parameter.requires_grad}
        self._leave_to_other_optimizers()
        self._accept_repeated_groups()
        saved = set(self._by_name().values())
        if unsaved := [parameter for parameter in _held_by(self.optimizers) if parameter not in saved]:
            raise ConfigError(
                f"The optimizer has {len(unsaved)} parameters that are not the model's, "
                "so checkpoints would lack them. "
                'Put their module in trainer.stateful["name"].'
            )

    def refresh(self) -> None:
        """Take up whatever was frozen, unfrozen or added to an optimizer since the last call."""
        self.backward_passes += 1
        if self._layout == self._current_layout():
            return
        if added := self.model.state_dict().keys() - self._first_names:
            raise ConfigError(
                f"{format_names(sorted(added), 3)} joined the model after the trainer was built, "
                "so its checkpoints would "
                "not load. Make layers in the model's constructor, or keep them apart in trainer.stateful."
            )
        self._frozen = [parameter for parameter in self.model.parameters() if not parameter.requires_grad]
        self._first_trainable.difference_update(self._frozen)
        self._leave_to_other_optimizers()
        self._add_unfrozen()
        self._added_groups()  # which refuses a group that could not be restored
        self.schedule.update_added_groups()
        self.parallel.refresh()
        in_model = set(self.model.parameters())
        self._outside = [parameter for parameter in _held_by(self.optimizers) if parameter not in in_model]
        self._layout = self._current_layout()

    def _current_layout(self) -> object:
        flags = [parameter.requires_grad for module in self._modules().values() for parameter in module.parameters()]
        return flags, [len(optimizer.param_groups) for optimizer in self.optimizers]

    def _leave_to_other_optimizers(self) -> None:
        """The main optimizer is built on the whole model, and a parameter must not be updated twice."""
        taken = set(_held_by(self.optimizers[1:]))
        for group in self.optimizer.param_groups:
            group["params"] = [parameter for parameter in group["params"] if parameter not in taken]
        for parameter in taken:
            self.optimizer.state.pop(parameter, None)

    def _add_unfrozen(self) -> None:
        """The loss's parameters join in the same way."""
        others = [part for part in self.stateful.values() if isinstance(part, Optimizer)]
        settled = self._first_trainable | set(_held_by(self.optimizers + others))
        for module in (self.model, self.loss):
            if module is None:
                continue
            new = [(name, p) for name, p in module.named_parameters() if p.requires_grad and p not in settled]
            if not new:
                continue
            groups: list[JsonObject] = [{"params": [parameter for _, parameter in new]}]
            if self.rules:
                groups = self.rules.groups(module, new)
            for group in groups:
                self.optimizer.add_param_group(group)
            settled.update(parameter for _, parameter in new)
            log.info("Now training %s too.", format_names([name for name, _ in new], 3))

    def sync_gradients(self) -> None:
        """DDP and FSDP see only the model's parameters."""
        average_gradients(self._outside)
        for parameter in self._frozen:  # one that the forward pass has unfrozen joins in at the next step
            parameter.grad = None

    def _added_groups(self) -> list[list[str]]:
        names: dict[Tensor, str] = {parameter: name for name, parameter in reversed(self._by_name().items())}
        groups = self.optimizer.param_groups[self._first_groups :]
        if any(parameter not in names for group in groups for parameter in group["params"]):
            raise ConfigError(
                "add_param_group: these parameters are not the model's, so checkpoints would lack them. "
                'Before training starts, put their module in trainer.stateful["name"].'
            )
        return [[names[parameter] for parameter in group["params"]] for group in groups]

    def state_dict(self) -> State:
        flags = {name: parameter.requires_grad for name, parameter in self._by_name().items()}
        changed = {name: flag for name, flag in flags.items() if flag != self._flags_at_start.get(name, flag)}
        return {"requires_grad": changed, "added_groups": self._added_groups()}

    def load_state_dict(self, state: State) -> None:
        parameters = self._by_name()
        named = [*state["requires_grad"], *itertools.chain(*state["added_groups"])]
        if missing := [name for name in named if name not in parameters]:
            raise CheckpointError(f"The run was training {format_names(missing, 3)}, which this trainer lacks.")
        for name, flag in state["requires_grad"].items():
            parameters[name].requires_grad_(flag)
        # The groups that the user's code adds before training are there already.
        present = len(self.optimizer.param_groups) - self._first_groups
        for names in state["added_groups"][present:]:
            self.optimizer.add_param_group({"params": [parameters[name] for name in names]})

    def _accept_repeated_groups(self) -> None:
        """A run that resumes in the middle of an epoch repeats the code at its start, which may add a group again."""
        add_param_group = self.optimizer.add_param_group

        def add_unless_there(param_group: JsonObject) -> None:
            parameters = param_group["params"]
            if isinstance(parameters, Tensor):
                parameters = [parameters]
            parameters = list(parameters)
            added = [group["params"] for group in self.optimizer.param_groups[self._first_groups :]]
            if list(map(id, parameters)) not in [list(map(id, group)) for group in added]:
                add_param_group(param_group | {"params": parameters})

        self.optimizer.add_param_group = add_unless_there  # type: ignore[method-assign]
