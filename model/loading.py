"""Loading a pretrained model's weights, from the Hub or a folder."""

import copy
from pathlib import Path
from typing import Protocol

import torch

from model.adapters import vocabulary_tables
from model.stored_config import limited_modules
from utils.base_weights import HOW_TO_MOVE, BaseWeights, checksum
from utils.errors import CheckpointError, ConfigError, listing
from utils.log import log
from utils.pretrained import PretrainedConfig, PretrainedModel, from_hub
from utils.text_files import local_path
from utils.types import Json, JsonObject

_ROOM_FOR_A_HEAD = 2**26  # parameters


class AutoClass(Protocol):
    """One of transformers' AutoModelFor... classes."""

    __name__: str
    _model_mapping: dict[type, type]

    def from_config(self, config: PretrainedConfig, **options: Json) -> PretrainedModel: ...

    def from_pretrained(self, **options: Json) -> tuple[PretrainedModel, JsonObject]: ...


def load_pretrained(auto_class: AutoClass, config: PretrainedConfig, name: str, **options: Json) -> PretrainedModel:
    """In float32, unless `options` say otherwise. It tells what is new, and refuses weights of another model."""
    vocab_size = vars(config).pop("_grow_vocabulary_to", None)
    model, loading = _from_pretrained(auto_class, config, name, **options)
    if vocab_size:
        added = vocab_size - model.get_input_embeddings().num_embeddings
        _grow(model, name, vocab_size)
        log.info("The embeddings grow by %d rows, to %d, for the tokenizer's added tokens.", added, vocab_size)
    resized = sorted(entry[0] for entry in loading["mismatched_keys"])
    missing = sorted(loading["missing_keys"])

    # A new head is expected. A new body means that the weights are not this model's.
    if in_body := [key for key in resized if key.startswith(f"{model.base_model_prefix}.")]:
        raise ConfigError(f"model.args.architecture does not fit the weights of {name}: {listing(in_body, 3)}.")
    if len(missing) > len(model.state_dict()) / 2:
        found = listing(sorted(loading["unexpected_keys"]), 3)
        raise ConfigError(
            f"model.args.name: {name} lacks most of this model's weights. It has others, such as {found}."
        )
    if resized:
        log.warning("The head of %s has another number of labels, so it gets a new head: %s.", name, listing(resized))
    if missing:
        log.info("Newly initialised, as %s lacks them: %s.", name, listing(missing))
    model.is_pretrained = not resized and not missing
    return model


def _from_pretrained(
    auto_class: AutoClass, config: PretrainedConfig, name: str, **options: Json
) -> tuple[PretrainedModel, JsonObject]:
    with from_hub(name, "model.args.name") as source:
        model, loading = auto_class.from_pretrained(
            **source,
            **{"dtype": torch.float32} | options,
            config=config,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            use_kernels=False,  # or on a GPU, train() would fetch code from the Hub: see trainer.use_kernels
        )
    not_loaded = {*loading["missing_keys"], *(entry[0] for entry in loading["mismatched_keys"])}
    model.new_parameters = [key for key, _ in model.named_parameters() if key in not_loaded]
    return model, loading


def _grow(model: PretrainedModel, name: str, vocab_size: int) -> None:
    with from_hub(name, "model.args.name"):
        model.resize_token_embeddings(vocab_size)  # each new row starts near the mean of the others


