"""Building an optimizer, with its parameters in groups by the `weight_decay` and `groups` of its config."""

import re
from collections.abc import Iterable, Mapping
from typing import Protocol, cast, runtime_checkable

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn
from torch.optim import Optimizer

from utils.config.binding import Binding, Defaults
from utils.config.schema import OptimizerSection
from utils.errors import ConfigError, format_names
from utils.types import Built, JsonObject
from utils.validation import Signature, validate

_NORMS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.modules.batchnorm._NormBase)

NamedParameters = Iterable[tuple[str, nn.Parameter]]


@runtime_checkable
class SortsParameters(Protocol):
    """An optimizer class that needs some of a model's parameters in groups of their own."""

    def group_settings(self, model: nn.Module, vectors: set[Tensor]) -> dict[Tensor, JsonObject]:
        """Return the settings of those parameters. `vectors` are the biases and the normalisation weights."""


class GroupRules:
    """Kept after the optimizer is built, so that parameters which are unfrozen later get the same settings."""

    def __init__(self, binding: Binding, has_old_rules: bool) -> None:
        self.has_old_rules = has_old_rules  # which went by shape and by torch's own classes alone
        self.path = path = binding.path
        self.optimizer_class = binding.target
        own_keys = {key: binding.spec[key] for key in OptimizerSection.__annotations__ if key in binding.spec}
        spec = Signature(OptimizerSection).check(own_keys, path)

        # None leaves weight decay to the optimizer, which applies it to every parameter.
        self.weight_decay: float | None = None
        if "weight_decay" in spec and binding.takes("weight_decay") and "weight_decay" not in binding.args:
            self.weight_decay = spec["weight_decay"] or 0.0
        elif spec.get("weight_decay") is not None:
            problem = f"also set in {path}.args" if binding.takes("weight_decay") else "not supported by this type"
            raise ConfigError(f"{path}.weight_decay is {problem}. Remove it.")

        self.patterns = []
        self.settings = []
        for index, entry in enumerate(spec.get("groups") or []):
            settings = dict(entry)
            try:
                self.patterns.append(re.compile(settings.pop("pattern")))
            except (KeyError, TypeError, re.error) as error:
                problem = f'needs a "pattern", a regular expression for names ({error})'
                raise ConfigError(f"{path}.groups.{index}: {problem}.") from None
            for key in settings.keys() & {"lr", "weight_decay"}:  # torch checks only those in args
                validate(settings[key], NonNegativeFloat, f"{path}.groups.{index}.{key}")
            self.settings.append(binding.signature.check(settings, f"{path}.groups.{index}"))

    def trainable_groups(self, model: nn.Module, loss: object = None) -> list[JsonObject]:
        """Return the first groups. A rule may be meant for frozen parameters or the loss's, which join later."""
        names = [name for name, _ in model.named_parameters()]
        used = set(map(self._rule_for, [*names, *dict(module_of(loss).named_parameters())]))
        for index, pattern in enumerate(self.patterns):
            if index not in used:
                raise ConfigError(
                    f"{self.path}.groups.{index}: {pattern.pattern!r} matches no parameter that is left. "
                    f"The names look like: {format_names(names[:2] + names[-2:])}."
                )
        return self.groups(model, [pair for pair in model.named_parameters() if pair[1].requires_grad])

    def groups(self, model: nn.Module, parameters: NamedParameters) -> list[JsonObject]:
        """Return the groups for some of `model`'s parameters."""
        vectors: set[Tensor] = {parameter for parameter in model.parameters() if parameter.ndim < 2}
        for module in model.modules():
            if isinstance(module, _NORMS):
                vectors.update(module.parameters())
            for name, parameter in module.named_parameters(recurse=False):
                if not self.has_old_rules and (name.endswith("bias") or type(module).__name__.endswith("Norm")):
                    vectors.add(parameter)
        special: dict[Tensor, JsonObject] = {}
        if isinstance(self.optimizer_class, SortsParameters):
            special = self.optimizer_class.group_settings(model, vectors)

        groups: dict[tuple[int, bool, bool], JsonObject] = {}
        for name, parameter in parameters:
            settings = dict(special.get(parameter, {}))
            if self.weight_decay is not None:
                settings["weight_decay"] = 0.0 if parameter in vectors else self.weight_decay
            rule = self._rule_for(name)
            if rule >= 0:  # its own weight_decay applies to all that it matches
                settings |= self.settings[rule]
            key = rule, parameter in vectors and self.weight_decay is not None, parameter in special
            groups.setdefault(key, {"params": [], **settings})["params"].append(parameter)

        # The unmatched parameters come first, so that the logged lr is the one in optimizer.args.
        return [groups[key] for key in sorted(groups)]

    def _rule_for(self, name: str) -> int:
        """Return the number of the first rule that matches, or -1."""
        return next((index for index, pattern in enumerate(self.patterns) if pattern.search(name)), -1)


def build_optimizer(
    binding: Binding, source: Built, loss: object, kwargs: Mapping[str, object], defaults: Defaults, has_old_rules: bool
) -> tuple[Optimizer, GroupRules]:
    """`source` is a module, parameters, or ready-made groups. Only a module gives the names that `groups` matches."""
    is_main = binding.path == "optimizer"
    if is_main and binding.target in (torch.optim.LBFGS, torch.optim.SparseAdam):
        raise ConfigError(f"optimizer.type: {binding.spec['type']} needs a step of its own kind. Try AdamW.")

    if not isinstance(source, nn.Module):
        source = list(source)
        if all(isinstance(item, Tensor) for item in source):  # nn.ParameterList would copy one that is no Parameter
            source, tensors = nn.Module(), source
            source._parameters.update({str(index): tensor for index, tensor in enumerate(tensors)})
    rules = GroupRules(binding, has_old_rules)
    groups = rules.trainable_groups(source, loss) if isinstance(source, nn.Module) else source

    is_adam = binding.target in (torch.optim.Adam, torch.optim.AdamW)
    if is_main and is_adam and not {"foreach", "differentiable"} & binding.args.keys():
        can_fuse = all(parameter.is_floating_point() for group in groups for parameter in group["params"])
        defaults = {**defaults, "fused": lambda: can_fuse or None}
    return binding.build((groups,), kwargs, defaults), rules


def module_of(loss: object) -> nn.Module:
    """A loss that is a module, or else a module of whatever trainable tensors and layers it holds."""
    if isinstance(loss, nn.Module):
        return loss
    module = nn.Module()
    for name, value in getattr(loss, "__dict__", {}).items():
        if isinstance(value, Tensor) and value.requires_grad and value.is_leaf:
            module._parameters[name] = cast(nn.Parameter, value)
        elif isinstance(value, nn.Module) and any(parameter.requires_grad for parameter in value.parameters()):
            module.add_module(name, value)
    return module
