"""Training part of a transformers model: LoRA, through peft, and frozen weights."""

import copy
import re
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

from options.lora.base_weights import BaseWeights
from options.lora.settings import Lora, PeftSettings
from utils.errors import ConfigError, UserError, format_names, one_line
from utils.pretrained import PretrainedModel


def vocabulary_tables(transformer: PretrainedModel) -> dict[str, nn.Module]:
    """By name: the embeddings, and the vocabulary head if it has weights of its own."""
    embeddings = transformer.get_input_embeddings()
    tables = [embeddings]
    head = transformer.get_output_embeddings()
    if head is not None and head.weight is not embeddings.weight:
        tables.append(head)
    return {name: module for name, module in transformer.named_modules() if module in tables}


def freeze(model: nn.Module, patterns: list[str]) -> None:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        matches = [name for name in parameters if re.search(pattern, name)]
        if not matches:
            examples = format_names([*list(parameters)[:2], *list(parameters)[-2:]])
            raise ConfigError(f"model.args.freeze: {pattern!r} matches no parameter. The names look like: {examples}.")
        for name in matches:
            parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise ConfigError("model.args.freeze leaves nothing to train.")


class Adapter:
    """Puts LoRA layers into `transformer`, and freezes all of it but them, its head and the rows of added tokens."""

    def __init__(self, transformer: PretrainedModel, lora: Lora, part: PeftSettings) -> None:
        from peft import LoraConfig, LoraModel
        from transformers.pytorch_utils import Conv1D

        self.transformer = transformer
        head = _head_parameters(transformer)
        new = [transformer.get_parameter(name) for name in getattr(transformer, "new_parameters", ())]
        tables = vocabulary_tables(transformer)
        is_tied = len(tables) == 1 and transformer.get_output_embeddings() is not None
        if max(part.tokens, default=0) >= len(transformer.get_input_embeddings().weight):
            raise ConfigError(f"model.args.lora: the model has no such token as {max(part.tokens)}.")
        config = LoraConfig(
            r=lora.r,
            lora_alpha=lora.alpha,
            lora_dropout=lora.dropout,
            target_modules=lora.targets,
            exclude_modules=sorted({name.rpartition(".")[0] for name in head}) or None,
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in transformer.modules()),  # as in GPT-2
            trainable_token_indices=dict.fromkeys(tables, part.tokens) if part.tokens else None,
        )
        try:
            self.tuner = LoraModel(transformer, config, "default")
        except (ValueError, TypeError, re.error) as error:
            names = {name.rpartition(".")[2] for name, layer in transformer.named_modules() if _is_linear(layer)}
            problem = one_line(error, 200)
            raise ConfigError(
                f"model.args.lora: {problem} The linear layers are: {format_names(sorted(names))}."
            ) from None
        ends = (transformer.get_input_embeddings(), transformer.get_output_embeddings())
        if is_tied and any(hasattr(layer, "lora_A") for layer in ends):
            raise ConfigError(
                "model.args.lora.targets: this model's embeddings and its head are one table, which an export could "
                "not keep apart. Leave both out."
            )
        for parameter in [*head.values(), *new]:
            parameter.requires_grad_(True)

        # peft now has its own copy of the new rows. With zeros in their place, the tables need not be saved.
        if part.base and part.base.added_rows:
            for table in tables.values():
                table.get_parameter("weight").data[part.base.added_rows.start :] = 0

    def merge(self) -> None:
        """Add what was learnt to the plain layers, and put those back."""
        self.tuner.merge_and_unload()

    def export(self, folder: Path, base: BaseWeights, changed: list[str]) -> None:
        """In peft's format. `changed` names the transformer's parameters that are not the base's."""
        from peft import get_peft_model_state_dict

        state = get_peft_model_state_dict(self.transformer, save_embedding_layers=False)
        whole = _outermost([name.rpartition(".")[0] for name in changed if not _is_adapter(name)])
        for owner in whole:
            own_state = self.transformer.get_submodule(owner).state_dict(prefix=f"{owner}.")
            if any(_is_adapter(name) or "base_layer" in name for name in own_state):
                raise UserError(f"--adapter cannot hold the changes to {owner}. Export the merged model.")
            state |= own_state
        tensors = {f"base_model.model.{name}": tensor.clone().contiguous() for name, tensor in state.items()}
        save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})

        config = copy.copy(self.tuner.peft_config["default"])
        config.base_model_name_or_path = base.folder or base.name
        config.revision = base.revision
        config.modules_to_save = whole or None
        config.inference_mode = True
        config.save_pretrained(str(folder))
        if self.transformer.can_generate():
            self.transformer.generation_config.save_pretrained(folder)

    def usage(self, base: BaseWeights) -> str:
        """For the model card: code that loads the adapter NAME as `model`."""
        options = "dtype=torch.float32"
        if base.revision:
            options += f", revision={base.revision!r}"
        if self.transformer.get_output_embeddings() is None:
            config = self.transformer.config
            options += f", id2label={config.id2label!r}, pad_token_id={config.pad_token_id}"
            options += ", ignore_mismatched_sizes=True"
        lines = [
            "import torch",
            "from peft import PeftConfig, PeftModel",
            f"from transformers import {base.auto_class}, AutoTokenizer",
            "",
            "tokenizer = AutoTokenizer.from_pretrained(NAME)",
            "BASE = PeftConfig.from_pretrained(NAME).base_model_name_or_path",
            f"base = {base.auto_class}.from_pretrained(BASE, {options})",
        ]
        if base.added_rows:
            lines.append(f"base.resize_token_embeddings({base.added_rows.stop})")
        if self.transformer.can_generate():
            lines.append("base.generation_config = base.generation_config.from_pretrained(NAME)")
        lines.append("model = PeftModel.from_pretrained(base, NAME)")
        return "\n".join(lines)


def _head_parameters(transformer: PretrainedModel) -> dict[str, torch.Tensor]:
    """Those that are trained whole: the pooler's, and all outside the body but for a vocabulary's table."""
    body = {parameter for name, parameter in transformer.base_model.named_parameters() if "pooler." not in name}
    body.update(table.get_parameter("weight") for table in vocabulary_tables(transformer).values())
    return {name: parameter for name, parameter in transformer.named_parameters() if parameter not in body}


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


def _is_adapter(name: str) -> bool:
    return ".lora_" in name or ".token_adapter." in name


def _outermost(modules: list[str]) -> list[str]:
    names = set(modules)
    return sorted(name for name in names if not any(name.startswith(f"{other}.") for other in names))
