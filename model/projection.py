"""Running a transformers model's vocabulary head on chosen positions only.

The head is often most of the arithmetic, and it works on each position separately. So the body's output is
narrowed on its way to the head, which needs no knowledge of either.
"""

import threading
from typing import Any

from torch import Tensor, nn

from utils.tensors import on_host, to_device

_call = threading.local()  # DataParallel runs its replicas in threads, and they share their hooks
# In these, nothing after the last attention mixes positions, so the last feed-forward block is spared too.
_LIKE_BERT = ("BertModel", "RobertaModel", "XLMRobertaModel", "ElectraModel")


def allow_narrowing(body: Any) -> None:
    """Call once, on the module whose first output is the hidden states that the head reads."""
    body.register_forward_hook(_after_body)
    if type(body).__name__ in _LIKE_BERT and not body.config.is_decoder and not body.config.chunk_size_feed_forward:
        for layer in body.encoder.layer[-1:]:
            layer.attention.register_forward_hook(_after_attention, with_kwargs=True)


def _after_body(body: nn.Module, inputs: Any, output: Any) -> Any:
    return _narrow(output, getattr(_call, "positions", None))


def _after_attention(attention: nn.Module, inputs: Any, keywords: dict[str, Any], output: Any) -> Any:
    """The positions come as a keyword, which gradient checkpointing gives again when it repeats the layer."""
    return _narrow(output, keywords.get("narrow_to"))


def _narrow(output: Any, positions: Tensor | None) -> Any:
    if positions is None or output[0].shape[:2] != positions.shape:
        return None
    _call.positions, hidden = None, _take(output[0], positions).unsqueeze(0)
    if isinstance(output, tuple):
        return (hidden, *output[1:])
    output[next(iter(output.keys()))] = hidden
    return output


def _take(values: Tensor, positions: Tensor) -> Tensor:
    """`values[positions]`, with the indices found on the host: on a GPU, their number would have to be waited for."""
    indices = on_host(positions).flatten().nonzero().squeeze(1)
    return values.flatten(0, 1).index_select(0, to_device(indices, values.device))


def logits_at(transformer: Any, positions: Tensor, **inputs: Any) -> Tensor:
    """positions: bool [batch, length] -> logits [chosen, vocabulary], in the order of `tensor[positions]`."""
    _call.positions = positions
    if type(transformer.base_model).__name__ in _LIKE_BERT:
        inputs["narrow_to"] = positions
    try:
        logits = transformer(**inputs).logits
        narrowed = _call.positions is None
    finally:
        _call.positions = None
    return logits.squeeze(0) if narrowed else _take(logits, positions)  # an unusual architecture is only slower
