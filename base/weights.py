"""Putting a checkpoint's weights into a model that has just been built."""

import collections
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from base.base_model import model_hook
from utils.errors import CheckpointError, format_names, one_line
from utils.log import log
from utils.options import load_option
from utils.types import Checkpoint


def match_structure(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Tie and freeze exactly the parameters that were so in training. Call it before the optimizer is built.

    A model that is rebuilt from its config can differ from the pretrained one in these. Flan-T5's config says that
    its head is tied to its embeddings, though its weights have a head of their own. Marian's positions are frozen
    only when it is built from a config.
    """
    stored = _fitting(model, checkpoint)
    _untie(model, stored)
    _tie(model, stored)
    frozen = _frozen_for_optimizer(model, checkpoint)
    for name, parameter in model.named_parameters():
        if name in stored and (parameter.is_floating_point() or parameter.is_complex()):
            parameter.requires_grad_(name not in frozen)


def frozen_names(model: nn.Module) -> list[str]:
    return [name for name, parameter in model.named_parameters() if not parameter.requires_grad]


def _frozen_for_optimizer(model: nn.Module, checkpoint: Checkpoint) -> set[str]:
    """The parameters that were frozen when the run's optimizer was built."""
    parameters = dict(model.named_parameters())
    as_built = set(frozen_names(model))
    as_pretrained = {name for name in as_built if "trainable_if_pretrained" not in vars(parameters[name])}
    recorded = checkpoint.get("frozen")
    frozen = as_built
    if recorded is not None:
        frozen = parameters.keys() & recorded

    # The optimizer may hold some of those: format 1 has no record, and a user's code may freeze more once the optimizer
    # is built, as it will again. Then its size tells how the model was at that time.
    left_out = len(parameters) - _count_optimized(checkpoint)
    if left_out < len(frozen):
        for earlier in (as_built, as_pretrained):
            if len(earlier) == left_out:
                return earlier
    return frozen


def _count_optimized(checkpoint: Checkpoint) -> int:
    """How many parameters the optimizer began with. 0 if the checkpoint has no optimizer."""
    groups = (checkpoint.get("optimizer") or {}).get("param_groups", [])
    added_groups = (checkpoint.get("parameters") or {}).get("added_groups", [])
    return sum(len(group["params"]) for group in groups) - sum(map(len, added_groups))


def _fitting(model: nn.Module, checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The stored tensors that are parameters of the model, and have their shape."""
    stored = checkpoint["state_dict"]
    return {
        name: stored[name]
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if isinstance(stored.get(name), Tensor) and stored[name].shape == parameter.shape
    }


def _untie(model: nn.Module, stored: Mapping[str, Tensor]) -> None:
    """Names that share a parameter, but whose stored values differ, get a parameter for each value."""
    versions: dict[Tensor, list[tuple[Tensor, nn.Parameter]]] = collections.defaultdict(list)
    for name, value in stored.items():
        shared = model.get_parameter(name)
        parameter = next((parameter for other, parameter in versions[shared] if _equal(value, other)), None)
        if parameter is None:
            parameter = shared
            if versions[shared]:
                parameter = nn.Parameter(shared.detach().clone(), shared.requires_grad)
            versions[shared].append((value, parameter))
        _set_parameter(model, name, parameter)


def _tie(model: nn.Module, stored: Mapping[str, Tensor]) -> None:
    """Names that are one tensor in the checkpoint become one parameter."""
    first: dict[object, nn.Parameter] = {}
    for name, value in stored.items():
        if value.numel():
            identity = value.data_ptr(), value.shape, value.stride()
            _set_parameter(model, name, first.setdefault(identity, model.get_parameter(name)))


def _set_parameter(model: nn.Module, name: str, parameter: nn.Parameter) -> None:
    if model.get_parameter(name) is not parameter:
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, parameter)


def _equal(one: Tensor, other: Tensor) -> bool:
    """NaN is equal to NaN here."""
    one = one.to(other.device, other.dtype)
    if one.data_ptr() == other.data_ptr() or torch.equal(one, other):
        return True
    return one.is_floating_point() and torch.allclose(one, other, rtol=0, atol=0, equal_nan=True)


def _check_loaded(model: nn.Module, stored: Mapping[str, Tensor]) -> None:
    loaded = model.state_dict()
    tensors = {name: value for name, value in stored.items() if isinstance(value, Tensor) and name in loaded}
    if wrong := [name for name, value in tensors.items() if not _equal(value, loaded[name])]:
        raise CheckpointError(
            f"After loading, {format_names(wrong, 3)} differs from the checkpoint. "
            "The model may tie weights that were apart when it was trained."
        )


def _with_all_tensors(model: nn.Module, checkpoint: Checkpoint) -> Checkpoint:
    if "base_weights" in checkpoint.get("model", {}):
        return load_option("lora", "This checkpoint").with_base_weights(model, checkpoint)
    return checkpoint


def load_weights(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Raises unless every tensor ends up as it is stored."""
    checkpoint = _with_all_tensors(model, checkpoint)
    try:
        model.load_state_dict(checkpoint["state_dict"])
    except RuntimeError as error:
        problem = one_line(error, 400)
        raise CheckpointError(f"The checkpoint does not fit the model. --init takes what fits. {problem}") from None
    _check_loaded(model, checkpoint["state_dict"])


def in_loader_order(names: list[str], loader_names: list[str] | None) -> list[str]:
    """A model's label names, in the order that the targets number them. As they are, unless they hold the loader's."""
    places = {str(name).casefold(): place for place, name in enumerate(loader_names or [])}
    if loader_names and sorted(map(str, names)) == sorted(loader_names):  # even if some differ only in case
        return list(loader_names)
    if not places.keys() <= {str(name).casefold() for name in names}:
        return list(names)
    return sorted(names, key=lambda name: places.get(str(name).casefold(), len(places)))


def carry_over_weights(model: nn.Module, checkpoint: Checkpoint) -> None:
    """For --init: load the tensors that match by name and shape, and report the rest."""
    checkpoint = _with_all_tensors(model, checkpoint)
    _untie(model, _fitting(model, checkpoint))
    wanted = model.state_dict()
    stored = checkpoint["state_dict"]
    shared = [name for name in wanted if isinstance(stored.get(name), Tensor) and isinstance(wanted[name], Tensor)]
    fitting = {name: stored[name] for name in shared if stored[name].shape == wanted[name].shape}
    if not fitting:
        raise CheckpointError("--init: none of the checkpoint's tensors fits this model.")
    model.load_state_dict(fitting, strict=False)
    _check_loaded(model, fitting)

    new_parts = {name.partition(".")[0] for name in wanted if name not in fitting}
    new_parts -= set(model_hook(model, "training_only"))
    model.starts_trained = not new_parts  # type: ignore[assignment]
    # A classifier's stored config may have its labels in another order than the one that it was trained in.
    loader_names = (checkpoint.get("data_loader") or {}).get("label_names")
    if old_names := model_hook(model, "old_names"):
        model.old_names = in_loader_order(old_names, loader_names)  # type: ignore[assignment]
    model_hook(model, "adapt_weights")()

    log.info("--init: %d of the model's %d tensors come from the checkpoint.", len(fitting), len(wanted))
    left_out = {
        "Newly initialised, as their shape differs": [name for name in shared if name not in fitting],
        "Newly initialised, as the checkpoint lacks them": [name for name in wanted if name not in stored],
        "Not used from the checkpoint": [name for name in stored if name not in wanted],
    }
    for title, names in left_out.items():
        if names:
            log.warning("%s: %s.", title, format_names(names, 20))
