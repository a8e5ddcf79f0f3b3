"""Putting a checkpoint's weights into a model that has just been built."""

import collections
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from utils.errors import CheckpointError, listing, one_line
from utils.log import log
from utils.types import Checkpoint


def match_structure(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Tie, untie and freeze parameters as they were in training. Call it before the optimizer is built.

    A model that is rebuilt from its config can differ from the pretrained one in these. Flan-T5's config says that
    its head is tied to its embeddings, though its weights have a head of their own.
    """
    stored = _fitting(model, checkpoint)
    _untie(model, stored)
    _tie(model, stored)
    frozen = checkpoint.get("frozen")
    if frozen is not None:
        for name in set(frozen) & stored.keys():
            model.get_parameter(name).requires_grad_(False)


def frozen_names(model: nn.Module) -> list[str]:
    return [name for name, parameter in model.named_parameters() if not parameter.requires_grad]


def _fitting(model: nn.Module, checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The stored tensors that are parameters of the model, and have their shape."""
    stored = checkpoint["state_dict"]
    return {
        name: stored[name]
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if name in stored and stored[name].shape == parameter.shape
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
            f"After loading, {listing(wrong, 3)} differs from the checkpoint. "
            "The model may tie weights that were apart when it was trained."
        )


def load_weights(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Raises unless every tensor ends up as it is stored."""
    try:
        model.load_state_dict(checkpoint["state_dict"])
    except RuntimeError as error:
        problem = one_line(error, 400)
        raise CheckpointError(f"The checkpoint does not fit the model. --init takes what fits. {problem}") from None
    _check_loaded(model, checkpoint["state_dict"])


def carry_over_weights(model: nn.Module, checkpoint: Checkpoint) -> None:
    """For --init: load the tensors that match by name and shape, and report the rest."""
    _untie(model, _fitting(model, checkpoint))
    wanted = model.state_dict()
    stored = checkpoint["state_dict"]
    shared = [name for name in wanted if name in stored]
    fitting = {name: stored[name] for name in shared if stored[name].shape == wanted[name].shape}
    if not fitting:
        raise CheckpointError("--init: none of the checkpoint's tensors fits this model.")
    model.load_state_dict(fitting, strict=False)
    _check_loaded(model, fitting)
    model.starts_trained = len(fitting) == len(wanted)  # type: ignore[assignment]
    if adapt_weights := getattr(model, "adapt_weights", None):
        adapt_weights()

    log.info("--init: %d of the model's %d tensors come from the checkpoint.", len(fitting), len(wanted))
    left_out = {
        "Newly initialised, as their shape differs": [name for name in shared if name not in fitting],
        "Newly initialised, as the checkpoint lacks them": [name for name in wanted if name not in stored],
        "Not used from the checkpoint": [name for name in stored if name not in wanted],
    }
    for title, names in left_out.items():
        if names:
            log.warning("%s: %s.", title, listing(names, 20))
