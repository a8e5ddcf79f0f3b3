"""Decoding a token at a time, with a batch that rows can leave. transformers' `generate` runs each to the very end."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from transformers import Cache

from data_loader.text_loader import pad
from recipes.generation.chat_template import common_length
from utils.pretrained import PretrainedModel
from utils.tensors import to_device


class _Stepper:
    """A transformer with the cache of its rows. `logits` [rows, vocabulary] are those of each row's next token."""

    logits: Tensor
    mask: Tensor  # [rows, columns], on the host

    def __init__(self, transformer: PretrainedModel) -> None:
        self.transformer = transformer
        self.caches: dict[str, Cache] = {}  # its name differs among architectures and versions of transformers

    def extend(self, rows: Sequence[list[int]]) -> None:
        """Add these tokens to each row."""
        raise NotImplementedError

    def select(self, rows: list[int]) -> None:
        """Go on with these rows, of which some may be repeated."""
        (cache,) = self.caches.values()
        if rows != list(range(len(self.mask))):
            cache.reorder_cache(to_device(torch.tensor(rows), self.transformer.device))
            self.mask = self.mask[rows]

    def _run(self, inputs: dict[str, Tensor], **options: object) -> None:
        output = self.transformer(
            **to_device(inputs, self.transformer.device), **options, **self.caches, use_cache=True
        )
        self.caches = {name: value for name, value in output.items() if isinstance(value, Cache)}
        self.logits = output.logits[:, -1].float()


class Decoder(_Stepper):
    def __init__(self, transformer: PretrainedModel, prompts: Sequence[list[int]], shares_opening: bool) -> None:
        """With `shares_opening`, what all prompts begin with is run once. Their padding then comes after that."""
        super().__init__(transformer)
        shared = min(common_length(prompts[0], prompt[:-1]) for prompt in prompts) if shares_opening else 0
        self.mask = torch.ones(1 if shared else len(prompts), 0, dtype=torch.long)
        if shared:
            self.extend([prompts[0][:shared]])
            self.select([0] * len(prompts))
        self.extend([prompt[shared:] for prompt in prompts])

    def extend(self, rows: Sequence[list[int]]) -> None:
        ids = pad(rows, 0, left=True)
        self.mask = torch.cat([self.mask, pad([[1] * len(row) for row in rows], 0, left=True)], 1)
        positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        self._run({"input_ids": ids, "attention_mask": self.mask, "position_ids": positions}, logits_to_keep=1)


class EncoderDecoder(_Stepper):
    def __init__(self, transformer: PretrainedModel, prompts: Sequence[list[int]]) -> None:
        super().__init__(transformer)
        self.mask = pad([[1] * len(prompt) for prompt in prompts], 0)
        inputs = to_device({"input_ids": pad(prompts, 0), "attention_mask": self.mask}, transformer.device)
        self.encoded = transformer.get_encoder()(**inputs).last_hidden_state
        self.extend([[transformer.generation_config.decoder_start_token_id]] * len(prompts))

    def extend(self, rows: Sequence[list[int]]) -> None:
        encoded = self.encoded[: len(rows)]  # of which only the shape is read, once the cache has its keys and values
        self._run({"decoder_input_ids": pad(rows, 0), "attention_mask": self.mask}, encoder_outputs=(encoded,))


def decode_greedily(stepper: _Stepper, limit: int, stops: Collection[int]) -> list[list[int]]:
    """Return each row's likeliest tokens, up to `limit` or to one of `stops`, which is included."""
    outputs: list[list[int]] = [[] for _ in stepper.mask]
    running = outputs
    for step in range(1, limit + 1):
        tokens = stepper.logits.argmax(1).tolist()
        for output, token in zip(running, tokens, strict=True):
            output.append(token)
        rows = [row for row, token in enumerate(tokens) if token not in stops]
        if not rows or step == limit:
            break
        running = [running[row] for row in rows]
        stepper.select(rows)
        stepper.extend([output[-1:] for output in running])
    return outputs
