"""A decoder-only model's pass in which a beginning that several rows share, such as a pair's prompt, is read once.

The rows are merged into a tree with a node for each distinct beginning. Every layer runs on the nodes, but for
attention itself, which gets the whole rows back.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from recipes.generation.unpadded import unmasked_states
from utils.pretrained import PretrainedModel
from utils.tensors import host_copy, to_device


@dataclass
class _Tree:
    nodes: Tensor  # [rows, length]: the node at each place. The padding has node 0.
    first_places: Tensor  # [nodes]: where each first occurs, in rows x length

    def pad(self, values: Tensor) -> Tensor:
        """[nodes, ...] -> [rows, length, ...]"""
        return values.index_select(0, self.nodes.flatten()).unflatten(0, self.nodes.shape)

    def unpad(self, values: Tensor) -> Tensor:
        """[rows, length, ...] -> [nodes, ...]"""
        return values.flatten(0, 1).index_select(0, self.first_places)


@dataclass
class _Layout:
    """What the attention in options/fast_paths/layers.py takes as `layout`."""

    queries: _Tree
    keys: _Tree
    mask: None = None
    is_causal: bool = True


@torch.compiler.disable
def _merge(input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return a tree's `nodes` and `first_places`. They are found on the host, so that nothing waits for a GPU."""
    ids, is_real = host_copy(input_ids).numpy(), host_copy(attention_mask).bool().numpy()
    nodes = np.zeros_like(ids)
    first_places: list[int] = []
    for row, length in enumerate(is_real.sum(1)):
        # It follows the earlier row with which it has most in common, and then branches off.
        in_common = np.logical_and.accumulate((ids[:row] == ids[row]) & is_real[:row] & is_real[row], axis=1).sum(1)
        shared = in_common.max(initial=0)
        if shared:
            nodes[row, :shared] = nodes[in_common.argmax(), :shared]
        nodes[row, shared:length] = len(first_places) + np.arange(length - shared)
        first_places += range(row * ids.shape[1] + shared, row * ids.shape[1] + length)
    return torch.from_numpy(nodes), torch.tensor(first_places)


def shared_states_at(transformer: PretrainedModel, wanted: Tensor, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
    """Each [rows, length], padded on the right -> the last hidden states [wanted, width], as of `tensor[wanted]`."""
    nodes, first_places = _merge(input_ids, attention_mask)
    tree = _Tree(*to_device([nodes, first_places], input_ids.device))
    positions = tree.first_places[None] % input_ids.shape[1]
    states = unmasked_states(transformer, tree.unpad(input_ids)[None], positions, layout=_Layout(tree, tree))
    return states[0].index_select(0, to_device(nodes[host_copy(wanted)], input_ids.device))
