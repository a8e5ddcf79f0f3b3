"""Running a transformers model's vocabulary head on chosen positions only.

The head is often most of the arithmetic, and it works on each position separately. So a forward hook narrows the
body's output on its way to the head, which needs no knowledge of either.
"""

import threading
from typing import TYPE_CHECKING, TypeAlias

from torch import Tensor, nn

from utils.pretrained import PretrainedModel
from utils.tensors import take

if TYPE_CHECKING:
    from transformers.utils import ModelOutput

# What a module of transformers returns. The hidden states come first.
_Output: TypeAlias = "tuple[Tensor, ...] | ModelOutput"

# `narrowed_output` leaves its positions here for the hooks, and the hook that narrows clears them. They are per thread
# because DataParallel runs its replicas in threads, and the replicas share their hooks.
_pending = threading.local()

# In these, nothing after the last attention mixes positions, so the last feed-forward block is spared too.
_LIKE_BERT = ("BertModel", "RobertaModel", "XLMRobertaModel", "ElectraModel")


def allow_narrowing(body: PretrainedModel) -> None:
    """Call once, on the module whose first output is the hidden states that the head reads."""
    body.register_forward_hook(_after_body)
    if not _is_like_bert(body):
        return
    # A decoder's cross-attention and a chunked feed-forward block both need the sequence in its own shape.
    if body.config.is_decoder or body.config.chunk_size_feed_forward:
        return
    layers = body.encoder.layer
    if layers:
        layers[-1].attention.register_forward_hook(_after_attention, with_kwargs=True)


def narrowed_output(transformer: PretrainedModel, positions: Tensor, **inputs: object) -> "ModelOutput":
    """Return the transformer's output, with logits [chosen, vocabulary]. `positions` is bool [batch, length]."""
    if _is_like_bert(transformer.base_model):
        inputs["narrow_to"] = positions

    _pending.positions = positions
    try:
        output = transformer(**inputs)
        narrowed = _pending.positions is None
    finally:
        _pending.positions = None

    if narrowed and output.logits.shape[:2] != positions.shape:  # ProphetNet's head reads another output of its body
        output.logits = output.logits.squeeze(0)
    else:  # no hook could narrow this architecture, so the head ran on every position, which is only slower
        output.logits = take(output.logits, positions)
    return output


def _is_like_bert(body: nn.Module) -> bool:
    return type(body).__name__ in _LIKE_BERT


def _after_body(body: nn.Module, args: tuple[object, ...], output: _Output) -> "_Output | None":
    positions = getattr(_pending, "positions", None)
    return _narrow(output, positions)


def _after_attention(
    attention: nn.Module, args: tuple[object, ...], kwargs: dict[str, Tensor], output: _Output
) -> "_Output | None":
    """The positions come as a keyword, which gradient checkpointing gives again when it repeats the layer."""
    return _narrow(output, kwargs.get("narrow_to"))


def _narrow(output: _Output, positions: Tensor | None) -> "_Output | None":
    """Replace the hidden states with [1, chosen, width]. None tells PyTorch to keep the output as it is."""
    if positions is None:
        return None
    hidden = output[0]
    if hidden.shape[:2] != positions.shape:
        return None

    narrowed = take(hidden, positions).unsqueeze(0)
    _pending.positions = None
    if isinstance(output, tuple):
        return (narrowed, *output[1:])
    first_key = next(iter(output.keys()))
    output[first_key] = narrowed
    return output
