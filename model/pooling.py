"""Mean pooling for a classifier, in a form that plain transformers can load."""

import json
from pathlib import Path

import torch
from torch import nn

from model.passes import mark_as_built
from utils.pretrained import PretrainedModel, from_hub

_LIKE_BERT = ("bert", "roberta", "xlm-roberta", "camembert", "distilbert")
_RESIDUAL_RATIO = 100  # by which the mean outweighs the first token's own state


def was_trained_for_mean(name: str) -> bool:
    """Return whether the pretrained model's sentence-transformers files say that it averages its tokens."""
    from transformers.utils import cached_file

    with from_hub(name, "model.args.name") as source:
        folder = source["pretrained_model_name_or_path"]
        file = cached_file(
            folder,
            "1_Pooling/config.json",
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
        settings = json.loads(Path(file).read_bytes()) if file else {}
        return settings.get("pooling_mode_mean_tokens") or settings.get("pooling_mode") == "mean"


def pool_by_mean(transformer: PretrainedModel) -> None:
    """Have a new head read the mean of the tokens' states, if the architecture allows it.

    The heads of BERT and its kin read only the first token. So they get one more layer, which attends to every token
    alike and copies their mean there. It is a stock layer, and so an export needs no code of its own.
    """
    config = transformer.config
    if config.model_type == "modernbert":
        config.classifier_pooling = "mean"
    if config.model_type not in _LIKE_BERT:
        return

    layers = next(module for module in transformer.modules() if isinstance(module, nn.ModuleList))
    layers.append(type(layers[-1])(config))
    config.num_hidden_layers += 1
    mark_as_built(transformer)

    linear = linear_layers(layers[-1])
    for module in linear:
        _make_diagonal(module, 0)
    _, _, values, output, *_ = linear  # with no queries and keys, attention is an average
    _make_diagonal(values, 1)
    _make_diagonal(output, _RESIDUAL_RATIO)
    # The head's hidden layer passes the mean on, small enough that a tanh after it is nearly linear.
    _make_diagonal(linear_layers(transformer)[-2], 0.25)


def linear_layers(parent: nn.Module) -> list[nn.Linear]:
    return [module for module in parent.modules() if isinstance(module, nn.Linear)]


@torch.no_grad()
def _make_diagonal(layer: nn.Linear, value: float) -> None:
    layer.weight.zero_().fill_diagonal_(value)
    layer.bias.zero_()
