"""Putting a checkpoint's weights into a model that has just been built."""

from torch import nn

from utils.errors import CheckpointError, listing, one_line
from utils.log import log
from utils.types import Checkpoint


def load_weights(model: nn.Module, checkpoint: Checkpoint) -> None:
    try:
        model.load_state_dict(checkpoint["state_dict"])
    except RuntimeError as error:
        problem = one_line(error, 400)
        raise CheckpointError(f"The checkpoint does not fit the model. --init takes what fits. {problem}") from None


def carry_over_weights(model: nn.Module, checkpoint: Checkpoint) -> None:
    """For --init: load the tensors that match by name and shape, and report the rest."""
    wanted = model.state_dict()
    stored = checkpoint["state_dict"]
    shared = [name for name in wanted if name in stored]
    fitting = {name: stored[name] for name in shared if stored[name].shape == wanted[name].shape}
    if not fitting:
        raise CheckpointError("--init: none of the checkpoint's tensors fits this model.")
    model.load_state_dict(fitting, strict=False)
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
