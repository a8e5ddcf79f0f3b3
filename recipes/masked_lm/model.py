"""Masked language modelling."""

from torch import Tensor, nn

from model.transformer import PretrainedBase, TransformerModel, check_length, make_config, make_transformer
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
        pretrained_base: PretrainedBase | None = None,
    ) -> None:
        from transformers import AutoModelForMaskedLM

        super().__init__()
        config = make_config(name, architecture, stored_config, tokenizer)
        if stored_config:  # the weights will come from the checkpoint
            name = None
        self.transformer = make_transformer(AutoModelForMaskedLM, config, name, pretrained_base)
        check_length(self.transformer, max_length)

    def head_input(self) -> nn.Module:
        return self.transformer.base_model

    def forward(self, positions: Tensor, **inputs: Tensor) -> Tensor:
        """positions: bool [batch, length] -> logits [chosen, vocabulary]."""
        return self.passes.output_at(self.transformer, positions, **inputs).logits
