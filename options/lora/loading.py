"""Loading the base of a run with lora or freeze, and noting the checksums of its weights."""

import copy
from pathlib import Path
from typing import cast

import torch

from model.loading import AutoClass, grow_vocabulary, load_pretrained, load_weights_of
from model.stored_config import limited_modules
from model.transformer import make_config
from options.lazy_weights.stored_type import restore_buffers, stored_dtype
from options.lora.adapters import vocabulary_tables
from options.lora.base_weights import HOW_TO_MOVE, BaseWeights
from options.lora.exported import ExportedAdapter
from options.lora.quantized import Quantizing
from utils.errors import CheckpointError, ConfigError
from utils.pretrained import PretrainedConfig, PretrainedModel, from_hub
from utils.seeding import preserve_generators
from utils.tensors import checksum
from utils.text.files import local_path
from utils.types import JsonObject

_ROOM_FOR_A_HEAD = 2**26  # parameters


class BaseLoader:
    """What a model's constructor gets as `pretrained_base`."""

    is_named_by_checkpoints = True

    def __init__(self, base: BaseWeights, adapter: ExportedAdapter | None = None) -> None:
        self.base = base
        self.adapter = adapter  # the one that the run continues

    def load(self, auto_class: AutoClass, config: PretrainedConfig) -> PretrainedModel:
        model = load_base(auto_class, config, self.base, has_grown=bool(self.adapter))
        if self.adapter:
            self.adapter.load_whole_layers(model)
        return model


def load_merged(auto_class: AutoClass, config: PretrainedConfig, name: str) -> PretrainedModel:
    """Return the base of the adapter in the folder `name`, with that added to its weights."""
    adapter = ExportedAdapter(name)
    vocab_size = vars(config).pop("_grow_vocabulary_to", None)
    model = BaseLoader(BaseWeights(adapter.base, adapter.revision), adapter).load(auto_class, config)
    adapter.merge_into(model)
    if vocab_size:
        grow_vocabulary(model, name, vocab_size)
    return model


def load_base(auto_class: AutoClass, config: PretrainedConfig, base: BaseWeights, has_grown: bool) -> PretrainedModel:
    """For a run with lora or freeze. `base` is told where it was found, and the checksums of its weights.

    With `has_grown`, the config's vocabulary holds any added tokens already, as a checkpoint's does.
    """
    own_config = _config_of(base)
    if type(config) is type(own_config.get_text_config()):  # transformers has left out its parts for images or sound
        own_config = own_config.get_text_config()
    _locate(base)
    options: JsonObject = {"revision": base.revision, "is_lazy": base.stays_mapped}
    if base.keeps_stored_dtype and own_config.dtype:
        options["dtype"] = own_config.dtype
    elif base.stays_mapped:  # and will be in float32, exactly as if it had been loaded so
        options["dtype"] = stored_dtype(base.name, base.revision)

    if base.is_quantized or getattr(own_config, "quantization_config", {}).get("quant_method") == "bitsandbytes":
        auto_class = cast(AutoClass, Quantizing(auto_class, own_config))

    rows = getattr(own_config.get_text_config(), "vocab_size", 0)
    if base.is_from_checkpoint or has_grown:
        _check_size(auto_class, config, own_config, base.name)
        model = _load_again(auto_class, config, base.name, rows, options)
    else:
        model = load_pretrained(auto_class, config, base.name, **options)
    if not base.keeps_stored_dtype:
        restore_buffers(model, auto_class)
    model.config.dtype = torch.float32
    for buffer in model.buffers():
        if buffer.is_floating_point():
            buffer.data = buffer.data.float()

    _note_loaded(model, base, auto_class.__name__, rows)
    return model


def _note_loaded(model: PretrainedModel, base: BaseWeights, auto_class: str, rows: int) -> None:
    """Tell `base` the checksums of the weights that came from it. `rows` is the size of its own vocabulary."""
    base.auto_class = auto_class
    base.added_rows = range(rows, getattr(model.config.get_text_config(), "vocab_size", 0))
    for key, parameter in model.named_parameters():
        if key not in model.new_parameters:
            base.loaded[parameter] = checksum(parameter)
    if base.added_rows:
        _count_new_rows_as_zeros(model, base)


def _locate(base: BaseWeights) -> None:
    """Give `base` its absolute folder, or its revision on the Hub."""
    if local_path(base.name).exists():
        base.folder = str(local_path(base.name).resolve())
        base.revision = None
    elif not base.revision:
        base.revision = _latest_revision(base.name)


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
    """A checkpoint's config may be untrusted, and what the base lacks would be allocated at any size."""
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
    model, _ = load_weights_of(auto_class, config, name, **options)
    if vocab_size > rows:
        grow_vocabulary(model, name, vocab_size)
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


def note_loaded_by_name(model: PretrainedModel, base: BaseWeights) -> None:
    """Tell `base` the checksums of its weights in a transformer that a constructor has loaded without a BaseLoader.

    They come from a second copy, as the constructor may have changed some, and those must be saved.
    """
    if "new_parameters" not in vars(model):  # so not through `make_transformer`, and nothing is known of its weights
        return
    rows = getattr(_config_of(base).get_text_config(), "vocab_size", 0)
    _locate(base)
    with preserve_generators():
        original = _load_again(cast(AutoClass, type(model)), copy.deepcopy(model.config), base.name, rows, {})
    _note_loaded(original, base, type(model).__name__, rows)
    checksums = {name: base.loaded[weight] for name, weight in original.named_parameters() if weight in base.loaded}
    base.loaded = {weight: checksums[name] for name, weight in model.named_parameters() if name in checksums}


def check_architecture(name: str, architecture: JsonObject) -> None:
    """Refuse an untrusted checkpoint's model.args.architecture if it would make the base far larger."""
    from transformers import AutoModel

    _check_size(AutoModel, make_config(name, architecture, None, None), make_config(name, None, None, None), name)
