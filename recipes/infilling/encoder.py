"""The transformer that reads a canvas. torch's own layers cannot set the key and value sizes apart from the width."""

import math
from dataclasses import dataclass
from typing import TypedDict

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from utils.validation import Fraction


@dataclass
class InfillingArchitecture:
    """The defaults are the paper's."""

    width: PositiveInt = 512
    inner_width: PositiveInt = 2048
    heads: PositiveInt = 8
    key_size: PositiveInt | None = None  # per head, by default width / heads
    value_size: PositiveInt | None = None
    layers: PositiveInt = 6
    dropout: Fraction = 0.3
    tie_embeddings: bool = True
    distance_bias: bool = False  # attention favours near positions from the start, which shortens training


class _CheckpointOptions(TypedDict, total=False):
    """Keyword arguments for torch's `checkpoint`."""

    use_reentrant: bool


class _Layer(nn.Module):
    """Self-attention and then a feed-forward network, each with a norm before it and a residual around it."""

    def __init__(self, size: InfillingArchitecture) -> None:
        super().__init__()
        head_size = math.ceil(size.width / size.heads)
        key_size = size.key_size or head_size
        value_size = size.value_size or head_size
        self.heads = size.heads
        self.sizes = [key_size, key_size, value_size]  # of one head's query, key and value

        self.attention_norm = nn.LayerNorm(size.width)
        self.attention_in = nn.Linear(size.width, size.heads * sum(self.sizes), bias=False)
        self.attention_out = nn.Linear(size.heads * value_size, size.width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(size.width),
            nn.Linear(size.width, size.inner_width),
            nn.ReLU(),
            nn.Linear(size.inner_width, size.width),
        )
        self.dropout = nn.Dropout(size.dropout)

    def forward(self, states: Tensor, bias: Tensor) -> Tensor:
        states = states + self.dropout(self._attend(states, bias))
        return states + self.dropout(self.feed_forward(states))

    def _attend(self, states: Tensor, bias: Tensor) -> Tensor:
        projected = self.attention_in(self.attention_norm(states))
        by_head = projected.unflatten(2, (self.heads, -1)).transpose(1, 2)  # [batch, heads, length, sum(sizes)]
        query, key, value = by_head.split(self.sizes, dim=3)
        attended = F.scaled_dot_product_attention(query, key, value, bias.to(query.dtype))
        joined = attended.transpose(1, 2).flatten(2)  # [batch, length, heads * value size]
        return self.attention_out(joined)


class InfillingEncoder(nn.Module):
    """Pre-norm layers over sinusoidal positions, so a canvas may be of any length."""

    def __init__(self, size: InfillingArchitecture) -> None:
        super().__init__()
        self.size = size
        self.layers = nn.ModuleList(_Layer(size) for _ in range(size.layers))
        self.dropout = nn.Dropout(size.dropout)
        self.norm = nn.LayerNorm(size.width)
        self.checkpointing: _CheckpointOptions | None = None

    def gradient_checkpointing_enable(self, gradient_checkpointing_kwargs: _CheckpointOptions) -> None:
        """Named as in transformers, so that the trainer turns it on in the same way."""
        self.checkpointing = gradient_checkpointing_kwargs

    def _distance_bias(self, positions: Tensor) -> Tensor | float:
        """[heads, length, length]. Heads pair up to face the next and the previous position, each pair less sharply."""
        if not self.size.distance_bias:
            return 0.0
        head = torch.arange(self.size.heads, device=positions.device)[:, None, None]
        favoured_offset = 1 - 2 * (head % 2)  # +1, -1, +1...
        spread = 4.0 ** (head // 2)
        offset = positions - positions[:, None]  # from the query to the key
        distance = (offset - favoured_offset).abs()
        return -distance * 2 / spread

    def forward(self, embedded: Tensor, lengths: Tensor) -> Tensor:
        """[batch, length, width] and [batch] -> [batch, length, width]."""
        _, length, width = embedded.shape
        positions = torch.arange(length, device=embedded.device)
        states = self.dropout(embedded + _sinusoids(positions, width))

        # One additive attention mask holds the distance bias and hides the padding.
        is_real_key = positions < lengths[:, None, None, None]
        bias = torch.where(is_real_key, self._distance_bias(positions), -math.inf)

        for layer in self.layers:
            if self.checkpointing and self.training:
                states = checkpoint(layer, states, bias, **self.checkpointing)
            else:
                states = layer(states, bias)
        return self.norm(states)


def _sinusoids(positions: Tensor, width: int) -> Tensor:
    """[length, width] position encodings: each pair of channels is the sine and the cosine of one frequency."""
    channels = torch.arange(width, device=positions.device)
    exponents = channels // 2 * 2 / width
    angles = positions[:, None] / 10_000**exponents
    return torch.where(channels % 2 == 0, angles.sin(), angles.cos())
