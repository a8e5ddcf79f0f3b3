"""A model that tags each token."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.transformer import PretrainedBase, TransformerModel, check_length, make_config, make_transformer
from utils.errors import format_names
from utils.log import log
from utils.pretrained import PretrainedConfig, Tokenizer
from utils.types import JsonObject

TOKENS_PER_PASS = 8192  # outside training, where one long text may bring any number of windows


class TokenTagger(TransformerModel):
    """Any AutoModelForTokenClassification model, with an output for each of `output_names` at each token.

    It starts from the pretrained `name`, from an `architecture` with random weights, or from a checkpoint's
    `stored_config`. The loader supplies the other arguments.
    """

    def __init__(
        self,
        output_names: list[str],
        name: str | None = None,
        architecture: JsonObject | None = None,
        tokenizer: Tokenizer | None = None,
        max_length: int | None = None,
        freeze_embeddings: bool = False,
        stored_config: JsonObject | None = None,
        pretrained_base: PretrainedBase | None = None,
    ) -> None:
        from transformers import AutoModelForTokenClassification

        super().__init__()
        config = make_config(name, architecture, stored_config, tokenizer)
        self.output_names = output_names
        self.head_names = [str(config.id2label[index]) for index in sorted(config.id2label)]  # as it was trained

        # A head that knows some of these tags is loaded as it is, for adapt_weights to take their rows from.
        if not any(row is not None for row in self._rows_in_head()):
            _name_outputs(config, output_names)
        pretrained_name = None if stored_config else name  # a checkpoint brings its own weights
        self.transformer = make_transformer(AutoModelForTokenClassification, config, pretrained_name, pretrained_base)
        check_length(self.transformer, max_length)
        if freeze_embeddings:
            self.transformer.get_input_embeddings().requires_grad_(False)
        if not stored_config:
            self.adapt_weights()

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """Each [windows, length] -> logits [windows, length, outputs]."""
        if self.training:
            return self._logits(input_ids, attention_mask)

        windows_per_pass = max(1, TOKENS_PER_PASS // input_ids.shape[1])
        parts = []
        for ids, mask in zip(input_ids.split(windows_per_pass), attention_mask.split(windows_per_pass), strict=True):
            parts.append(self._logits(ids, mask))
        return torch.cat(parts)

    def _logits(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
        logits = self.by_length(functools.partial(self.passes.token_logits, self.transformer), inputs)
        missing = input_ids.shape[1] - logits.shape[1]  # the padding that by_length has left out
        return F.pad(logits, (0, 0, 0, missing)) if missing else logits

    def card_metadata(self) -> JsonObject:
        return super().card_metadata() | {"pipeline_tag": "token-classification"}

    def adapt_weights(self) -> None:
        """Keep what a trained head knows: each tag that it shares with the data keeps its row, in the data's order."""
        if self.head_names == self.output_names:
            return
        rows = self._rows_in_head()
        new_names = [name for name, row in zip(self.output_names, rows, strict=True) if row is None]
        if new_names:
            self.starts_trained = False
        if len(new_names) < len(rows):
            self._rebuild_head(rows)
            if new_names:
                log.info("The head was not trained on %s, so those outputs are new.", format_names(new_names))
        self.head_names = self.output_names

    def _rows_in_head(self) -> list[int | None]:
        """For each output, the trained head's row of that name, in any case."""
        exact = {name: row for row, name in enumerate(self.head_names)}
        folded = {name.casefold(): row for name, row in exact.items()}
        return [exact.get(name, folded.get(name.casefold())) for name in self.output_names]

    @torch.no_grad()
    def _rebuild_head(self, rows: list[int | None]) -> None:
        """Each architecture has its own name for the head. It is the last linear layer with an output per tag."""
        candidates = []
        for name, layer in self.transformer.named_modules():
            if isinstance(layer, nn.Linear) and layer.out_features == len(self.head_names):
                candidates.append((name, layer))
        name, old = candidates[-1]

        new = nn.Linear(old.in_features, len(rows), bias=old.bias is not None)
        for new_parameter, old_parameter in zip(new.parameters(), old.parameters(), strict=True):
            for new_row, old_row in enumerate(rows):
                if old_row is not None:
                    new_parameter[new_row] = old_parameter[old_row]
        self.transformer.set_submodule(name, new)
        self.transformer.num_labels = len(rows)
        _name_outputs(self.transformer.config, self.output_names)


def _name_outputs(config: PretrainedConfig, names: list[str]) -> None:
    config.id2label = dict(enumerate(names))
    config.label2id = {name: index for index, name in enumerate(names)}
