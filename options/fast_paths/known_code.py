"""Whether a transformer is still as transformers made it.

The fast paths give its layers other shapes than [batch, length, width]. A layer or a hook that the user has added may
work along the length, so a model that has one takes the stock pass.
"""

import functools

from torch import nn

_MARK = "built_as"  # see mark_as_built, in model/passes.py
_LIBRARIES = ("torch", "transformers", "peft")
_OUR_MODULES = ("options.fast_paths", "options.lora", "options.sharding")
# These may be added anywhere, as they work on each position alone or only hold other layers.
_PER_POSITION = (
    *(nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.Dropout, nn.Identity, nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh),
    *(nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterDict),
)


def was_built(module: nn.Module) -> bool:
    """Return whether transformers made it, and not the user."""
    return _MARK in vars(module)


def is_built_transformer(module: nn.Module) -> bool:
    """Return whether it is a whole model from `make_transformer`, which has no parent and so no name."""
    return vars(module).get(_MARK) == ""


def has_only_known_code(transformer: nn.Module) -> bool:
    may_replace_forward = getattr(transformer, "use_kernels", False)  # transformers' kernels take any shape
    for module in transformer.modules():
        attributes = vars(module)
        kind: type = type(module)
        if not _is_known_class(kind, was_built(module)):
            return False
        if "forward" in attributes and not may_replace_forward:
            return False
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        hooks += [*module._backward_pre_hooks.values(), *module._backward_hooks.values()]
        if not all(map(_is_known_function, hooks)):
            return False
        if isinstance(module, nn.ModuleList) and not _is_in_order(module):
            return False
    return True


@functools.cache
def _is_known_class(kind: type, is_built: bool) -> bool:
    if not _is_known_function(getattr(kind, "forward", None)):
        return False
    is_adapter = any(base.__module__.startswith("peft.") for base in kind.__mro__)
    return is_built or is_adapter or issubclass(kind, _PER_POSITION)


def _is_known_function(function: object) -> bool:
    module = getattr(function, "__module__", None) or ""
    return module.partition(".")[0] in _LIBRARIES or module.rpartition(".")[0] in _OUR_MODULES


def _is_in_order(layers: nn.ModuleList) -> bool:
    """The fast paths have hooks on the layer that was the last."""
    return all(vars(layer).get(_MARK, name) == name for name, layer in layers.named_children())
