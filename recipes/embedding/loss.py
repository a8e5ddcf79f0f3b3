"""The losses, which compare all the rows of a step."""

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from utils.errors import ConfigError
from utils.tensors import IGNORE


class EmbeddingLoss:
    """InfoNCE on pairs, or CoSENT if they have scores. It is summed over the whole vector and its first `dimensions`.

    The vectors are [rows, texts, width]: a row's query, its positive, and then its negatives.
    """

    whole_batch = True

    def __init__(self, scale: PositiveFloat = 20.0, dimensions: list[PositiveInt] | None = None) -> None:
        self.scale = scale
        self.dimensions = dimensions or []

    def __call__(self, vectors: Tensor, target: dict[str, Tensor]) -> Tensor:
        width = vectors.shape[-1]
        if max(self.dimensions, default=0) > width and vectors.requires_grad:  # test.py may be given shorter ones
            raise ConfigError(f"loss.args.dimensions: the vectors have only {width}.")
        loss = _cosent if "score" in target else _info_nce
        sizes = sorted({width, *(size for size in self.dimensions if size < width)})
        with torch.autocast(vectors.device.type, enabled=False):  # as half precision cannot tell near cosines apart
            losses = [loss(F.normalize(vectors[..., :size], dim=-1), target, self.scale) for size in sizes]
        return torch.stack(losses).sum()


def _info_nce(vectors: Tensor, target: dict[str, Tensor], scale: float) -> Tensor:
    """Each query chooses its positive among the documents of all rows (van den Oord et al., 2018)."""
    documents = vectors[:, 1:].transpose(0, 1).flatten(0, 1)  # the positives come first
    keys = target["documents"].T.flatten()
    logits = scale * vectors[:, 0] @ documents.T

    # Empty places are left out, and so is any other document that is right for the query.
    columns = torch.arange(len(keys), device=keys.device)
    own = columns[: len(vectors)]
    left_out = (keys == IGNORE) | _is_among(keys, target["not_negative"])
    left_out &= columns != own[:, None]
    return F.cross_entropy(logits.masked_fill(left_out, -torch.inf), own)


def _is_among(keys: Tensor, lists: Tensor) -> Tensor:
    """[keys], [rows, any number] -> bool [rows, keys], in memory that does not grow with that number."""
    lists = lists.sort(1).values.contiguous()
    places = torch.searchsorted(lists, keys.repeat(len(lists), 1)).clamp(max=lists.shape[1] - 1)
    return lists.gather(1, places) == keys


def _cosent(vectors: Tensor, target: dict[str, Tensor], scale: float) -> Tensor:
    """Of any two pairs, the one with the higher score should have the higher cosine (Su, 2022)."""
    cosines = scale * (vectors[:, 0] * vectors[:, 1]).sum(1)
    is_lower = target["score"][:, None] < target["score"]
    differences = (cosines[:, None] - cosines).masked_fill(~is_lower, -torch.inf)
    return F.pad(differences.flatten(), (1, 0)).logsumexp(0)
