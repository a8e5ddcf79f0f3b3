"""Loading a pretrained model's weights, from the Hub or a folder."""

from typing import Protocol

import torch

from utils.errors import ConfigError, format_names
from utils.log import log
from utils.pretrained import PretrainedConfig, PretrainedModel, from_hub
from utils.tensors import take_from_file
from utils.types import Json, JsonObject


class AutoClass(Protocol):
    """One of transformers' AutoModelFor... classes."""

    __name__: str
    _model_mapping: dict[type, type]

    def from_config(self, config: PretrainedConfig, **options: Json) -> PretrainedModel: ...

    def from_pretrained(self, **options: Json) -> tuple[PretrainedModel, JsonObject]: ...


def load_pretrained(auto_class: AutoClass, config: PretrainedConfig, name: str, **options: Json) -> PretrainedModel:
    """In float32, unless `options` say otherwise. It tells what is new, and refuses weights of another model."""
    vocab_size = vars(config).pop("_grow_vocabulary_to", None)
    model, loading = load_weights_of(auto_class, config, name, **options)
    if vocab_size:
        added = vocab_size - model.get_input_embeddings().num_embeddings
        grow_vocabulary(model, name, vocab_size)
        log.info("The embeddings grow by %d rows, to %d, for the tokenizer's added tokens.", added, vocab_size)
    resized = sorted(entry[0] for entry in loading["mismatched_keys"])
    missing = sorted(loading["missing_keys"])

    # A new head is expected. A new body means that the weights are not this model's.
    if in_body := [key for key in resized if key.startswith(f"{model.base_model_prefix}.")]:
        raise ConfigError(f"model.args.architecture does not fit the weights of {name}: {format_names(in_body, 3)}.")
    if len(missing) > len(model.state_dict()) / 2:
        found = format_names(sorted(loading["unexpected_keys"]), 3)
        raise ConfigError(
            f"model.args.name: {name} lacks most of this model's weights. It has others, such as {found}."
        )
    if resized or missing:
        log.info("Newly initialised, as %s lacks them or has another size: %s.", name, format_names(resized + missing))
    model.is_resized = bool(resized)
    model.is_pretrained = not resized and not missing
    return model


def load_weights_of(
    auto_class: AutoClass, config: PretrainedConfig, name: str, is_lazy: bool = False, **options: Json
) -> tuple[PretrainedModel, JsonObject]:
    """With `is_lazy`, the weights go on mapping their files."""
    with from_hub(name, "model.args.name") as source:
        model, loading = auto_class.from_pretrained(
            **source,
            **{"dtype": torch.float32} | options,
            config=config,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            use_kernels=False,  # or on a GPU, train() would fetch code from the Hub: see trainer.use_kernels
        )
    if getattr(model, "is_quantized", False):  # its checkpoints would not load
        raise ConfigError(
            f"model.args.name: {name} is quantised. That takes model.args.lora, and bitsandbytes' 4 bits."
        )
    for tensor in [*model.parameters(), *model.buffers()]:
        if not is_lazy and not tensor.untyped_storage().resizable():
            tensor.data = take_from_file(tensor.data)
    not_loaded = {*loading["missing_keys"], *(entry[0] for entry in loading["mismatched_keys"])}
    model.new_parameters = [key for key, _ in model.named_parameters() if key in not_loaded]
    return model, loading


def grow_vocabulary(model: PretrainedModel, name: str, vocab_size: int) -> None:
    with from_hub(name, "model.args.name"):
        model.resize_token_embeddings(vocab_size)  # each new row starts near the mean of the others
