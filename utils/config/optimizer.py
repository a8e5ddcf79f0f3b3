"""Sorting parameters into an optimizer's groups, by the `weight_decay` and `groups` of its config."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import cast

from torch import Tensor, nn

from utils.config.arguments import Signature
from utils.errors import ConfigError, listing
from utils.log import log
from utils.types import JsonObject

_NORMS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.modules.batchnorm._NormBase)

NamedParameters = Iterable[tuple[str, nn.Parameter]]


@dataclass
class _Rule:
    pattern: re.Pattern[str]
    settings: JsonObject


class GroupRules:
    """Kept after the optimizer is built, so that parameters which are unfrozen later get the same settings."""

    def __init__(self, spec: JsonObject, signature: Signature, path: str = "optimizer") -> None:
        self.path = path
        in_args = "weight_decay" in (spec.get("args") or {})
        supported = "weight_decay" in signature.hints
        if spec.get("weight_decay") is not None and in_args:
            raise ConfigError(f"{path}.weight_decay is also set in {path}.args. Keep one.")
        if spec.get("weight_decay") is not None and not supported:
            raise ConfigError(f"{path}.weight_decay is not supported by {spec['type']}.")

        # None leaves weight decay to the optimizer, which applies it to every parameter.
        self.weight_decay: float | None = None
        if "weight_decay" in spec and supported and not in_args:
            self.weight_decay = spec["weight_decay"] or 0.0

        self.has_muon = "muon" in signature.hints  # a group's switch between Muon and AdamW
        self.rules = []
        for index, entry in enumerate(spec.get("groups") or []):
            settings = dict(entry)
            try:
                pattern = re.compile(settings.pop("pattern"))
            except (KeyError, TypeError, re.error) as error:
                problem = f'needs a "pattern", a regular expression for names ({error})'
                raise ConfigError(f"{path}.groups.{index}: {problem}.") from None
            self.rules.append(_Rule(pattern, signature.check(settings, f"{path}.groups.{index}")))

    def check_all_match(self, model: nn.Module, loss: object) -> None:
        """A rule that matches only frozen parameters is fine, as they may be unfrozen."""
        names = [name for name, _ in model.named_parameters()]
        used = set(map(self._rule_for, [*names, *dict(module_of(loss).named_parameters())]))
        for index, rule in enumerate(self.rules):
            if index not in used:
                raise ConfigError(
                    f"{self.path}.groups.{index}: {rule.pattern.pattern!r} matches no parameter that is left. "
                    f"The names look like: {listing(names[:2] + names[-2:])}."
                )

    def groups(self, model: nn.Module, parameters: NamedParameters) -> list[JsonObject]:
        """The groups for some of `model`'s parameters."""
        norms = [module for module in model.modules() if isinstance(module, _NORMS)]
        norm_weights = {parameter for module in norms for parameter in module.parameters()}
        hidden = _hidden_weights(model)
        groups: dict[tuple[int, bool, bool], JsonObject] = {}
        for name, parameter in parameters:
            is_bias_or_norm = parameter.ndim < 2 or parameter in norm_weights
            skips_decay = is_bias_or_norm and self.weight_decay is not None
            skips_muon = self.has_muon and (is_bias_or_norm or parameter not in hidden)
            key = self._rule_for(name), skips_decay, skips_muon
            if key not in groups:
                groups[key] = {"params": [], **self._settings(*key)}
            groups[key]["params"].append(parameter)
        # The unmatched parameters come first, so that the logged lr is the one in optimizer.args.
        return [groups[key] for key in sorted(groups)]

    def _rule_for(self, name: str) -> int:
        """The first rule that matches, or -1."""
        for index, rule in enumerate(self.rules):
            if rule.pattern.search(name):
                return index
        return -1

    def _settings(self, rule: int, skips_decay: bool, skips_muon: bool) -> JsonObject:
        settings: JsonObject = {}
        if skips_muon:
            settings["muon"] = False
        if skips_decay:
            settings["weight_decay"] = 0.0
        elif self.weight_decay is not None:
            settings["weight_decay"] = self.weight_decay
        if rule >= 0:  # its own weight_decay applies to all that it matches
            settings |= self.rules[rule].settings
        return settings

    def trainable_groups(self, model: nn.Module, loss: object = None) -> list[JsonObject]:
        """The parameters of `loss` join later, but a rule may be meant for them."""
        self.check_all_match(model, loss)
        trainable = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
        groups = self.groups(model, trainable)
        if self.has_muon and not any(group.get("muon", True) for group in groups):
            log.warning(
                f"{self.path}: no matrix is in an nn.ModuleList of layers, so AdamW trains them all. "
                f'Choose some for Muon in {self.path}.groups, with "muon": true.'
            )
        return groups


def _hidden_weights(model: nn.Module) -> set[Tensor]:
    """Those inside the model's list of layers, which leaves out its embeddings and its heads."""
    weights: set[Tensor] = set()
    for module in model.modules():
        if isinstance(module, nn.ModuleList):
            weights.update(module.parameters())
    return weights - {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}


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
