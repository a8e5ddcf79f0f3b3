"""Training part of a transformers model: LoRA, through peft, and frozen weights."""

import copy
import json
import re
import warnings
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

from options.lora.base_weights import BaseWeights
from options.lora.exported import EXTRAS, PREFIX, WEIGHTS, is_adapter_tensor, remember_base
from options.lora.quantized import float_layers
from options.lora.settings import Lora, PeftSettings
from utils.errors import ConfigError, UserError, format_names, one_line
from utils.files import write_json
from utils.pretrained import PretrainedModel, without_unsafe

_TASKS = {
    "AutoModelForCausalLM": "CAUSAL_LM",
    "AutoModelForSeq2SeqLM": "SEQ_2_SEQ_LM",
    "AutoModelForSequenceClassification": "SEQ_CLS",
    "AutoModelForTokenClassification": "TOKEN_CLS",
    "AutoModelForQuestionAnswering": "QUESTION_ANS",
}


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
        self.lora = lora
        self.part = part
        head = _head_parameters(transformer)
        new = [transformer.get_parameter(name) for name in getattr(transformer, "new_parameters", ())]
        tables = vocabulary_tables(transformer)
        is_tied = len(tables) == 1 and transformer.get_output_embeddings() is not None
        if max(part.tokens, default=0) >= len(transformer.get_input_embeddings().weight):
            raise ConfigError(f"model.args.lora: the model has no such token as {max(part.tokens)}.")
        if part.experts is None:
            part.experts = _expert_weights(transformer, lora.targets)
        if part.experts and lora.dropout:
            raise ConfigError("model.args.lora.dropout: experts take none. Set it to 0, or leave them out of targets.")
        not_layers = {name.rpartition(".")[0] for name in [*head, *part.experts]}
        config = LoraConfig(
            r=lora.r,
            lora_alpha=lora.alpha,
            lora_dropout=lora.dropout,
            target_modules=lora.targets,
            exclude_modules=sorted(not_layers) or None,
            target_parameters=part.experts or None,
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in transformer.modules()),  # as in GPT-2
            trainable_token_indices=dict.fromkeys(tables, part.tokens) if part.tokens else None,
        )
        layers = {name.rpartition(".")[2] for name, layer in transformer.named_modules() if _is_linear(layer)}
        advice = f"The linear layers are: {format_names(sorted(layers), 20)}."
        try:
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # that only experts are targets
                self.tuner = LoraModel(transformer, config, "default")
        except (ValueError, TypeError) as error:
            raise ConfigError(f"model.args.lora.targets: {one_line(error, 200)} {advice}") from None

        if part.is_new and isinstance(lora.targets, list):
            trained = [*self.tuner.targeted_module_names, *part.experts, *not_layers]
            # peft takes the former names of some experts, such as Mixtral's w1, out of the list as it finds them.
            left = [
                target for target in lora.targets if target in config.target_modules or not config.target_parameters
            ]
            if unmatched := [target for target in left if not any(_matches([target], name) for name in trained)]:
                raise ConfigError(f"model.args.lora.targets: no layer is called {format_names(unmatched)}. {advice}")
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
        whole = _outermost([name.rpartition(".")[0] for name in changed if not is_adapter_tensor(name)])
        for owner in whole:
            own_state = self.transformer.get_submodule(owner).state_dict(prefix=f"{owner}.")
            if any(is_adapter_tensor(name) or "base_layer" in name for name in own_state):
                raise UserError(f"--adapter cannot hold the changes to {owner}. Export the merged model.")
            state |= own_state
        tensors = {PREFIX + name: tensor.clone().contiguous() for name, tensor in state.items()}
        save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
        if base.folder:
            remember_base(folder, base.folder)
        model_config = without_unsafe(json.loads(self.transformer.config.to_json_string(use_diff=False)))
        settings = {"lora": asdict(self.lora), "tokens": self.part.tokens, "experts": self.part.experts}
        write_json(folder / EXTRAS, settings | {"config": model_config})

        config = copy.copy(self.tuner.peft_config["default"])
        config.base_model_name_or_path = _public_name(base)
        config.revision = base.revision
        config.modules_to_save = whole or None
        config.inference_mode = True
        # One of these two tells peft's Auto classes what to load.
        config.task_type = _TASKS.get(str(base.auto_class))
        config.auto_mapping = {"base_model_class": base.auto_class, "parent_library": "transformers"}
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
        imports = f"{base.auto_class}, AutoTokenizer"
        if self.part.quantize:  # the adapter was trained on these rounded weights
            in_float = [name.removesuffix(".base_layer") for name, _ in float_layers(self.transformer)]
            settings = f'load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules={in_float!r}'
            options += f", quantization_config=BitsAndBytesConfig({settings})"
            imports += ", BitsAndBytesConfig"
        lines = [
            "import torch",
            "from peft import PeftConfig, PeftModel",
            f"from transformers import {imports}",
            "",
            "tokenizer = AutoTokenizer.from_pretrained(NAME)",
            "BASE = PeftConfig.from_pretrained(NAME).base_model_name_or_path"
            + ("  # a folder: give its place here" if base.folder else ""),
            f"base = {base.auto_class}.from_pretrained(BASE, {options})",
        ]
        if base.added_rows:
            lines.append(f"base.resize_token_embeddings({base.added_rows.stop})")
        if self.transformer.can_generate():
            lines.append("base.generation_config = base.generation_config.from_pretrained(NAME)")
        lines.append("model = PeftModel.from_pretrained(base, NAME)")
        return "\n".join(lines)


def merge_layers(module: nn.Module) -> None:
    """Do what `Adapter.merge` does, for a part of the transformer."""
    for name, child in module.named_children():
        while "base_layer" in child._modules:  # a mixture's experts are wrapped once for each of their weights
            child.merge()  # type: ignore[operator]
            child = child.get_submodule("base_layer")
            setattr(module, name, child)
        merge_layers(child)


def _head_parameters(transformer: PretrainedModel) -> dict[str, torch.Tensor]:
    """Those that are trained whole: the pooler's, and all outside the body but for a vocabulary's table."""
    body = {parameter for name, parameter in transformer.base_model.named_parameters() if "pooler." not in name}
    body.update(table.get_parameter("weight") for table in vocabulary_tables(transformer).values())
    return {name: parameter for name, parameter in transformer.named_parameters() if parameter not in body}


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or type(module).__name__.endswith("Conv1D")


def _matches(targets: list[str] | str, name: str) -> bool:
    """As in peft: a list has the ends of names, and a text is a regular expression."""
    if isinstance(targets, list):
        return any(f".{name}".endswith(f".{target}") for target in targets)
    return targets == "all-linear" or bool(re.fullmatch(targets, name))


def _expert_weights(transformer: PretrainedModel, targets: list[str] | str) -> list[str]:
    """Return the names of those that are targets. A mixture keeps them [experts, rows, columns], in no linear layer."""
    return [
        name
        for owner, module in transformer.named_modules()
        for name, parameter in module.named_parameters(owner, recurse=False)
        if parameter.ndim == 3 and "Expert" in type(module).__name__
        if _matches(targets, owner) or _matches(targets, name)
    ]


def _public_name(base: BaseWeights) -> str:
    """Return what an export may call the base. Of a folder outside the working one, that is only its own name."""
    path = Path(base.name)
    if base.folder and (path.anchor or ".." in path.parts or base.name.startswith("~")):
        return Path(base.folder).name
    return base.name


def _outermost(modules: list[str]) -> list[str]:
    names = set(modules)
    return sorted(name for name in names if not any(name.startswith(f"{other}.") for other in names))
