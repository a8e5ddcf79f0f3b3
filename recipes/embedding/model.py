"""A transformer whose last hidden states are pooled into one vector for each text."""

import functools
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor

from base.batching import longest_first
from model.transformer import PretrainedBase, TransformerModel, check_length, make_config, make_transformer
from recipes.embedding.settings import Pooling, settings_of
from utils.errors import ConfigError, format_names
from utils.hardware.processes import world_size
from utils.options import load_option
from utils.pretrained import Tokenizer
from utils.tensors import host_copy, to_device
from utils.types import JsonObject

_T5 = ("t5", "mt5", "umt5")  # whose encoder is a model of its own


class TextEmbedder(TransformerModel):
    """Any AutoModel. What the config leaves out comes from the base's own sentence-transformers files."""

    def __init__(
        self,
        name: str | None = None,
        architecture: JsonObject | None = None,
        pooling: Pooling | None = None,
        normalize: bool | None = None,
        truncate_dim: PositiveInt | None = None,
        tokenizer: Tokenizer | None = None,
        query_prompt: str | None = None,
        document_prompt: str | None = None,
        max_length: PositiveInt | None = None,
        fast_paths: bool = False,
        stored_config: JsonObject | None = None,
        pretrained_base: PretrainedBase | None = None,
    ) -> None:
        from transformers import AutoModel, AutoModelForTextEncoding

        super().__init__()
        config = make_config(name, architecture, stored_config, tokenizer)
        if config.is_encoder_decoder and config.model_type not in _T5:
            raise ConfigError(f"model.args: {config.model_type} is an encoder-decoder, and only T5's kind embeds.")
        pretrained_name = None if stored_config else name  # a checkpoint brings its own weights and settings

        base = settings_of(config, pretrained_name)
        if base.unsupported and not pooling:
            raise ConfigError(
                f"model.args.name: {name} has {format_names(base.unsupported)}, so its vectors would not be the same "
                "here. To train its transformer alone, set model.args.pooling."
            )
        given: JsonObject = {"pooling": pooling, "normalize": normalize, "truncate_dim": truncate_dim}
        given |= {"query_prompt": query_prompt, "document_prompt": document_prompt, "max_length": max_length}
        given = {key: value for key, value in given.items() if value is not None}
        self.settings = replace(base, **given, unsupported=[])
        self.settings.keep_in(config)

        auto_class = AutoModelForTextEncoding if config.model_type in _T5 else AutoModel
        self.transformer = make_transformer(auto_class, config, pretrained_name, pretrained_base)
        check_length(self.transformer, max_length)
        self.width = config.get_text_config().hidden_size
        if (truncate_dim or 0) > self.width:
            raise ConfigError(f"model.args.truncate_dim: the vectors have only {self.width} dimensions.")
        self.starts_trained = bool(pretrained_name)  # even if BERT's pooler is new, as nothing reads it
        self.groups_by_length = fast_paths

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """[..., length] -> [..., width]. Padding is on the right, and a text with no tokens gets zeros."""
        device = input_ids.device
        ids, mask = (host_copy(tensor).flatten(0, -2) for tensor in (input_ids, attention_mask))
        lengths = mask.sum(1).numpy()
        order = longest_first(np.flatnonzero(lengths), lengths)

        parts = []
        for group in self._groups(order, lengths, device):
            inputs = [tensor[group.tolist(), : lengths[group[0]]] for tensor in (ids, mask)]
            parts.append(self.embed(*to_device(inputs, device)))
        vectors = torch.cat(parts)

        places = to_device(torch.from_numpy(order), device)
        vectors = vectors.new_zeros(len(ids), vectors.shape[1]).index_copy(0, places, vectors)
        return vectors.unflatten(0, input_ids.shape[:-1])

    def _groups(self, order: np.ndarray, lengths: np.ndarray, device: torch.device) -> list[np.ndarray]:
        """Split the texts into passes wherever that saves enough padding. They all stay in one graph."""
        may_be_sharded = self.training and world_size() > 1  # and FSDP needs as many passes in each process
        if not self.groups_by_length or may_be_sharded or torch.compiler.is_compiling():
            return [order]
        fast_paths = load_option("fast_paths")
        least = 2 * fast_paths.cost_of_a_pass(self, device)  # as in most encoders only attention sees the padding
        return fast_paths.cut_off_padding(order, lengths, least)

    def embed(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """[texts, length] -> float32 [texts, width], in one pass."""
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
        states = self.by_length(functools.partial(self.passes.token_states, self.transformer), inputs)
        return self.pooled(states.float(), attention_mask[:, : states.shape[1]])

    def pooled(self, states: Tensor, attention_mask: Tensor) -> Tensor:
        vectors = pool(states, attention_mask, self.settings.pooling)
        if self.settings.normalize:
            vectors = F.normalize(vectors, dim=1)
        return vectors[:, : self.settings.truncate_dim]

    def card_metadata(self) -> JsonObject:
        if self.export_needs_its_class:
            return {}
        tags = ["sentence-transformers", "feature-extraction"]
        return {"library_name": "sentence-transformers", "pipeline_tag": "sentence-similarity", "tags": tags}

    def export(self, folder: Path, arguments: JsonObject) -> None:
        super().export(folder, arguments)
        if not self.export_needs_its_class:
            self.settings.write(folder, self.width)


def pool(states: Tensor, attention_mask: Tensor, pooling: Pooling) -> Tensor:
    """[texts, length, width] -> [texts, width], with the padding on the right."""
    if pooling == "cls":
        return states[:, 0]
    lengths = attention_mask.sum(1, keepdim=True)
    if pooling == "lasttoken":
        return states.take_along_dim(lengths[:, None] - 1, dim=1)[:, 0]
    is_padding = attention_mask[..., None] == 0
    if pooling == "max":
        return states.masked_fill(is_padding, -torch.inf).max(1).values
    return states.masked_fill(is_padding, 0).sum(1) / lengths
