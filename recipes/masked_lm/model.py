"""Masked language modelling."""

import copy

import torch
from torch import Tensor, nn

from model.loading import load_weights_of
from model.passes import mark_as_built
from model.transformer import (
    READS_PADDING,
    PretrainedBase,
    TransformerModel,
    check_length,
    make_config,
    make_transformer,
)
from utils.pretrained import Tokenizer
from utils.tensors import take
from utils.types import JsonObject


class MaskedLM(TransformerModel):
    """Any AutoModelForMaskedLM model: a pretrained one by `name`, or a new one from `architecture`.

    A checkpoint supplies `keeps_pooler` and `stored_config`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        name: str | None = None,
        architecture: JsonObject | None = None,
        max_length: int | None = None,
        stored_config: JsonObject | None = None,
        pretrained_base: PretrainedBase | None = None,
        keeps_pooler: bool = False,
    ) -> None:
        from transformers import AutoModelForMaskedLM

        super().__init__()
        config = make_config(name, architecture, stored_config, tokenizer)
        if stored_config:  # the weights will come from the checkpoint
            name = None
        self.transformer = make_transformer(AutoModelForMaskedLM, config, name, pretrained_base)
        check_length(self.transformer, max_length)
        self.keeps_pooler = False
        names_base = pretrained_base and pretrained_base.is_named_by_checkpoints  # which a classifier would load itself
        if (name or keeps_pooler) and not names_base:
            self._keep_pooler(name)

    def _keep_pooler(self, name: str | None) -> None:
        """Hold the parts of the base's body that a masked LM lacks, frozen, for a classifier that starts from it."""
        from transformers import AutoModel

        body = self.transformer.base_model
        config = copy.deepcopy(self.transformer.config)
        with torch.device("meta"):
            whole = AutoModel.from_config(config, dtype=torch.float32, trust_remote_code=False)
        unused = [part for part, _ in whole.named_children() if getattr(body, part, body) is None]
        if unused and name:
            whole, loading = load_weights_of(AutoModel, config, name)
            if any(key.partition(".")[0] in unused for key in loading["missing_keys"]):
                return

        for part in unused:
            module = whole.get_submodule(part).requires_grad_(False)
            if not name:
                module.to_empty(device="cpu").apply(self.transformer._init_weights)
            holder = nn.Identity()  # which the body can call at no cost
            holder._modules, holder._parameters = module._modules, module._parameters
            setattr(body, part, holder)
            self.keeps_pooler = True
        mark_as_built(self.transformer)

    def describe(self) -> JsonObject:
        return super().describe() | ({"keeps_pooler": True} if self.keeps_pooler else {})

    def head_input(self) -> nn.Module:
        return self.transformer.base_model

    def forward(self, positions: Tensor, **inputs: Tensor) -> Tensor:
        """positions: bool [batch, length] -> logits [chosen, vocabulary]."""
        if self.transformer.config.model_type in READS_PADDING:
            return take(self.by_length(lambda **rows: self.transformer(**rows).logits, inputs), positions)
        return self.passes.output_at(self.transformer, positions, **inputs).logits
