"""Putting a checkpoint's weights into a model that has just been built."""

import contextlib
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from base.base_model import model_hook
from utils.errors import CheckpointError, UserError, format_names, one_line
from utils.log import log
from utils.options import has_option, load_option
from utils.types import Checkpoint


def match_structure(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Tie and freeze exactly the parameters that were so in training. Call it before the optimizer is built.

    A model that is rebuilt from its config can differ from the pretrained one in these. Flan-T5's config says that
    its head is tied to its embeddings, though its weights have a head of their own. Marian's positions are frozen
    only when it is built from a config.
    """
    stored = checkpoint["state_dict"]
    _tie_as_stored(model, stored)
    frozen = _frozen_for_optimizer(model, checkpoint)
    for name, parameter in model.named_parameters():
        if name in stored and (parameter.is_floating_point() or parameter.is_complex()):
            parameter.requires_grad_(name not in frozen)


def frozen_names(model: nn.Module) -> list[str]:
    return [name for name, parameter in model.named_parameters() if not parameter.requires_grad]


def _frozen_for_optimizer(model: nn.Module, checkpoint: Checkpoint) -> set[str]:
    """Return the parameters that were frozen when the run's optimizer was built."""
    parameters = dict(model.named_parameters())
    as_built = set(frozen_names(model))
    as_pretrained = {name for name in as_built if "trainable_if_pretrained" not in vars(parameters[name])}
    recorded = checkpoint.get("frozen")
    frozen = as_built if recorded is None else parameters.keys() & recorded

    # The optimizer may hold some of those: format 1 has no record, and a user's code may freeze more once the optimizer
    # is built, as it will again. Then its size tells how the model was at that time.
    left_out = len(parameters) - _count_optimized(checkpoint)
    return next((names for names in (as_built, as_pretrained) if len(names) == left_out < len(frozen)), frozen)


def _count_optimized(checkpoint: Checkpoint) -> int:
    """How many parameters the optimizer began with. 0 if the checkpoint has no optimizer."""
    groups = (checkpoint.get("optimizer") or {}).get("param_groups", [])
    added_groups = (checkpoint.get("parameters") or {}).get("added_groups", [])
    return sum(len(group["params"]) for group in groups) - sum(map(len, added_groups))


def _tie_as_stored(model: nn.Module, stored: Mapping[str, Tensor]) -> None:
    """Have names share a parameter exactly if they are one tensor in the checkpoint."""
    chosen: dict[object, nn.Parameter] = {}
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        value = stored.get(name)
        if not isinstance(value, Tensor) or value.shape != parameter.shape or not value.data_ptr():  # empty, or lazy
            continue
        identity = value.data_ptr(), value.shape, value.stride()
        if identity not in chosen and parameter in set(chosen.values()):
            chosen[identity] = nn.Parameter(parameter.detach().clone(), parameter.requires_grad)
        if chosen.setdefault(identity, parameter) is not parameter:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, chosen[identity])


def _equal(one: Tensor, other: Tensor) -> bool:
    """NaN is equal to NaN here."""
    one = one.to(other)
    return torch.equal(one, other) or torch.allclose(one, other, rtol=0, atol=0, equal_nan=True)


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
    with load_option("fast_paths").ReleasingCopies() if has_option("fast_paths") else contextlib.nullcontext():
        try:
            model.load_state_dict(checkpoint["state_dict"])
        except RuntimeError as error:
            problem = f"The checkpoint does not fit the model. --init takes what fits. {one_line(error, 400)}"
            raise CheckpointError(problem) from None
        _check_loaded(model, checkpoint["state_dict"])


def round_weights(model: nn.Module, dtype: str) -> None:
    """For export.py --dtype."""
    if dtype == "float32":
        return
    if trained_part := model_hook(model, "trained_part"):
        trained_part.merge()  # first, so that the weights are rounded once
    if not all(parameter.isfinite().all() for parameter in model.to(getattr(torch, dtype)).parameters()):
        raise UserError(f"--dtype: some weights are too large for {dtype}. Use bfloat16 or float32.")


def in_loader_order(names: Sequence[str], loader_names: list[str]) -> list[str]:
    """Return a model's label names in the order that the targets number them, if they hold all of the loader's."""
    places = {name.casefold(): place for place, name in enumerate(loader_names)} | {
        name: place for place, name in enumerate(loader_names)
    }
    order = {name: places.get(str(name), places.get(str(name).casefold(), len(loader_names))) for name in names}
    return sorted(names, key=order.__getitem__) if set(order.values()) >= set(places.values()) else list(names)


def carry_over_weights(model: nn.Module, checkpoint: Checkpoint) -> None:
    """For --init: load the tensors that match by name and shape, and report the rest."""
    checkpoint = _with_all_tensors(model, checkpoint)
    _tie_as_stored(model, checkpoint["state_dict"])
    wanted = model.state_dict()
    # A transformer with a head keeps its body under a prefix, such as "bert.", and one without does not.
    body = f"transformer.{getattr(getattr(model, 'transformer', None), 'base_model_prefix', '')}."
    own_names = {name.replace(body, "transformer."): name for name in wanted}
    stored = checkpoint["state_dict"]
    stored = {own_names.get(name.replace(body, "transformer."), name): value for name, value in stored.items()}
    tensors = [name for name in wanted if isinstance(wanted[name], Tensor) and isinstance(stored.get(name), Tensor)]
    fitting = {name: stored[name] for name in tensors if stored[name].shape == wanted[name].shape}
    if not fitting:
        raise CheckpointError("--init: none of the checkpoint's tensors fits this model.")
    model.load_state_dict(fitting, strict=False)
    _check_loaded(model, fitting)

    new_parts = {name.partition(".")[0] for name in wanted if name not in fitting}
    new_parts -= set(model_hook(model, "training_only"))
    model.starts_trained = not new_parts  # type: ignore[assignment]
    # A classifier's stored config may have its labels in another order than the one that it was trained in.
    loader_names = checkpoint.get("data_loader", {}).get("label_names") or []
    if old_names := model_hook(model, "old_names"):
        model.old_names = in_loader_order(old_names, loader_names)  # type: ignore[assignment]
    model_hook(model, "adapt_weights")()

    log.info("--init: %d of the model's %d tensors come from the checkpoint.", len(fitting), len(wanted))
    for title, names in {"Newly initialised": wanted, "Not used from the checkpoint": stored}.items():
        if left_out := [name for name in names if name not in fitting]:
            log.info("%s: %s.", title, format_names(left_out, 20))
