"""The transformer that reads a canvas. torch's own layers cannot set the key and value sizes apart from the width."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from utils.config.arguments import Positive, Share


@dataclass
class InfillingArchitecture:
    """The defaults are the paper's."""

    width: Positive = 512
    inner_width: Positive = 2048
    heads: Positive = 8
    key_size: Positive | None = None  # per head, by default width / heads
    value_size: Positive | None = None
    layers: Positive = 6
    dropout: Share = 0.3
    tie_embeddings: bool = True
    distance_bias: bool = False  # attention favours near positions from the start, which shortens training


class _Layer(nn.Module):
    def __init__(self, size: InfillingArchitecture) -> None:
        super().__init__()
        per_head = math.ceil(size.width / size.heads)
        key, value = size.key_size or per_head, size.value_size or per_head
        self.heads, self.sizes = size.heads, [key, key, value]
        self.attention_norm = nn.LayerNorm(size.width)
        self.attention_in = nn.Linear(size.width, size.heads * sum(self.sizes), bias=False)
        self.attention_out = nn.Linear(size.heads * value, size.width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(size.width),
            nn.Linear(size.width, size.inner_width),
            nn.ReLU(),
            nn.Linear(size.inner_width, size.width),
        )
        self.dropout = nn.Dropout(size.dropout)

    def forward(self, states: Tensor, bias: Tensor) -> Tensor:
        by_head = self.attention_in(self.attention_norm(states)).unflatten(2, (self.heads, -1)).transpose(1, 2)
        query, key, value = by_head.split(self.sizes, dim=3)
        attended = F.scaled_dot_product_attention(query, key, value, bias.to(query.dtype))
        states = states + self.dropout(self.attention_out(attended.transpose(1, 2).flatten(2)))
        return states + self.dropout(self.feed_forward(states))


class InfillingEncoder(nn.Module):
    """Pre-norm layers over sinusoidal positions, so a canvas may be of any length."""

    def __init__(self, size: InfillingArchitecture) -> None:
        super().__init__()
        self.size = size
        self.layers = nn.ModuleList(_Layer(size) for _ in range(size.layers))
        self.dropout, self.norm = nn.Dropout(size.dropout), nn.LayerNorm(size.width)
        self.checkpointing: dict[str, Any] | None = None

    def gradient_checkpointing_enable(self, gradient_checkpointing_kwargs: dict[str, Any]) -> None:
        self.checkpointing = gradient_checkpointing_kwargs

    def _distance_bias(self, places: Tensor) -> Tensor | float:
        """[heads, length, length]. Heads pair up to face the next and the previous position, each pair less sharply."""
        if not self.size.distance_bias:
            return 0.0
        head = torch.arange(self.size.heads, device=places.device)[:, None, None]
        return -(places - places[:, None] - (1 - 2 * (head % 2))).abs() * 2 / 4.0 ** (head // 2)

    def forward(self, embedded: Tensor, lengths: Tensor) -> Tensor:
        """[batch, length, width] and [batch] -> [batch, length, width]."""
        places, channels = (torch.arange(count, device=embedded.device) for count in embedded.shape[1:])
        angles = places[:, None] / 10_000 ** (channels // 2 * 2 / len(channels))
        states = self.dropout(embedded + torch.where(channels % 2 == 0, angles.sin(), angles.cos()))
        bias = torch.where(places < lengths[:, None, None, None], self._distance_bias(places), -math.inf)
        for layer in self.layers:
            if self.checkpointing and self.training:
                states = checkpoint(layer, states, bias, **self.checkpointing)
            else:
                states = layer(states, bias)
        return self.norm(states)
