"""The half of ConfigParser that turns config entries into objects."""

import contextlib
import copy
import functools
import inspect
import json
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from utils.base_weights import BaseWeights
from utils.building import Building, building
from utils.config.allocation import AllocationLimit
from utils.config.binding import Binding, Defaults, is_scorer
from utils.config.check import check_inference_changes, warn_about_misplaced_loader_args
from utils.config.held_out import with_changed_settings
from utils.config.lookup import Definition, Modules, check_extra, makes
from utils.config.optimizer import GroupRules
from utils.config.read import real_key
from utils.config.schedulers import SchedulerBuilder
from utils.config.schema import OptimizerSection, TrainerSettings, check_section
from utils.config.trained_part import TrainedPart, model_args, new_part, stored_part
from utils.config.weights import carry_over_weights, frozen_names, in_loader_order, load_weights, match_structure
from utils.errors import ConfigError, listing, nearest
from utils.log import log, silenced
from utils.pretrained import (
    TRAINED_TOKENIZERS,
    Tokenizer,
    UntrainedTokenizer,
    is_encoder_decoder,
    load_tokenizer,
    tokenizer_from_data,
)
from utils.seeding import derive_seed, seed_everything
from utils.text_files import local_path
from utils.types import Built, Checkpoint, Config, Json, JsonObject

# The method that the type under each key must have.
_MUST_HAVE = {"model": "forward", "data_loader": "__iter__", "optimizer": "step", "lr_scheduler": "step"}


def describe(thing: object) -> JsonObject:
    """What a loader or a model says of itself, if anything."""
    if not hasattr(thing, "describe"):
        return {}
    description = thing.describe()
    try:
        return json.loads(json.dumps(description))
    except TypeError as error:
        raise ConfigError(f"{type(thing).__name__}.describe() must return JSON data: {error}.") from None