def load_base(auto_class: AutoClass, config: PretrainedConfig, base: BaseWeights) -> PretrainedModel:
    """For a run with lora or freeze. `base` is told where it was found, and the checksums of its weights."""
    own_config = _config_of(base)
    if type(config) is type(own_config.get_text_config()):  # transformers has left out its parts for images or sound
        own_config = own_config.get_text_config()
    if local_path(base.name).exists():
        base.folder = str(local_path(base.name).resolve())
        base.revision = None
    elif not base.revision:
        base.revision = _latest_revision(base.name)
    options = {"revision": base.revision}
    if base.keeps_stored_dtype and own_config.dtype:
        options["dtype"] = own_config.dtype

    rows = getattr(own_config.get_text_config(), "vocab_size", 0)
    if base.is_from_checkpoint:
        _check_size(auto_class, config, own_config, base.name)
        model = _load_again(auto_class, config, base.name, rows, options)
    else:
        model = load_pretrained(auto_class, config, base.name, **options)
    model.config.dtype = torch.float32
    for buffer in model.buffers():
        if buffer.is_floating_point():
            buffer.data = buffer.data.float()

    base.auto_class = auto_class.__name__
    base.added_rows = range(rows, getattr(model.config.get_text_config(), "vocab_size", 0))
    for key, parameter in model.named_parameters():
        if key not in model.new_parameters:
            base.loaded[parameter] = checksum(parameter)
    if base.added_rows:
        _count_new_rows_as_zeros(model, base)
    return model


def _latest_revision(name: str) -> str:
    """The Hub's cache keeps each file in a folder that is named after its commit."""
    from huggingface_hub import hf_hub_download

    with from_hub(name, "model.args.name"):
        return Path(hf_hub_download(name, "config.json")).parent.name


def _config_of(base: BaseWeights) -> PretrainedConfig:
    from transformers import AutoConfig

    try:
        with from_hub(base.name, "model.args.name") as source:
            return AutoConfig.from_pretrained(**source, revision=base.revision)
    except ConfigError as error:
        if not base.is_from_checkpoint:
            raise
        cause = str(error).removeprefix("model.args.name: ").partition("\n")[0]
        raise CheckpointError(f"The checkpoint needs its base model: {cause} {HOW_TO_MOVE}") from None


def _check_size(auto_class: AutoClass, config: PretrainedConfig, own_config: PretrainedConfig, name: str) -> None:
    """A checkpoint's config may be a stranger's, and what the base lacks would be allocated at any size."""
    if type(config) is not type(own_config):
        problem = f"{name} is a {own_config.model_type} model, and the checkpoint's base was a {config.model_type}"
        raise CheckpointError(f"{problem}. {HOW_TO_MOVE}")
    sizes = []
    for each in (config, own_config):
        with from_hub(name, "model.args.name"), torch.device("meta"), limited_modules():
            empty = auto_class.from_config(copy.deepcopy(each), trust_remote_code=False)
        sizes.append(sum(tensor.numel() for tensor in [*empty.parameters(), *empty.buffers()]))
    if sizes[0] > 2 * sizes[1] + _ROOM_FOR_A_HEAD:
        raise CheckpointError(f"The checkpoint describes a model far larger than its base, {name}. {HOW_TO_MOVE}")


def _load_again(
    auto_class: AutoClass, config: PretrainedConfig, name: str, rows: int, options: JsonObject
) -> PretrainedModel:
    """With a checkpoint's config, whose vocabulary has already grown from the base's `rows`."""
    text_config = config.get_text_config()
    vocab_size = getattr(text_config, "vocab_size", 0)
    if vocab_size > rows:
        text_config.vocab_size = rows
    model, _ = _from_pretrained(auto_class, config, name, **options)
    if vocab_size > rows:
        _grow(model, name, vocab_size)
    return model


def _count_new_rows_as_zeros(model: PretrainedModel, base: BaseWeights) -> None:
    """They are random, so a table is the base's only once LoRA has moved them out."""
    for parameter in model.parameters():
        if parameter.shape[:1] == (base.added_rows.stop,):
            base.loaded.pop(parameter, None)
    for name, table in vocabulary_tables(model).items():
        if f"{name}.weight" not in model.new_parameters:
            weight = table.get_parameter("weight")
            emptied = weight.detach().clone()
            emptied[base.added_rows.start :] = 0
            base.loaded[weight] = checksum(emptied)
