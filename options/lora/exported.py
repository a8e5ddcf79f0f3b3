"""Starting from an adapter's folder, as export.py --adapter or peft writes it, in place of a whole model's."""

import hashlib
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from utils.config.read import read_config
from utils.errors import ConfigError, format_names, require
from utils.files import build_once, cache_folder, sha256_of, write_json
from utils.pretrained import PretrainedModel, from_hub
from utils.text.files import local_path
from utils.types import JsonObject

WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."  # of the names in that file
EXTRAS = "adapted_model.json"  # what peft does not keep: the model's config, and the settings of its run


def is_adapter_tensor(name: str) -> bool:
    return ".lora_" in name or ".token_adapter." in name


def remember_base(folder: Path, base_folder: str) -> None:
    """An export holds no local path, so this machine's cache keeps where the base of the adapter in `folder` is."""
    _base_note(folder).parent.mkdir(parents=True, exist_ok=True)
    write_json(_base_note(folder), {"folder": base_folder})


def _base_note(folder: Path) -> Path:
    return cache_folder("adapters") / f"{sha256_of(folder / WEIGHTS)}.json"


class ExportedAdapter:
    def __init__(self, name: str) -> None:
        require("peft", "lora", "An adapter as model.args.name")
        self.folder = local_path(name)
        self.peft_config = read_config(self.folder / "adapter_config.json")
        if self.peft_config.get("peft_type") != "LORA" or not (self.folder / WEIGHTS).is_file():
            raise ConfigError(f"model.args.name: {name} is not a LoRA adapter with an {WEIGHTS}.")
        self.extras: JsonObject = read_config(self.folder / EXTRAS) if (self.folder / EXTRAS).exists() else {}
        self.revision: str | None = self.peft_config.get("revision")
        self.base = self._find_base()

    def _find_base(self) -> str:
        """Return a name on the Hub, or the folder: where it was at the export, or else here or beside the adapter."""
        name = str(self.peft_config.get("base_model_name_or_path"))
        places = [local_path(name), self.folder.parent / name]
        if (note := _base_note(self.folder)).exists():
            places.insert(0, Path(read_config(note)["folder"]))
        if found := [place for place in places if (place / "config.json").is_file()]:
            return str(found[0])
        if self.extras and not self.revision:  # so it was a folder, and any model of that name on the Hub is another
            raise ConfigError(
                f"model.args.name: the adapter {self.folder} needs its base model, the folder {name}. "
                "Put that beside it, or give its place as base_model_name_or_path in adapter_config.json."
            )
        return name

    def files(self) -> Path:
        """Return a folder with the adapted model's config and tokenizer. What the adapter lacks is the base's."""
        from transformers import AutoConfig, AutoTokenizer

        own = [path for path in sorted(self.folder.iterdir()) if path.suffix in (".json", ".jinja", ".txt", ".model")]

        def build(folder: Path) -> None:
            with from_hub(self.base, "model.args.name") as source:
                if "config" in self.extras:
                    write_json(folder / "config.json", self.extras["config"])
                else:
                    AutoConfig.from_pretrained(**source, revision=self.revision).save_pretrained(folder)
                if not (self.folder / "tokenizer_config.json").exists():
                    AutoTokenizer.from_pretrained(**source, revision=self.revision).save_pretrained(folder)
            for path in own:
                if path.name != "adapter_config.json":
                    shutil.copyfile(path, folder / path.name)

        digest = hashlib.sha256(ascii([self.base, *map(sha256_of, own)]).encode()).hexdigest()
        return build_once(cache_folder("adapters") / digest, build)

    def _tensors(self) -> dict[str, Tensor]:
        return {name.removeprefix(PREFIX): tensor for name, tensor in load_file(self.folder / WEIGHTS).items()}

    @torch.no_grad()
    def load_whole_layers(self, transformer: PretrainedModel) -> None:
        """Give its base the layers that were trained whole, such as a head, where they fit."""
        stored = {name.replace(".base_layer.", "."): tensor for name, tensor in self._tensors().items()}
        missing = set(transformer.new_parameters)
        for name, parameter in transformer.named_parameters():
            if name in stored and stored[name].shape == parameter.shape:
                parameter.copy_(stored[name])
                missing.discard(name)
        transformer.is_pretrained = not missing
        if transformer.can_generate() and (self.folder / "generation_config.json").exists():
            transformer.generation_config = transformer.generation_config.from_pretrained(self.folder)

    def load_lora(self, transformer: PretrainedModel) -> None:
        """Fill the LoRA layers, once the transformer has them."""
        from peft import set_peft_model_state_dict

        state = {name: tensor for name, tensor in self._tensors().items() if is_adapter_tensor(name)}
        if unused := set_peft_model_state_dict(transformer, state).unexpected_keys:
            raise ConfigError(f"model.args.name: this model has no place for the adapter's {format_names(unused, 3)}.")

    def merge_into(self, transformer: PretrainedModel) -> None:
        from peft import LoraConfig, LoraModel

        with from_hub(str(self.folder), "model.args.name"):
            config = LoraConfig.from_pretrained(str(self.folder))
            config.modules_to_save = None
            tuner = LoraModel(transformer, config, "default")
            self.load_lora(transformer)
            tuner.merge_and_unload()
        transformer.requires_grad_(True)


def adapter_files(name: str) -> str:
    return str(ExportedAdapter(name).files())
