"""Sorting parameters into the optimizer's groups, and the gradient's norm."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from utils.config.arguments import Signature
from utils.errors import ConfigError, listing

_NORMS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.modules.batchnorm._NormBase)


def parameter_groups(model: nn.Module, spec: dict[str, Any], signature: Signature) -> list[dict[str, Any]]:
    """Apply the `weight_decay` and `groups` of an optimizer's config. The first matching pattern wins."""
    in_args = "weight_decay" in (spec.get("args") or {})
    if spec.get("weight_decay") is not None and (in_args or "weight_decay" not in signature.hints):
        problem = "is also set in optimizer.args. Keep one" if in_args else f"is not supported by {spec['type']}"
        raise ConfigError(f"optimizer.weight_decay {problem}.")
    rules: list[tuple[re.Pattern[str], dict[str, Any]]] = []
    for index, rule in enumerate(spec.get("groups") or []):
        settings, path = dict(rule), f"optimizer.groups.{index}"
        try:
            pattern = re.compile(settings.pop("pattern"))
        except (KeyError, TypeError, re.error) as error:
            raise ConfigError(f'{path}: needs a "pattern", a regular expression for names ({error}).') from None
        rules.append((pattern, signature.check(settings, path)))
    rules.append((re.compile(""), {}))

    ours = "weight_decay" in spec and not in_args and "weight_decay" in signature.hints
    norms = {id(p) for module in model.modules() if isinstance(module, _NORMS) for p in module.parameters()}
    named = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    groups: dict[tuple[int, bool], dict[str, Any]] = {}
    for name, parameter in named:
        index = next(index for index, (pattern, _) in enumerate(rules) if pattern.search(name))
        group = groups.setdefault(
            (index, exempt := ours and (parameter.ndim < 2 or id(parameter) in norms)),
            {"params": [], **({"weight_decay": spec["weight_decay"] or 0.0} if ours else {}), **rules[index][1]},
        )
        group["params"].append(parameter)
        if exempt:
            group["weight_decay"] = 0.0
    for index, (pattern, _) in enumerate(rules[:-1]):
        if not any(used == index for used, _ in groups):
            raise ConfigError(
                f"optimizer.groups.{index}: {pattern.pattern!r} matches no parameter that is left. "
                f"The names look like: {listing([name for name, _ in named[:2] + named[-2:]])}."
            )
    # The unmatched parameters come first, so that the logged rate is the one in optimizer.args.
    return [groups[key] for key in sorted(groups, key=lambda key: (key[0] != len(rules) - 1, key))]


def clip_gradients(parameters: Iterable[Tensor], limit: float | None) -> Tensor:
    """Scale the gradients down to a total norm of `limit`, if set, and return their norm before that."""
    parameters = [p for p in parameters if p.grad is not None]
    grads = [p.grad.coalesce().values() if p.grad.is_sparse else p.grad for p in parameters if p.grad is not None]
    norm = torch.nn.utils.get_total_norm(grads)
    norm = norm.full_tensor() if hasattr(norm, "full_tensor") else norm  # under FSDP, of all the shards
    if limit:
        torch.nn.utils.clip_grads_with_norm_(parameters, limit, norm)
    return norm
