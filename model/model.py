"""Text classification and regression."""

from typing import Any

from torch import Tensor, nn

from model.transformer import TransformerModel, check_length, make_config, make_transformer
from utils.errors import listing
from utils.log import log
from utils.pretrained import Tokenizer


class TextClassifier(TransformerModel):
    """Any AutoModelForSequenceClassification model, with one output for each of `label_names`."""

    def __init__(
        self,
        label_names: list[str],
        name: str | None = None,
        architecture: dict[str, Any] | None = None,
        tokenizer: Tokenizer = None,
        max_length: int | None = None,
        problem_type: str | None = None,
        stored_config: dict[str, Any] | None = None,
    ) -> None:
        from transformers import AutoModelForSequenceClassification

        super().__init__()
        config = make_config(name, architecture, stored_config, tokenizer)
        self.old_names = [config.id2label[index] for index in sorted(config.id2label)]
        config.id2label = dict(enumerate(label_names))
        config.label2id = {label: index for index, label in enumerate(label_names)}
        config.problem_type = problem_type
        self.transformer = make_transformer(AutoModelForSequenceClassification, config, None if stored_config else name)
        check_length(self.transformer, max_length)
        if name and not stored_config:
            self.adapt_weights()

    def adapt_weights(self) -> None:
        """A head trained on the same labels in another order is reordered, so that each output keeps its meaning."""
        names = list(self.transformer.config.id2label.values())
        old, new = [name.casefold() for name in self.old_names], [name.casefold() for name in names]
        if old == new or "label_0" in old:  # which is transformers' name for a label that has none
            return
        if sorted(old) == sorted(set(new)):
            layers = [layer for layer in self.transformer.modules() if isinstance(layer, nn.Linear)]
            for parameter in [layer for layer in layers if layer.out_features == len(new)][-1].parameters():
                parameter.data = parameter.data[[old.index(name) for name in new]]
        elif len(old) == len(new):
            pairs = (f"{before} as {after}" for before, after in zip(self.old_names, names, strict=True))
            log.warning("The head was trained on other labels, and is used with %s.", listing(pairs))
        elif set(new) < set(old):
            log.warning("To keep the head, set data_loader.args.label_names to its own: %s.", listing(self.old_names))

    def forward(self, **inputs: Tensor) -> Tensor:
        """input_ids, attention_mask and perhaps token_type_ids, each [batch, length] -> logits [batch, labels]."""
        if not self.reads_segments:
            inputs.pop("token_type_ids", None)
        return self.transformer(**inputs).logits
