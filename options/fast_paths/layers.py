"""Faster versions of a few layers of a transformers model. Weights, their names and the mathematics stay the same.

They change only the model that is given to `speed_up_layers`. trainer.fast_paths turns them off.
"""

from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from options.fast_paths.known_code import was_built
from options.fast_paths.onednn import eager_on_cpu, onednn_is_faster
from options.fast_paths.packing import AttentionLayout
from options.fast_paths.vocabulary_layers import Embedding, Head
from utils.types import Json

ATTENTION = "firelighter_sdpa"  # the name under which transformers knows `_attention`


class _Registration:
    """Makes ATTENTION known to transformers. A model holds one, so that it does so again wherever it is unpickled."""

    def __init__(self) -> None:
        from transformers import AttentionInterface, AttentionMaskInterface
        from transformers.masking_utils import sdpa_mask

        AttentionInterface.register(ATTENTION, _attention)
        AttentionMaskInterface.register(ATTENTION, sdpa_mask)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Registration, ()


def speed_up_layers(transformer: nn.Module) -> None:
    from transformers.activations import NewGELUActivation

    vars(transformer)["is_sped_up"] = _Registration()
    config = getattr(transformer, "config", None)
    if getattr(config, "_attn_implementation", None) == "sdpa" and not getattr(config, "sub_configs", None):
        transformer.set_attn_implementation(ATTENTION)  # type: ignore[operator]

    faster = {nn.Dropout: _Dropout, nn.Embedding: Embedding, NewGELUActivation: _TanhGELU}
    for module in filter(was_built, transformer.modules()):
        module.__class__ = faster.get(type(module), type(module))
    head = getattr(transformer, "get_output_embeddings", lambda: None)()
    if type(head) is nn.Linear:
        head.__class__ = Head
    speed_up_linear_layers(filter(was_built, transformer.modules()))


def speed_up_linear_layers(modules: Iterable[nn.Module]) -> None:
    """On a processor where oneDNN multiplies faster."""
    if onednn_is_faster():
        from options.fast_paths.linear_layers import use_onednn

        use_onednn(modules)


def dropout(values: Tensor, p: float) -> Tensor:
    """On a CPU, torch draws 64 random bits for each element, on one thread. 16 give the rate to within 1e-5."""
    threshold = round(p * 2**16)
    if not eager_on_cpu(values) or not 0 < threshold < 2**16:
        return F.dropout(values, p)
    seed = int(torch.randint(2**62, ()))  # from torch, whose generator gradient checkpointing rewinds
    raw = np.random.SFC64(seed).random_raw(values.numel() // 4 + 1)
    draws = raw.view(np.uint16)[: values.numel()]
    kept = torch.from_numpy((draws >= threshold).view(np.uint8)).view(values.shape)
    scale = 2**16 / (2**16 - threshold)
    return torch.addcmul(values.new_zeros(()), values, kept, value=scale)


class _Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        if self.training and self.p:
            return dropout(input, self.p)
        return input


class _Ungrouped(nn.Module):
    """What transformers needs to know of an attention layer whose keys have been repeated for each head."""

    def __init__(self, is_causal: bool) -> None:
        super().__init__()
        self.is_causal = is_causal


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **options: Json
) -> tuple[Tensor, None]:
    """The CPU's fused attention has no dropout, so the plain cases are written out here, with the dropout above."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if lengths := options.pop("sequence_lengths", None):
        return _attention_by_sequence(module, query, key, value, lengths, **options), None
    if layout := options.pop("layout", None):
        return _attention_by_layout(module, query, key, value, layout, **options), None
    if not query.is_cpu and query.shape[1] != key.shape[1] and query.shape[2] > 1:
        # Without a flash kernel, as in float32 or on an older GPU, grouped queries would take the quadratic one.
        key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
        module = _Ungrouped(getattr(module, "is_causal", True))
    has_plain_mask = attention_mask is None or attention_mask.dtype == torch.bool
    has_extras = key.shape[1] != query.shape[1] or options.get("softcap") or options.get("s_aux") is not None
    is_cpu_float32 = eager_on_cpu(query) and query.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if has_extras or not (options.get("dropout") and has_plain_mask and is_cpu_float32):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)

    is_causal = options.get("is_causal")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    if attention_mask is None and is_causal and query.shape[2] > 1:
        attention_mask = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).tril()
    scaling = options.get("scaling") or query.shape[-1] ** -0.5
    scores = (query * scaling) @ key.transpose(2, 3)
    if options.get("position_bias") is not None:
        scores = scores + options["position_bias"]
    if attention_mask is not None:
        scores = scores.masked_fill_(~attention_mask, torch.finfo(scores.dtype).min)
    weights = dropout(scores.softmax(-1), options["dropout"])
    return (weights @ value).transpose(1, 2).contiguous(), None


def _attention_by_layout(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, **options: Json
) -> Tensor:
    """For the real tokens of a batch, from padding_free.py. Each is [rows, heads, columns, head width]."""
    rows, heads, columns, width = query.shape
    query, key, value = (states.transpose(1, 2).flatten(0, 1) for states in (query, key, value))
    if keys_values := options.pop("keys_values", None):
        key, value = (states.reshape(-1, heads, width) for states in keys_values)
    output, _ = _attention(
        module,
        layout.queries.pad(query).transpose(1, 2),
        layout.keys.pad(key).transpose(1, 2),
        layout.keys.pad(value).transpose(1, 2),
        layout.mask,
        **options | {"is_causal": layout.is_causal},
    )
    return layout.queries.unpad(output).view(rows, columns, heads, width)


def _attention_by_sequence(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, lengths: list[int], **options: Json
) -> Tensor:
    """For a decoder's one row of several sequences. Each attends to itself alone, at the cost of its own length."""
    window = options.get("sliding_window") or max(lengths)
    outputs = []
    sequences = zip(query.split(lengths, 2), key.split(lengths, 2), value.split(lengths, 2), strict=True)
    for length, (own_query, own_key, own_value) in zip(lengths, sequences, strict=True):
        mask = None  # which leaves it plainly causal
        if length > window:
            mask = query.new_ones(1, 1, length, length, dtype=torch.bool).tril().triu(1 - window)
        outputs.append(_attention(module, own_query, own_key, own_value, mask, **options)[0])
    return torch.cat(outputs, 1)


class _TanhGELU(nn.Module):
    """GPT-2's activation as one operator, where transformers has eight. That mostly saves memory."""

    def forward(self, input: Tensor) -> Tensor:
        return F.gelu(input, approximate="tanh")
