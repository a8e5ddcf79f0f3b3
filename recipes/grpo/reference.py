"""The model that the run started from, for the KL term."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from recipes.grpo.replies import Reply, as_micro_batch


class Reference:
    """The first values of the weights that are trained, by name. With the frozen ones, they are that model.

    Checkpoints keep them, and no adapter is switched off or on. So --init, a resume and `freeze` need no care.
    """

    def __init__(self) -> None:
        self.weights: dict[str, Tensor] = {}

    def add_trained_weights(self, trained: nn.Module, whole: nn.Module) -> None:
        """Copy those that are about to be trained for the first time. `whole` is `trained` with no sharding."""
        for name, parameter in trained.named_parameters():
            if parameter.requires_grad and name not in self.weights:
                self.weights[name] = whole.get_parameter(name).detach().clone()

    @torch.no_grad()
    def score(self, model: nn.Module, replies: Sequence[Reply], temperature: float, device: torch.device) -> None:
        """Give each reply its `reference_log_probs`."""
        first_values = {model.get_parameter(name): value for name, value in self.weights.items()}
        # Each layer is named once, though layers may share a weight, and a layer may have several names.
        weights = {
            name: first_values[parameter]
            for prefix, layer in model.named_modules()
            for name, parameter in layer.named_parameters(prefix, recurse=False)
            if parameter in first_values
        }
        data = as_micro_batch(replies, temperature).to(device).data
        log_probs = torch.func.functional_call(model, weights, (), data, tie_weights=False).cpu()
        for reply, own in zip(replies, log_probs.split([len(reply.tokens) for reply in replies]), strict=True):
            reply.reference_log_probs = own.tolist()
