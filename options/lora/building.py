"""Building a model with model.args.lora, freeze or dtype, or from the checkpoint of such a run."""

import inspect
from dataclasses import asdict
from typing import cast

import torch
from pydantic import NonNegativeInt
from torch import nn

from base.builder import Builder
from model.transformer import TransformerModel
from options.lazy_weights.tensor import return_large_blocks
from options.lora.base_weights import BaseWeights
from options.lora.exported import EXTRAS, ExportedAdapter
from options.lora.loading import BaseLoader, check_architecture, note_loaded_by_name
from options.lora.settings import PART_KEYS, PeftSettings, new_part, stored_part
from options.lora.trained_part import HasUntrainedTokens, TrainsPart, train_part
from utils.config.binding import Binding
from utils.errors import ConfigError
from utils.hardware.devices import best_precision
from utils.log import log
from utils.pretrained import is_adapter_folder
from utils.untrusted import mark_untrusted
from utils.validation import validate


def check_model(binding: Binding) -> None:
    """Check the settings, before anything slow is built."""
    kind = binding.target
    if not (inspect.isclass(kind) and issubclass(kind, TransformerModel | TrainsPart)):
        key = next(key for key in binding.reserved if key in PART_KEYS)
        raise ConfigError(f"model.args.{key}: unknown key. It is for a TransformerModel, and {kind.__name__} is none.")
    PeftSettings.of(binding.reserved)


def build_model(builder: Builder, binding: Binding, args: tuple[object, ...]) -> nn.Module:
    wanted = PeftSettings.of(binding.reserved)

    if wanted.quantize and builder.settings.strategy == "fsdp" and builder.training:
        raise ConfigError('model.args.quantize does not go with trainer.strategy "fsdp". Use "ddp" or "zero".')
    chooses_dtype = wanted.lora and "dtype" not in binding.reserved
    if chooses_dtype:
        wanted.dtype = _autocast_dtype(builder)

    # With --init, what is trained is as in that checkpoint until its weights are in.
    adapter = None
    if builder.stored:
        part = stored_part(builder.stored, builder.config, is_for_init=not builder.checkpoint)
        if chooses_dtype and part.lora:
            wanted.dtype = part.dtype
    else:
        tokenizer = None if builder.loader is None else builder.loader.tokenizer
        part = new_part(wanted, binding.args.get("name"), tokenizer)
        if "keep_layers" in binding.reserved:  # its layers have other names than the base's
            part.base = None
        if part.base and is_adapter_folder(part.base.name):
            adapter = _continue_adapter(part, ExportedAdapter(part.base.name), binding)
    if builder.loads_lazily or part.quantize or part.dtype != "float32":
        return_large_blocks()
    if part.base:
        part.base.is_lazy = builder.loads_lazily
    model = _on_base(builder, binding, args, part.base, adapter) if part.base else builder.construct(binding, args)

    if not builder.stored:
        model = builder.take_first_weights(model, binding, args)
        if part.lora and not adapter and isinstance(model, HasUntrainedTokens):
            part.tokens = [*part.tokens, *model.untrained_tokens()]
        train_part(model, part)
        if adapter:
            adapter.load_lora(model.get_submodule("transformer"))
        return model

    train_part(model, part)
    started = builder.take_first_weights(model, binding, args)
    if builder.init_checkpoint and (part != wanted or started is not model):
        train_part(started, wanted)
        log.info(
            "--init: model.args.lora, freeze, dtype, quantize or keep_layers has changed, "
            "so checkpoints hold the whole model."
        )
    return started


def _autocast_dtype(builder: Builder) -> str:
    """Return the type that the run multiplies in. Autocast would keep a second copy of frozen weights in any other."""
    precision: str = builder.settings.precision
    if precision == "auto":
        precision = best_precision(torch.device("cuda" if builder["n_gpu"] and torch.cuda.is_available() else "cpu"))
    return {"bf16": "bfloat16", "fp16": "float16"}.get(precision, "float32")


def _continue_adapter(part: PeftSettings, adapter: ExportedAdapter, binding: Binding) -> ExportedAdapter | None:
    """If the run has its settings, give `part` its base and return the adapter. Otherwise it is to be merged."""
    is_same = part.lora and asdict(part.lora) == adapter.extras.get("lora") and not part.tokens
    if (
        not is_same
        or not binding.takes("pretrained_base")
        or not issubclass(cast(type, binding.target), TransformerModel)
    ):
        log.info("The adapter had other settings or tokens, so it is merged, and checkpoints hold the whole model.")
        part.base = None
        return None
    part.base = part.loads(BaseWeights(adapter.base, adapter.revision))
    part.tokens = validate(adapter.extras.get("tokens"), list[NonNegativeInt], f"{EXTRAS}: tokens")
    part.experts = validate(adapter.extras.get("experts"), list[str], f"{EXTRAS}: experts")
    return adapter


def _on_base(
    builder: Builder, binding: Binding, args: tuple[object, ...], base: BaseWeights, adapter: ExportedAdapter | None
) -> nn.Module:
    """Call the constructor with the base's weights. The base sets the limit on its size."""
    if binding.takes("pretrained_base"):
        model = binding.build(args, builder.model_arguments | {"pretrained_base": BaseLoader(base, adapter)}, {})
        if base.stays_mapped and not base.keeps_stored_dtype:
            base.convert(model)
        return model

    # A constructor that cannot be given the base loads it by its name, as it did when its run began.
    arguments = {key: value for key, value in builder.model_arguments.items() if key != "stored_config"}
    name = mark_untrusted(base.name, builder.untrusted)
    if builder.checkpoint and builder.untrusted and arguments.get("architecture"):
        check_architecture(name, arguments["architecture"])
    model = binding.build(args, arguments | {"name": name}, {})
    if isinstance(model, TransformerModel):
        note_loaded_by_name(model.transformer, base)
    return model
