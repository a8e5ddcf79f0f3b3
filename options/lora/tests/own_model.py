"""A user's model whose constructor does not take `pretrained_base`."""

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification

from model.transformer import TransformerModel, make_config, make_transformer

CHANGED = "bert.encoder.layer.1.output.LayerNorm.weight"


class OwnClassifier(TransformerModel):
    def __init__(self, label_names, name=None, architecture=None, tokenizer=None, stored_config=None, mix=True):
        super().__init__()
        config = make_config(name, architecture, stored_config, tokenizer)
        config.id2label = dict(enumerate(label_names))
        self.transformer = make_transformer(AutoModelForSequenceClassification, config, None if stored_config else name)
        self.mix = nn.Linear(len(label_names), len(label_names)) if mix else nn.Identity()
        if not stored_config:
            self.transformer.get_parameter(CHANGED).data.mul_(1 + torch.rand(()))

    def forward(self, input_ids, attention_mask, token_type_ids=None):
        return self.mix(self.transformer(input_ids=input_ids, attention_mask=attention_mask).logits)
