"""Text classification and regression."""

import inspect

from torch import Tensor, nn

from model.transformer import PretrainedBase, TransformerModel, check_length, make_config, make_transformer
from utils.errors import ConfigError, format_names
from utils.log import log
from utils.pretrained import PretrainedModel, Tokenizer
from utils.types import JsonObject


class TextClassifier(TransformerModel):
    """Any AutoModelForSequenceClassification model, with one output for each of `label_names`.

    It starts from the pretrained `name`, from an `architecture` with random weights, or from a checkpoint's
    `stored_config`. The loader supplies the other arguments.
    """

    def __init__(
        self,
        label_names: list[str],
        name: str | None = None,
        architecture: JsonObject | None = None,
        tokenizer: Tokenizer | None = None,
        max_length: int | None = None,
        problem_type: str | None = None,
        stored_config: JsonObject | None = None,
        pretrained_base: PretrainedBase | None = None,
    ) -> None:
        from transformers import AutoModelForSequenceClassification

        super().__init__()
        config = make_config(name, architecture, stored_config, tokenizer)
        self.old_names = [config.id2label[index] for index in sorted(config.id2label)]  # what its head was trained on
        config.id2label = dict(enumerate(label_names))
        config.label2id = {label: index for index, label in enumerate(label_names)}
        config.problem_type = problem_type

        pretrained_name = None if stored_config else name  # a checkpoint brings its own weights
        self.transformer = make_transformer(
            AutoModelForSequenceClassification, config, pretrained_name, pretrained_base
        )
        check_length(self.transformer, max_length)
        self._known_inputs = _input_names(self.transformer, tokenizer)
        if pretrained_name:
            self.adapt_weights()

    def forward(self, **inputs: Tensor) -> Tensor:
        """input_ids, attention_mask and perhaps token_type_ids, each [batch, length] -> logits [batch, labels]."""
        for name in inputs:
            if name not in self._known_inputs:  # transformers accepts any keyword, and would ignore this one
                raise ConfigError(
                    f"model: {type(self).__name__} does not use the input {name!r}. Subclass TextClassifier and take "
                    "that column in `forward`, or remove it from data_loader.args.extra_inputs."
                )
        if not self.reads_segments:
            inputs.pop("token_type_ids", None)
        return self.passes.sequence_logits(self.transformer, **inputs)

    def adapt_weights(self) -> None:
        """A head trained on the same labels in another order is reordered, so that each output keeps its meaning.

        One that was trained on other labels is as good as new.
        """
        new_names = list(self.transformer.config.id2label.values())
        old = [str(name).casefold() for name in self.old_names]
        new = [name.casefold() for name in new_names]
        if old == new or "label_0" in old:  # which is transformers' name for a label that has none
            return
        if sorted(old) == sorted(set(new)):
            self._reorder_head([old.index(name) for name in new])
            return

        self.starts_trained = False
        if len(old) == len(new):
            renamed = [f"{before} as {after}" for before, after in zip(self.old_names, new_names, strict=True)]
            log.warning("The head was trained on other labels, and is used with %s.", format_names(renamed))
        elif set(new) < set(old):
            log.warning("To keep the head, set data_loader.args.label_names to: %s.", format_names(self.old_names))

    def _reorder_head(self, order: list[int]) -> None:
        for parameter in self.output_layer().parameters():
            parameter.data = parameter.data[order]

    def output_layer(self) -> nn.Linear:
        """Each architecture has its own name for it. It is the last linear layer with an output per label."""
        candidates = []
        for layer in self.transformer.modules():
            if isinstance(layer, nn.Linear) and layer.out_features == self.transformer.config.num_labels:
                candidates.append(layer)
        return candidates[-1]


def _input_names(transformer: PretrainedModel, tokenizer: Tokenizer | None) -> set[str]:
    """The keywords that the tokenizer may give, or that mean something to the transformer."""
    from transformers.utils import TransformersKwargs

    names = {"input_ids", "attention_mask", "token_type_ids"}
    if tokenizer is not None:
        names.update(tokenizer.model_input_names)
    for parameter in inspect.signature(transformer.forward).parameters.values():
        if parameter.kind is not parameter.VAR_KEYWORD:
            names.add(parameter.name)
    names.update(TransformersKwargs.__annotations__)  # what every model takes through **kwargs
    return names
