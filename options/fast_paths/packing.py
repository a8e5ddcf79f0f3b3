"""Moving between a padded batch and its real tokens alone."""

from dataclasses import dataclass

from torch import Tensor

from utils.tensors import to_device


class Packing:
    """Where the real tokens are in [batch, length]."""

    def __init__(self, is_real: Tensor, like: Tensor) -> None:
        """`is_real` is bool [batch, length] on the host, so that nothing waits for the device, which is `like`'s."""
        self.shape = is_real.shape
        self.indices: Tensor | None = None  # None where there is no padding
        if not is_real.all():
            self.indices = to_device(is_real.flatten().nonzero().squeeze(1), like.device)

    def unpad(self, padded: Tensor) -> Tensor:
        """[batch, length, ...] -> [tokens, ...]"""
        flat = padded.flatten(0, 1)
        if self.indices is None:
            return flat
        return flat.index_select(0, self.indices)

    def pad(self, tokens: Tensor) -> Tensor:
        """[tokens, ...] -> [batch, length, ...], with zeros for the padding."""
        if self.indices is not None:
            tokens = tokens.new_zeros(self.shape.numel(), *tokens.shape[1:]).index_copy_(0, self.indices, tokens)
        return tokens.unflatten(0, self.shape)


@dataclass(frozen=True)
class AttentionLayout:
    """Attention alone needs to know which example a token belongs to, so it pads its inputs again."""

    queries: Packing
    keys: Packing
    mask: Tensor | None = None  # bool [batch, 1, 1, keys]
    is_causal: bool = False  # which needs no mask, with the padding on the right
