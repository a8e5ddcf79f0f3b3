"""Masked language modelling."""

from torch import Tensor

from model.projection import allow_narrowing, logits_at
from model.transformer import TransformerModel, check_length, make_config, make_transformer
from utils.pretrained import Tokenizer
from utils.types import JsonObject


class MaskedLM(TransformerModel):
    """Any AutoModelForMaskedLM model: a pretrained one by `name`, or a new one from `architecture`."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        name: str | None = None,
        architecture: JsonObject | None = None,
        max_length: int | None = None,
        stored_config: JsonObject | None = None,
    ) -> None:
        from transformers import AutoModelForMaskedLM

        super().__init__()
        config = make_config(name, architecture, stored_config, tokenizer)
        if stored_config:  # the weights will come from the checkpoint
            name = None
        self.transformer = make_transformer(AutoModelForMaskedLM, config, name)
        check_length(self.transformer, max_length)
        allow_narrowing(self.transformer.base_model)

    def forward(self, positions: Tensor, **inputs: Tensor) -> Tensor:
        """positions: bool [batch, length] -> logits [chosen, vocabulary]."""
        return logits_at(self.transformer, positions, **inputs)
