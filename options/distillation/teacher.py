"""Loading the teacher, and knowing it again when a run resumes."""

import copy
import hashlib
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from base import BaseDataLoader
from base.base_model import model_hook
from base.builder import Builder, describe
from base.experiment import Experiment
from base.weights import load_weights
from options.distillation.hooks import problem_type
from options.distillation.quiet import silenced
from options.distillation.settings import TeacherSection
from options.distillation.teacher_file import kept_teacher
from utils.config.lookup import Modules
from utils.errors import CheckpointError, ConfigError, UserError
from utils.isolation import isolated
from utils.log import log
from utils.options import has_option, load_option
from utils.pretrained import from_hub
from utils.tensors import checksum
from utils.types import Config, JsonObject
from utils.untrusted import check_may_load, mark_untrusted

# Of model.args, those that are about the student's own weights.
_STUDENT_ONLY = ("architecture", "keep_layers", "lora", "freeze", "dtype", "quantize")
LABEL_ARGUMENTS = ("label_names", "output_names")  # under which a model is told what its outputs stand for


@dataclass
class Teacher:
    model: nn.Module  # frozen, in evaluation mode, and on `device`
    loader: BaseDataLoader  # with the teacher's own tokenizer, and no rows
    label_names: list[str] | None  # of its outputs, unless those are a vocabulary
    identity: JsonObject  # which is all that the student's checkpoints keep of it
    device: torch.device
    precision: str
    file: Path | None  # the checkpoint that it was read from


def load_teacher(
    config: Experiment,
    settings: TeacherSection,
    student_loader: BaseDataLoader,
    loaders: Modules,
    models: Modules,
    device: torch.device,
) -> Teacher:
    key = "trainer.teacher.name" if settings.name else "trainer.teacher.checkpoint"
    source = settings.name or settings.checkpoint or ""
    earlier = (config.checkpoint or {}).get("stateful", {}).get("teacher") or {}
    kept = None if settings.name else kept_teacher(config)
    if not kept:
        check_may_load(mark_untrusted(source, config.untrusted), key)
    if earlier.get("link") == source and config.source.is_trusted:  # an older run's config may name saved/best.pth
        source = earlier["source"]

    identity: JsonObject = earlier | {"source": source}
    file = None
    builder: Builder
    try:
        with isolated():
            if settings.name:
                builder, loader, model = _from_name(config, source, student_loader, loaders, models)
            else:
                builder, loader, model = _from_checkpoint(config, source, kept, loaders, models)
                file = builder.resume
    except UserError as error:
        raise type(error)(f"{key}: {str(error).removeprefix('model.args.name: ')}") from None
    if type(loader) is not type(student_loader):
        raise ConfigError(
            f"{key}: the teacher reads with a {type(loader).__name__}, and the student with a "
            f"{type(student_loader).__name__}. They must be of one recipe."
        )

    names = next((builder.model_arguments[name] for name in LABEL_ARGUMENTS if name in builder.model_arguments), None)
    identity["checksum"] = _checksum_of(model, names)
    if earlier.get("checksum") not in (None, identity["checksum"]):
        raise CheckpointError(
            f"{key}: the weights or labels of {kept or source} are not those of the teacher that this run began with, "
            f"{earlier.get('source')}. Name a copy of that with --set {key}=PATH, or start a new run with --init."
        )
    size = sum(parameter.numel() for parameter in model.parameters())
    log.info(f"The teacher is {identity['source']}, with {size:,} parameters.")

    model.requires_grad_(False).eval()
    if config.loads_lazily:
        load_option("sharding").shard_teacher(model, device)
    model.to(device)
    return Teacher(model, loader, names, identity, device, config.settings.precision, file)


def _from_checkpoint(
    config: Experiment, path: str, kept: Path | None, loaders: Modules, models: Modules
) -> tuple[Experiment, BaseDataLoader, nn.Module]:
    """As predict.py would load it."""
    changes = {"trainer.fast_paths": config.settings.fast_paths and has_option("fast_paths")}
    experiment = Experiment(None, kept or path, changes, training=False, extra=config.extra)
    if kept and config.source.is_own:  # this run has loaded it before, with any base model that it names
        experiment.untrusted = set()
    assert experiment.checkpoint
    experiment.wants_lazy_weights = config.loads_lazily
    loader = experiment.init_input_loader(loaders)
    model = experiment.init_obj("model", models)
    load_weights(model, experiment.checkpoint)
    return experiment, loader, model


def _from_name(
    config: Experiment, name: str, student_loader: BaseDataLoader, loaders: Modules, models: Modules
) -> tuple[Builder, BaseDataLoader, nn.Module]:
    """The student's recipe, with the named model and its tokenizer."""
    takes = config.bind("model", models).takes
    if not takes("name"):
        raise ConfigError(f"{config['model']['type']} cannot load a model by name. Give a run's checkpoint instead.")
    kind = problem_type_of(name)
    if kind and problem_type(student_loader) not in (None, kind):
        raise ConfigError(f"{name} was trained for {kind}, which is not the student's task.")
    builder = Builder(_with_model(config.config, name), config.extra)
    own_labels = {key: label_names_of(name) for key in LABEL_ARGUMENTS if takes(key)}

    # With what the student's loader has learnt from the data, this one needs no files.
    binding = builder.bind("data_loader", loaders)
    known = {key: value for key, value in (describe(student_loader) | own_labels).items() if binding.takes(key)}
    builder["data_loader"] = binding.spec | {"args": binding.args | known, "data_files": None}
    with silenced():  # what it would say of a head is about training one
        loader = builder.init_input_loader(loaders)
        model = builder.init_obj("model", models, **own_labels)
    if not model_hook(model, "starts_trained"):
        raise ConfigError(f"{name} has no trained head for this task. Fine-tune it, and give that run as checkpoint.")
    return builder, loader, model


def _with_model(config: Config, name: str) -> Config:
    changed = copy.deepcopy(config)
    args = {key: value for key, value in (changed["model"].get("args") or {}).items() if key not in _STUDENT_ONLY}
    changed["model"]["args"] = args | {"name": name}
    changed["tokenizer"] = None
    return changed


def _checksum_of(model: nn.Module, label_names: list[str] | None) -> str:
    tensors = [value for value in model.state_dict().values() if isinstance(value, torch.Tensor)]
    return hashlib.sha256(repr([label_names, *map(checksum, tensors)]).encode()).hexdigest()


def label_names_of(name: str) -> list[str]:
    """What the named model calls the outputs of its head."""
    from transformers import AutoConfig

    with from_hub(name, "model.args.name") as source:
        names = AutoConfig.from_pretrained(**source).id2label
    return [str(names[index]) for index in sorted(names)]


def problem_type_of(name: str) -> str | None:
    """What the named classifier was trained for, if it says."""
    from transformers import AutoConfig

    with from_hub(name, "model.args.name") as source:
        return getattr(AutoConfig.from_pretrained(**source), "problem_type", None)
