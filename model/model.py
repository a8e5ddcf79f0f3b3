"""Text classification and regression."""

import functools
import inspect
import math

import torch
from torch import Tensor, nn

from model.pooling import linear_layers, pool_by_mean, was_trained_for_mean
from model.transformer import PretrainedBase, TransformerModel, check_length, make_config, make_transformer
from utils.errors import ConfigError, format_names
from utils.log import log
from utils.options import load_option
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
        target_scale: list[float] | None = None,
        head_scale: list[float] | None = None,
        stored_config: JsonObject | None = None,
        pretrained_base: PretrainedBase | None = None,
        fit_head: bool = False,
        windows: bool = False,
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
        # The checkpoints and adapters of a partly trained model name their base, so it can gain no layer.
        may_grow = fit_head and self.has_new_stock_head and not pretrained_base
        if may_grow and pretrained_name and was_trained_for_mean(pretrained_name):
            pool_by_mean(self.transformer)
        self.windows = load_option("windows").Windows(tokenizer, max_length) if windows else None
        self._known_inputs = _input_names(self.transformer, tokenizer)

        # In regression, the head gives numbers near 1, which its mean and deviation bring to the targets' units.
        self.target_scale = target_scale
        self.head_scale = head_scale
        if not stored_config:
            self.adapt_weights()

    @property
    def has_new_stock_head(self) -> bool:
        """Whether its head is untrained, and is all that stands between the transformer and the output."""
        return not self.starts_trained and type(self).forward is TextClassifier.forward

    def forward(self, **inputs: Tensor) -> Tensor:
        """input_ids, attention_mask and perhaps token_type_ids, each [batch, length] -> logits [batch, labels]."""
        for name in inputs:
            if name not in self._known_inputs:  # transformers accepts any keyword, and would ignore this one
                raise ConfigError(
                    f"model: {type(self).__name__} does not use the input {name!r}. Subclass TextClassifier and take "
                    "that column in `forward`, or remove it from data_loader.args.extra_inputs."
                )
        return self.in_target_units(self._head_outputs(inputs))

    def _head_outputs(self, inputs: dict[str, Tensor]) -> Tensor:
        if not self.reads_segments:
            inputs.pop("token_type_ids", None)
        read = functools.partial(self.by_length, functools.partial(self.passes.sequence_logits, self.transformer))
        return self.windows.pooled(read, inputs) if self.windows else read(inputs)

    def in_target_units(self, logits: Tensor) -> Tensor:
        if self.head_scale:
            mean, deviation = self.head_scale
            return mean + deviation * logits.float()
        return logits

    def features(self, inputs: dict[str, Tensor]) -> Tensor:
        """Return what the output layer reads [batch, width], by having it pass that on unchanged."""
        head = self.output_layer()
        weight, bias = head.weight, head.bias
        head.weight = nn.Parameter(torch.eye(head.in_features).to(weight))
        head.register_parameter("bias", None)
        try:
            return self._head_outputs(inputs)
        finally:
            head.weight, head.bias = weight, bias

    def describe(self) -> JsonObject:
        description = super().describe()
        if self.transformer.config.problem_type == "regression":
            description["head_scale"] = self.head_scale
        return description

    @torch.no_grad()
    def prepare_export(self) -> None:
        """Move the targets' scale into the head's weights, so that plain transformers gives the same numbers."""
        if self.head_scale:
            mean, deviation = self.head_scale
            head = self.output_layer()
            head.weight *= deviation
            if head.bias is not None:
                head.bias.mul_(deviation).add_(mean)
        self.head_scale = None

    def adapt_weights(self) -> None:
        self._match_labels()
        if self.target_scale and self.transformer.config.problem_type == "regression":
            self._match_scale(*self.target_scale)

    def _match_scale(self, mean: float, deviation: float) -> None:
        """A trained head keeps its units if they are about those of the targets. Otherwise it starts afresh."""
        head = self.output_layer()
        offset, unit = self.head_scale or (0.0, 1.0)
        reach = unit * max(1.0, sum(parameter.abs().sum().item() for parameter in head.parameters()))
        needed = max(abs(mean - offset), deviation)
        if self.starts_trained and needed <= reach < 1000 * needed and unit < 100 * deviation:
            return
        if self.starts_trained or reach > 1000 * unit:
            log.info("The head was trained on numbers of another size, so it starts afresh.")
            head.reset_parameters()
        self.starts_trained = False
        # With no bias, the export could not add the mean.
        self.head_scale = [0.0, math.hypot(mean, deviation)] if head.bias is None else [mean, deviation]

    def _match_labels(self) -> None:
        """A head trained on the same labels in another order is reordered, so that each output keeps its meaning.

        One that was trained on other labels is as good as new.
        """
        new_names = list(self.transformer.config.id2label.values())
        old = [str(name).casefold() for name in self.old_names]
        new = [name.casefold() for name in new_names]
        is_unnamed = "label_0" in old  # which is transformers' name for a label that has none
        if old == new or (is_unnamed and (len(old) == len(new) or not getattr(self.transformer, "is_resized", False))):
            return
        if sorted(old) == sorted(set(new)):
            self._reorder_head([old.index(name) for name in new])
            return

        self.starts_trained = False
        self.head_problem = (
            f"The model's head was trained for {format_names(self.old_names)}, not {format_names(new_names)}"
        )
        log.info("%s. To keep its labels, list them in data_loader.args.label_names.", self.head_problem)

    @torch.no_grad()
    def shrink_head(self) -> None:
        """Give the output layer about the size of a new one. It keeps its direction."""
        head = self.output_layer()
        head.weight.copy_(nn.functional.normalize(head.weight))
        if head.bias is not None:
            head.bias.zero_()

    def _reorder_head(self, order: list[int]) -> None:
        for parameter in self.output_layer().parameters():
            parameter.data = parameter.data[order]

    def output_layer(self) -> nn.Linear:
        """Each architecture has its own name for it. It is the last linear layer with an output per label."""
        labels = self.transformer.config.num_labels
        return [layer for layer in linear_layers(self.transformer) if layer.out_features == labels][-1]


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