class Builder:
    """Build the loader first: what it learnt from the data is given to everything built after it."""

    def __init__(
        self, config: Config, checkpoint: Checkpoint | None, init: Checkpoint | None, extra: Sequence[Definition] = ()
    ) -> None:
        self.config = config
        self.checkpoint = checkpoint
        self.extra = check_extra(extra)
        # The checkpoint that gives the architecture and the tokenizer, in place of the config.
        self.origin: Checkpoint = checkpoint or init or {}
        self.group_rules: weakref.WeakKeyDictionary[Optimizer, GroupRules] = weakref.WeakKeyDictionary()
        # What a stranger's checkpoint may not reach. None if the checkpoint is the user's own.
        self.confinement: Building | None = None
        self.training = True
        self._loader: Built = None
        self._loss: Built = None

    def __getitem__(self, key: str) -> Json:
        return self.config[real_key(key)]

    def __setitem__(self, key: str, value: Json) -> None:
        self.config[real_key(key)] = value

    def __contains__(self, key: str) -> bool:
        return self.config.get(real_key(key)) is not None

    @property
    def settings(self) -> TrainerSettings:
        """config["trainer"] as it now stands, with the defaults filled in."""
        return TrainerSettings.from_section(self["trainer"])

    def forget_loader(self) -> None:
        """Start a new set of objects, which take nothing from the loader that was built before."""
        self._loader = None
        vars(self).pop("tokenizer", None)

    def train_on(self, loader: Built) -> None:
        """For a loader that wraps the one that was built. The scheduler counts this one's steps."""
        self._loader = loader

    def _building(
        self,
        may_read_data: bool = True,
        loader_class: object = None,
        is_for_inference: bool = False,
        base: BaseWeights | None = None,
    ) -> contextlib.AbstractContextManager[None]:
        context = self.confinement or Building()
        may_read_data = may_read_data or context.may_read_data
        checkpoint = with_changed_settings(self.checkpoint, self.config, loader_class)
        context = replace(context, checkpoint=checkpoint, may_read_data=may_read_data, keeps_columns=not self.training)
        context = replace(context, is_for_inference=is_for_inference, base=base, fast_paths=self.settings.fast_paths)
        if self.checkpoint and self.training:
            context = replace(context, padding_free=self.checkpoint.get("progress", {}).get("padding_free", False))
        if not self.checkpoint:
            context = replace(context, parent=self.origin)
        return building(context)

    # Looking up types

    def bind(self, key: str, module: Modules) -> Binding:
        key = real_key(key)
        if key in _MUST_HAVE:
            return self._bind(self.config.get(key), key, module, makes(_MUST_HAVE[key]))
        return self._bind(self.config.get(key), key, module, callable)

    def _bind(self, spec: Json, path: str, module: Modules, fits: Callable[[Definition], bool]) -> Binding:
        return Binding(spec, path, module, fits, self.extra)

    def check_types(self, **modules: Modules) -> None:
        """Look up the types and check the arguments under these keys now, before anything slow is built."""
        for key, module in modules.items():
            if key not in self:
                continue
            binding = self.bind(key, module)
            if key == "data_loader":
                warn_about_misplaced_loader_args(self.config, list(binding.signature.hints))

    # Building

    def init_obj(self, key: str, module: Modules, *args: object, **kwargs: object) -> Built:
        """`config.init_obj("key", module, a, b=1)` is `module.<type>(a, b=1, **<args>)`."""
        if key == "lr_scheduler" and key not in self:
            return None
        binding = self.bind(key, module)
        is_optimizer = inspect.isclass(binding.target) and issubclass(binding.target, Optimizer)
        if binding.path == "data_loader":
            return self._build_loader(binding, args, kwargs)
        if binding.path == "model":
            return self._build_model(binding, args, kwargs)
        if args and (is_optimizer or binding.path == "optimizer"):
            return self._build_optimizer(binding, args, kwargs)
        if binding.path == "lr_scheduler":
            return self._build_scheduler(binding, module, args, kwargs)
        return binding.build(args, kwargs, self._defaults())

    def init_ftn(self, key: str, module: Modules, *args: object, **kwargs: object) -> Callable[..., Built]:
        """Like `init_obj`, but returns the function with those arguments filled in rather than calling it."""
        return self.bind(key, module).partial(args, kwargs, self._defaults(), later=None)

    def init_loss(self, module: Modules) -> Built:
        binding = self._bind(self["loss"], "loss", module, is_scorer)
        self._check_agrees_with_loader(binding)
        with self._building():
            self._loss = binding.scorer(self._defaults())
        return self._loss

    def init_metrics(self, module: Modules, *keys: str) -> list[Built]:
        """Those listed under `keys`, by default under "metrics"."""
        metrics = {}
        seen = []
        for key in keys or ["metrics"]:
            for index, spec in enumerate(self[key]):
                if spec in seen:
                    continue
                seen.append(spec)
                with self._building():
                    metric = self._bind(spec, f"{key}.{index}", module, is_scorer).scorer(self._defaults())
                if metric.__name__ in metrics or metric.__name__ == "loss":
                    raise ConfigError(f'{key}.{index}: the name {metric.__name__} is taken. Give it a "name".')
                metrics[metric.__name__] = metric
        return list(metrics.values())

    def init_test_loader(self, module: Modules, file: str | None = None) -> Built:
        """The loader of `file`, or of the test split. None if the config has none."""
        binding = self.bind("data_loader", module)
        files = dict(binding.spec.get("data_files") or {})
        if file and not self.checkpoint:  # nothing has been trained, so the config's files have no bearing
            files = {}
        if file:
            files["test"] = file
        if not binding.takes("training"):  # so it knows only one split
            if not files.get("test"):
                return None
            return self._build_inference_loader(binding, {"train": files["test"]})
        try:
            return self._build_inference_loader(binding, files)
        except LookupError:  # only the loader can tell, as one file may hold all the splits
            if files.get("test") or not files:
                raise
            return None

    def init_input_loader(self, module: Modules) -> Built:
        """For predicting. A loader that describes itself is rebuilt without any data files."""
        binding = self.bind("data_loader", module)
        files = binding.spec.get("data_files") or {}
        if self.origin.get("data_loader"):
            files = {}
        return self._build_inference_loader(binding, files, may_read_data=False)

    # What constructors get without being told

    def _defaults(self) -> Defaults:
        defaults: dict[str, Callable[[], object]] = {
            "seed": lambda: self["seed"],
            "tokenizer": lambda: getattr(self._loader, "tokenizer", None) or self.tokenizer,
            "pad_multiple": self._pad_multiple,
            "encoder_decoder": lambda: is_encoder_decoder(self._model_args),
            # For a loader that seldom needs to know, and whose model may not be one of transformers'.
            "is_encoder_decoder": lambda: functools.partial(is_encoder_decoder, self._model_args),
        }
        description = describe(self._loader)
        if not description and self.checkpoint:
            description = self.checkpoint.get("data_loader") or {}
        for name in description:
            defaults[name] = functools.partial(description.get, name)
        return defaults

    def _pad_multiple(self) -> int:
        if self["n_gpu"] and torch.cuda.is_available():
            return 8  # for tensor cores
        return 1

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | UntrainedTokenizer:
        """The checkpoint's, or else the one that the config names, or else the pretrained model's."""
        if stored := self.origin.get("tokenizer"):
            return tokenizer_from_data(stored)
        spec = copy.deepcopy(self["tokenizer"])  # as transformers may change what it is given
        model_name = self._model_args.get("name")
        if isinstance(spec, str):
            spec = {"type": spec}
        if not spec:
            if isinstance(model_name, str):
                return load_tokenizer(model_name, "model.args.name")
            raise ConfigError("tokenizer is missing from the config, and there is no model.args.name to take it from.")

        kind = spec.get("type") or model_name  # with no type, the args are for the model's own
        if not isinstance(kind, str):
            raise ConfigError("tokenizer.type is missing from the config, and there is no model.args.name for it.")
        args = spec.get("args") or {}
        if kind in TRAINED_TOKENIZERS:
            if model_name:
                raise ConfigError(
                    f"tokenizer: the ids of a newly trained one would mean nothing to {model_name}. "
                    "Set tokenizer to null to use the model's own."
                )
            return UntrainedTokenizer(kind, args)
        match = nearest(kind, TRAINED_TOKENIZERS, 0.8)
        if match and not Path(kind).exists():
            raise ConfigError(f"tokenizer.type: unknown type {kind!r}. Did you mean {match!r}?")
        return load_tokenizer(kind, "tokenizer.type", **args)

    @property
    def _model_args(self) -> JsonObject:
        spec = self["model"] or {}
        return (spec.get("args") or {}) | self.origin.get("model", {})

    @property
    def base_model(self) -> str | None:
        """The Hub's model that the first weights come from, if any."""
        if self.origin:
            return self.origin.get("base_model")
        name = self._model_args.get("name")
        if isinstance(name, str) and not local_path(name).exists():
            return name
        return None

    # Each kind of object

    def _build_inference_loader(self, binding: Binding, files: JsonObject, may_read_data: bool = True) -> Built:
        wanted = {"training": False, "shuffle": False, "validation_split": 0.0}
        kwargs = {name: value for name, value in wanted.items() if binding.takes(name)}
        binding.spec = binding.spec | {"data_files": files}
        return self._build_loader(binding, (), kwargs, may_read_data, is_for_inference=True)

    def _build_loader(
        self,
        binding: Binding,
        args: tuple[object, ...],
        kwargs: Mapping[str, object],
        may_read_data: bool = True,
        is_for_inference: bool = False,
    ) -> Built:
        files = binding.spec.get("data_files")
        if files and not binding.takes("data_files"):
            raise ConfigError(
                f"{binding.spec['type']} has no data_files argument, so it can use neither --data nor "
                "data_loader.data_files. Add the argument, or set that key to null."
            )
        if self.checkpoint:
            fixed = tuple(getattr(binding.target, "fixed_by_weights", ()))
            check_inference_changes(self.checkpoint["config"], self.config, fixed)
        seed_everything(self["seed"])
        with self._building(may_read_data, binding.target, is_for_inference):
            loader = binding.build(args, kwargs, {**self._defaults(), "data_files": lambda: files})
        if self._loader is None:
            self._loader = loader
        return loader

    def _check_agrees_with_loader(self, binding: Binding) -> None:
        """A loader lists under `decides` the settings on which the model and the loss must agree with it."""
        for name in getattr(self._loader, "decides", ()):
            if name in binding.args:
                remedy = f"Set data_loader.args.{name} instead"
                raise ConfigError(f"{binding.path}.args.{name} comes from the loader. {remedy}.")

    def _build_model(self, binding: Binding, args: tuple[object, ...], kwargs: Mapping[str, object]) -> Built:
        self._check_agrees_with_loader(binding)
        stored = {name: value for name, value in self.origin.get("model", {}).items() if binding.takes(name)}
        part = self._part_as_built(binding)
        seed_everything(derive_seed(self["seed"], "model"))
        with self._building(base=part.base), contextlib.ExitStack() as limits:
            self.model_arguments = binding.partial(args, {**stored, **kwargs}, self._defaults()).keywords
            self._put_labels_in_order()
            has_checkpoint_size = stored or (self.checkpoint and self.confinement)
            if has_checkpoint_size and not part.base:  # a base sets its own limit
                limits.enter_context(AllocationLimit(self.origin))
            model = binding.build(args, self.model_arguments, {})
        if binding.keep_layers is not None and not self.origin:
            model = self._with_kept_layers(model, binding, args)
        if part:
            model.train_part(part)

        if self.checkpoint:
            match_structure(model, self.checkpoint)
        elif self.origin:  # so it came from --init
            unused = [key for key in ("name", "architecture") if binding.args.get(key)]
            if stored and unused:
                log.info("--init: the checkpoint's architecture replaces that of model.args (%s).", listing(unused))
            carry_over_weights(model, self.origin)
            if binding.keep_layers not in (None, model_args(self.origin["config"]).get("keep_layers")):
                model.train_part(part := TrainedPart())
                model = self._with_kept_layers(model, binding, args)
            if part != binding.trained_part:
                model.train_part(replace(binding.trained_part))
                log.info("--init: model.args.lora, freeze or dtype has changed, so checkpoints hold the whole model.")
        return model

    def _with_kept_layers(self, whole: Built, binding: Binding, args: tuple[object, ...]) -> Built:
        """Built from its description, just as it will be from its checkpoints."""
        description, weights = whole.with_layers(binding.keep_layers)
        self.model_arguments |= description
        with self._building(), silenced():
            model = binding.build(args, self.model_arguments, {})
        state = {name: weights.get(name, own) for name, own in model.state_dict().items()}
        match_structure(model, {"state_dict": state, "frozen": frozen_names(whole)})
        load_weights(model, {"state_dict": state})
        return model

    def _part_as_built(self, binding: Binding) -> TrainedPart:
        """What is trained of the model. For --init it is as in that checkpoint, until the weights are in."""
        if not self.origin:
            part = new_part(binding.trained_part, binding.args.get("name"), getattr(self._loader, "tokenizer", None))
            if binding.keep_layers is not None:  # its layers have other names than the base's
                part.base = None
            return part
        part = stored_part(self.origin, self.config, is_for_init=not self.checkpoint)
        if part and not hasattr(binding.target, "train_part"):
            raise ConfigError(f"model.type: {binding.spec['type']} cannot take the weights of a lora or freeze run.")
        return part

    def _put_labels_in_order(self) -> None:
        """The targets number the labels in the loader's order, so the model's outputs are in that order too."""
        names = self.model_arguments.get("label_names")
        loader_names = self._defaults().get("label_names")
        if not isinstance(names, list) or loader_names is None:
            return
        in_loader: Json = loader_names()
        ordered = in_loader_order(names, in_loader)
        if ordered != names:
            remedy = "To choose the order, set data_loader.args.label_names"
            log.warning("model.args.label_names is used in the loader's order: %s. %s.", listing(ordered), remedy)
            self.model_arguments["label_names"] = ordered

    def _build_optimizer(self, binding: Binding, args: tuple[Built, ...], kwargs: Mapping[str, object]) -> Built:
        """Takes a module, parameters, or ready-made groups. Only a module gives the names that `groups` matches."""
        if binding.path == "optimizer" and binding.target in (torch.optim.LBFGS, torch.optim.SparseAdam):
            raise ConfigError(f"optimizer.type: {binding.spec['type']} needs a step of its own kind. Try AdamW.")
        spec = {key: binding.spec[key] for key in vars(OptimizerSection("")) if key in binding.spec}
        rules = GroupRules(check_section(spec, OptimizerSection, binding.path), binding.signature, binding.path)

        source, *other_args = args
        if not isinstance(source, nn.Module):
            source = list(source)
            if all(isinstance(item, Tensor) for item in source):
                source = _Parameters(source)
        groups = source
        if isinstance(source, nn.Module):
            groups = rules.trainable_groups(source, self._loss)

        defaults = dict(self._defaults())
        is_adam = binding.target.__module__ in ("torch.optim.adam", "torch.optim.adamw")
        if binding.path == "optimizer" and is_adam and not {"foreach", "differentiable"} & binding.args.keys():
            defaults["fused"] = lambda: _can_fuse(groups) or None
        optimizer = binding.build((groups, *other_args), kwargs, defaults)
        self.group_rules[optimizer] = rules
        return optimizer

    def _build_scheduler(
        self, binding: Binding, module: Modules, args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> Built:
        def steps_per_epoch() -> int | None:
            if self._loader is None:
                return None
            return len(self._loader)

        def bind_part(spec: Json, path: str) -> Binding:
            return self._bind(spec, path, module, makes("step"))

        builder = SchedulerBuilder(self.settings, steps_per_epoch, bind_part, self._defaults())
        return builder.build(binding, args, kwargs)


class _Parameters(nn.Module):
    """Bare tensors as a module, named by their places. nn.ParameterList would copy one that is no Parameter."""

    def __init__(self, tensors: list[nn.Parameter]) -> None:
        super().__init__()
        self._parameters.update({str(index): tensor for index, tensor in enumerate(tensors)})


def _can_fuse(groups: list[JsonObject]) -> bool:
    return all(parameter.is_floating_point() for group in groups for parameter in group["params"])
