"""Running a transformers model's vocabulary head on chosen positions only.

The head is often most of the arithmetic, and it works on each position separately. So the body's output is
narrowed on its way to the head, which needs no knowledge of either.
"""

import threading
from typing import Any

from torch import Tensor, nn

from utils.tensors import on_host, to_device

_call = threading.local()  # DataParallel runs its replicas in threads, and they share their hooks


def allow_narrowing(body: nn.Module) -> None:
    """Call once, on the module whose first output is the hidden states that the head reads."""
    body.register_forward_hook(_narrow)
    # In these, nothing after the last attention mixes positions, so the last feed-forward block is spared too.
    if type(body).__name__ in ("BertModel", "RobertaModel", "XLMRobertaModel", "ElectraModel"):
        layers: Any = body.get_submodule("encoder.layer")
        if layers and not layers[-1].is_decoder and not layers[-1].chunk_size_feed_forward:
            layers[-1].attention.register_forward_hook(_narrow_early)


def _narrow_early(attention: nn.Module, inputs: Any, output: Any) -> Any:
    return None if getattr(_call, "recomputes", False) else _narrow(attention, inputs, output)


def _narrow(body: nn.Module, inputs: Any, output: Any) -> Any:
    positions = getattr(_call, "positions", None)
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


def logits_at(transformer: nn.Module, positions: Tensor, **inputs: Any) -> Tensor:
    """positions: bool [batch, length] -> logits [chosen, vocabulary], in the order of `tensor[positions]`."""
    _call.positions = positions
    # A checkpointed layer runs again in the backward pass, when the positions are gone.
    _call.recomputes = any(getattr(module, "gradient_checkpointing", False) for module in transformer.modules())
    try:
        logits = transformer(**inputs).logits
        narrowed = _call.positions is None
    finally:
        _call.positions = None
    return logits.squeeze(0) if narrowed else _take(logits, positions)  # an unusual architecture is only slower
