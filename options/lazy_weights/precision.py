"""Choosing the type of a large generator's export: that of its base, if rounding to it changes no prediction."""

import contextlib
import copy
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor, nn

import data_loader as module_data
from base.inference import Inference, validation_loader
from model.transformer import TransformerModel
from options.lazy_weights.exporting import is_large, make_plain
from options.lazy_weights.tensor import blocks
from utils.config.paths import args_of
from utils.errors import UserError
from utils.log import filtered, log
from utils.pretrained import optional_model_config
from utils.tensors import call, logits_of
from utils.types import Json

ROWS = 16  # of validation, on which every token is compared


def choose_dtype(inference: Inference) -> str:
    """Return "float32" for any other model, and whenever the question cannot be settled."""
    model = inference.model
    args = args_of(inference.config.config, "model")
    if not isinstance(model, TransformerModel) or not is_large(model) or not model.transformer.can_generate():
        return "float32"
    name = inference.config.model_arguments.get("name")
    dtype = str(getattr(optional_model_config({"name": name}), "dtype", None)).removeprefix("torch.")
    if dtype not in ("bfloat16", "float16") or args.get("quantize"):  # a merge into 4 bits is not rounded again
        return "float32"

    batches = _validation_batches(inference)
    if not batches:
        log.info("The export is in float32, as there is no validation data to try %s on.", dtype)
        return "float32"
    before = _likeliest_tokens(model, batches)
    with _rounded(model, dtype):
        changed = int((_likeliest_tokens(model, batches) != before).sum())
    found = f"{dtype} changes {changed} of {len(before):,} predicted tokens in validation data"
    if changed:
        log.info("The export is in float32, as %s. For half the size all the same, add --dtype %s.", found, dtype)
        return "float32"
    log.info("The export is in its base's type: %s.", found)
    return dtype


def _validation_batches(inference: Inference) -> list[Json]:
    with contextlib.suppress(UserError), filtered(lambda record: False):
        if loader := validation_loader(copy.copy(inference.config), module_data):
            rows = itertools.islice(loader.sampler, ROWS)
            batches = loader.for_evaluation(loader.dataset, torch.tensor(list(rows)).numpy())
            return [data for data, _ in batches if "targets" in data]
    return []


@torch.no_grad()
def _likeliest_tokens(model: nn.Module, batches: list[Json]) -> Tensor:
    vars(model)["return_logits"] = True  # which a chat model would leave out
    outputs = (call(model, data) for data in batches)
    return torch.cat([logits_of(output).argmax(-1).flatten() for output in outputs])


@contextlib.contextmanager
def _rounded(model: TransformerModel, dtype: str) -> Iterator[None]:
    """Inside this, the model computes in float32 with the weights that the export would have."""

    def run_rounded(layer: nn.Module, args: tuple[Json, ...], kwargs: dict[str, Json], output: Json) -> Json:
        rounded = copy.deepcopy(layer)
        make_plain(model, rounded, dtype)
        return rounded.float().forward(*args, **kwargs)

    layers = blocks(model.transformer).values()
    in_layers = {parameter for layer in layers for parameter in layer.parameters()}
    others = {parameter: parameter.data for parameter in model.parameters() if parameter not in in_layers}
    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(run_rounded, with_kwargs=True))
        for parameter, values in others.items():
            parameter.data = values.to(getattr(torch, dtype)).to(values.dtype)
        yield
    for parameter, values in others.items():
        parameter.data = values
