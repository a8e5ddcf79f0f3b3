"""A model that marks where an answer starts and ends."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from model.transformer import PretrainedBase, TransformerModel, check_length, make_config, make_transformer
from utils.pretrained import Tokenizer
from utils.types import JsonObject

TOKENS_PER_PASS = 8192  # outside training, where one long context may bring any number of windows
PADDING_LOGIT = -1e4  # which has no probability, and still fits in fp16


class AnswerExtractor(TransformerModel):
    """Any AutoModelForQuestionAnswering model. A base with no such head gets a new one."""

    def __init__(
        self,
        name: str | None = None,
        architecture: JsonObject | None = None,
        tokenizer: Tokenizer | None = None,
        max_length: int | None = None,
        stored_config: JsonObject | None = None,
        pretrained_base: PretrainedBase | None = None,
    ) -> None:
        from transformers import AutoModelForQuestionAnswering

        super().__init__()
        config = make_config(name, architecture, stored_config, tokenizer)
        config.num_labels = 2  # a start and an end, whatever the base was trained to classify
        source = None if stored_config else name  # a checkpoint brings its own weights
        self.transformer = make_transformer(AutoModelForQuestionAnswering, config, source, pretrained_base)
        check_length(self.transformer, max_length)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor) -> Tensor:
        """Each [windows, length] -> logits [windows, 2, length], for the start and for the end."""
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
        if self.reads_segments:
            inputs["token_type_ids"] = token_type_ids
        size = max(1, TOKENS_PER_PASS // input_ids.shape[1])
        if self.training or len(input_ids) <= size:
            return self._logits(inputs)
        starts = range(0, len(input_ids), size)
        return torch.cat([self._logits({key: rows[at : at + size] for key, rows in inputs.items()}) for at in starts])

    def _logits(self, inputs: dict[str, Tensor]) -> Tensor:
        logits = self.by_length(functools.partial(self.passes.token_logits, self.transformer), inputs).transpose(1, 2)
        is_padding = inputs["attention_mask"][:, None] == 0
        logits = F.pad(logits, (0, is_padding.shape[2] - logits.shape[2]))  # what by_length has left out
        # Padding takes no part in the softmax, or a window's loss would depend on the others in its batch.
        return logits.masked_fill(is_padding, PADDING_LOGIT)

    def card_metadata(self) -> JsonObject:
        return super().card_metadata() | {"pipeline_tag": "question-answering"}
