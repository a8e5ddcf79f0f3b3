"""The loader keeps each text whole. The model cuts it into the fewest windows that fit, of equal length."""

import math
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from data_loader.data_loaders import TextClassificationLoader
from data_loader.text_loader import pad
from utils.errors import ConfigError
from utils.pretrained import Tokenizer, frame_of
from utils.templates import template
from utils.tensors import host_copy, to_device

MOST_TOKENS = 2**20  # of one text
PASS_TOKENS = 8192  # the most that one pass takes, where a batch has long texts

Inputs = dict[str, Tensor]


def text_limit(loader: TextClassificationLoader) -> int:
    """Return the length at which the loader still truncates, or refuse texts that cannot be cut."""
    if len(loader.text_columns) > 1 or loader.pads_left:
        raise ConfigError(
            "data_loader.args.windows takes neither a pair_column nor a model that is padded on the left."
        )
    return MOST_TOKENS


def usage(loader: TextClassificationLoader) -> str:
    opening, closing = frame_of(loader.tokenizer)
    return template(Path(__file__).with_name("usage.py.jinja")).render(
        opening=opening, closing=closing, max_length=loader.max_length, problem_type=loader.problem_type
    )


class Windows:
    def __init__(self, tokenizer: Tokenizer, max_length: int) -> None:
        self.opening, self.closing = frame_of(tokenizer)
        self.pad_id = tokenizer.pad_token_id
        self.max_length = max_length

    def of(self, ids: Tensor) -> list[list[int]]:
        """Return the windows of one text, each with the special tokens that the text has around it."""
        text = ids[len(self.opening) : len(ids) - len(self.closing)]
        room = self.max_length - len(self.opening) - len(self.closing)
        parts = text.tensor_split(max(1, math.ceil(len(text) / room)))
        return [[*self.opening, *part.tolist(), *self.closing] for part in parts]

    def pooled(self, read: Callable[[Inputs], Tensor], inputs: Inputs) -> Tensor:
        """Return the mean of `read` over each text's windows, as [texts, outputs]."""
        if inputs["input_ids"].shape[1] <= self.max_length:
            return read(inputs)
        lengths = host_copy(inputs["attention_mask"]).sum(1)
        by_text = [self.of(ids[:length]) for ids, length in zip(host_copy(inputs["input_ids"]), lengths, strict=True)]
        windows = [window for own in by_text for window in own]

        def read_part(part: list[list[int]]) -> Tensor:
            batch = {"input_ids": pad(part, self.pad_id), "attention_mask": pad([[1] * len(ids) for ids in part], 0)}
            return read(to_device(batch, inputs["input_ids"].device))

        # With many windows, each pass is run again for its gradient, so that memory does not grow with the text.
        size = max(1, PASS_TOKENS // self.max_length)
        parts = [windows[start : start + size] for start in range(0, len(windows), size)]
        if len(parts) > 1 and torch.is_grad_enabled():
            outputs = [checkpoint(read_part, part, use_reentrant=False) for part in parts]
        else:
            outputs = list(map(read_part, parts))
        return torch.stack([own.float().mean(0) for own in torch.cat(outputs).split(list(map(len, by_text)))])
