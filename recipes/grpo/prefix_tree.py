"""A batch as one row in which each distinct beginning is run once.

So a group's replies share their prompt, all prompts share their system turn, and equal replies cost as much as one.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from utils.tensors import IGNORE, host_copy, to_device


@dataclass
class PrefixTree:
    """A node is a token together with all that comes before it. An edge is a node with a target to predict there."""

    inputs: dict[str, Tensor | None]  # for the transformer's body, with a position for each node
    nodes: Tensor  # [edges]
    labels: Tensor  # [edges]
    edges: Tensor  # for each target of the batch that is not IGNORE, in order


@torch.compiler.disable
def prefix_tree(input_ids: Tensor, attention_mask: Tensor, targets: Tensor) -> PrefixTree:
    """Each is [batch, length], padded on the right."""
    lengths = host_copy(attention_mask).sum(1).tolist()
    nodes: dict[tuple[int, int], int] = {}  # by parent and token
    edges: dict[tuple[int, int], int] = {}  # by node and target
    paths = []
    edge_of_target = []
    for ids, labels, length in zip(host_copy(input_ids).tolist(), host_copy(targets).tolist(), lengths, strict=True):
        path = [-1]
        for token, label in zip(ids[:length], labels, strict=False):
            path.append(nodes.setdefault((path[-1], token), len(nodes)))
            if label != IGNORE:
                edge_of_target.append(edges.setdefault((path[-1], label), len(edges)))
        paths.append(path[1:])

    positions = np.zeros(len(nodes), np.int64)
    owners = np.zeros(len(nodes), np.int64)  # for each node, a row that goes through it
    is_on_path = np.zeros((len(paths), len(nodes)), bool)
    for row, path in enumerate(paths):
        positions[path] = range(len(path))
        owners[path] = row
        is_on_path[row, path] = True

    def tensor(values: object) -> Tensor:
        return to_device(torch.as_tensor(values), input_ids.device)

    # A node attends to the earlier ones on its path. With no branch that is plainly causal, and needs no mask.
    mask = None
    if len(nodes) > max(lengths):
        is_seen = tensor(is_on_path).index_select(0, tensor(owners)).tril()
        mask = is_seen.float().log()[None, None]  # 0 or minus infinity, which every layer adds with no copy of its own
    tokens = [token for _, token in nodes]
    inputs = {"input_ids": tensor([tokens]), "position_ids": tensor(positions[None]), "attention_mask": mask}
    edge_nodes, edge_labels = zip(*edges, strict=True)
    return PrefixTree(inputs, tensor(edge_nodes), tensor(edge_labels), tensor(edge_of_target))
