"""The half of ConfigParser that turns config entries into objects."""

import contextlib
import functools
import inspect
import json
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar, cast

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from base.base_data_loader import BaseDataLoader, as_loader
from base.base_model import model_hook
from base.contracts import Batch, Loss, Metric
from base.holding_out import RunHistory
from base.weights import carry_over_weights, in_loader_order, match_structure
from utils.config.allocation import AllocationLimit
from utils.config.binding import Binding, Defaults
from utils.config.check import check_inference_changes
from utils.config.lookup import Definition, Modules, check_extra, find_type, is_scorer, makes
from utils.config.optimizer import GroupRules, build_optimizer
from utils.config.paths import args_of, real_key
from utils.config.schedulers import SchedulerBuilder
from utils.config.schema import TrainerSettings
from utils.errors import ConfigError, format_names
from utils.hardware.processes import world_size
from utils.log import log
from utils.options import has_option, load_option
from utils.pretrained import Tokenizer, UntrainedTokenizer, model_config, optional_model_config, tokenizer_from_config
from utils.run.migrations import note_changed_settings
from utils.seeding import derive_seed, seed_everything
from utils.stored_tokenizer import tokenizer_from_data
from utils.text.files import local_path
from utils.types import Built, Checkpoint, Config, FittedHead, Json, JsonObject
from utils.untrusted import UntrustedPath, mark_untrusted

T = TypeVar("T")

# The method that the type under each key must have.
_MUST_HAVE = {"model": "forward", "data_loader": "__iter__", "optimizer": "step", "lr_scheduler": "step"}

# The keys of model.args that an option serves, unless the model's constructor has arguments of these names.
_MODEL_OPTIONS = {"lora": "lora", "freeze": "lora", "dtype": "lora", "quantize": "lora", "keep_layers": "distillation"}


def describe(owner: nn.Module | BaseDataLoader | None) -> JsonObject:
    """Return what a loader or a model says of itself, as JSON data."""
    if owner is None:
        return {}
    description = model_hook(owner, "describe")() if isinstance(owner, nn.Module) else owner.describe()
    try:
        return json.loads(json.dumps(description))
    except TypeError as error:
        raise ConfigError(f"{type(owner).__name__}.describe() must return JSON data: {error}.") from None


class Builder:
    """Build the loader first: what it learnt from the data is given to everything built after it."""

    def __init__(self, config: Config, extra: Sequence[Definition] = (), training: bool = True) -> None:
        self.config = config
        self.extra = check_extra(extra)
        self.training = training
        self.wants_lazy_weights = False
        self.checkpoint: Checkpoint | None = None  # the one that is being resumed or tested
        self.init_checkpoint: Checkpoint | None = None  # the one that --init starts from
        self.untrusted: set[str] = set()  # the texts that come from an untrusted checkpoint alone
        self.untrusted_data: set[str] = set()  # those in its data_loader section, or in that of a copied run folder

        # What has been built, as far as later objects depend on it.
        self.loader: BaseDataLoader | None = None
        self.loss: Loss | None = None
        self.model_arguments: JsonObject = {}
        self.fitted_head: FittedHead = None  # set by train.py
        self.group_rules: weakref.WeakKeyDictionary[Optimizer, GroupRules] = weakref.WeakKeyDictionary()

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

    @property
    def stored(self) -> Checkpoint:
        """The checkpoint that gives the architecture and the tokenizer in place of the config. Empty if none does."""
        return self.checkpoint or self.init_checkpoint or {}

    @property
    def loads_lazily(self) -> bool:
        """Whether the weights of the model's layers are read only when they are used."""
        return self.wants_lazy_weights or (self.training and self.settings.strategy == "fsdp" and world_size() > 1)

    @property
    def fits_head(self) -> bool:
        """Whether trainer.fit_head applies, which takes a pretrained model with all its layers in memory."""
        args = args_of(self.config, "model")
        return bool(self.settings.fit_head and args.get("name") and not (args.get("keep_layers") or self.loads_lazily))

    def history(self) -> RunHistory:
        """Return what the weights that the run starts from, and its teacher, have done with data."""
        history = RunHistory(self.checkpoint, self.init_checkpoint)
        if self.training and self.settings.teacher:
            history.seen = np.union1d(history.seen, load_option("distillation").seen_by_teacher(self))
        return history

    # Looking up types

    def bind(self, key: str, module: Modules) -> Binding:
        """Return the class or function that the config names under `key`, with its checked arguments."""
        key = real_key(key)
        fits = makes(_MUST_HAVE[key]) if key in _MUST_HAVE else callable
        return self._bind(self.config.get(key), key, module, fits)

    def _bind(self, spec: Json, path: str, module: Modules, fits: Callable[[Definition], bool]) -> Binding:
        if isinstance(spec, str):  # a bare name is short for {"type": name}
            target = find_type(spec, module, path, fits, self.extra)
            return Binding({"type": spec}, path, target)
        if not isinstance(spec, dict) or not isinstance(spec.get("type"), str):
            raise ConfigError(f'{path} is missing from the config, or is not {{"type": NAME, "args": {{...}}}}.')

        target = find_type(spec["type"], module, f"{path}.type", fits, self.extra)
        binding = Binding(spec, path, target, _MODEL_OPTIONS if path == "model" else ())
        binding.args = mark_untrusted(binding.args, self.untrusted)
        for key in binding.reserved:
            load_option(_MODEL_OPTIONS[key], f"model.args.{key}").check_model(binding)
        return binding

    def check_types(self, **modules: Modules) -> None:
        """Look up the types and check the arguments under these keys now, before anything slow is built."""
        for key, module in modules.items():
            if key in self:
                self.bind(key, module)

    def trainer_class(self, default: type[T]) -> type[T]:
        """Return `default`, or the subclass of it that trainer.type names or that trainer.teacher needs."""
        name = self.settings.type
        if not name and self.settings.teacher is not None:
            name = "DistillationTrainer"
        if not name:
            return default
        return cast(type[T], find_type(name, [], "trainer.type", makes("train_step"), self.extra))

    # Building

    def init_obj(self, key: str, module: Modules, *args: object, **kwargs: object) -> Built:
        """`config.init_obj("key", module, a, b=1)` is `module.<type>(a, b=1, **<args>)`."""
        if key == "lr_scheduler" and key not in self:
            return None
        binding = self.bind(key, module)
        is_optimizer = inspect.isclass(binding.target) and issubclass(binding.target, Optimizer)

        if key == "data_loader":
            if not kwargs:  # a new training loader begins a new set of objects
                self.loader = None
            return self._build_loader(binding, args, kwargs)
        if binding.path == "model":
            return self._build_model(binding, args, kwargs)
        if key == "lr_scheduler":
            bind_part = functools.partial(self._bind, module=module, fits=makes("step"))
            return SchedulerBuilder(self.settings, self.loader, bind_part, self._defaults()).build(
                binding, args, kwargs
            )
        if len(args) == 1 and (is_optimizer or key == "optimizer"):
            optimizer, rules = build_optimizer(
                binding, args[0], self.loss, kwargs, self._defaults(), self.history().has_old_rules
            )
            self.group_rules[optimizer] = rules
            return optimizer
        return binding.build(args, kwargs, self._defaults())

    def init_ftn(self, key: str, module: Modules, *args: object, **kwargs: object) -> Callable[..., Built]:
        """Like `init_obj`, but returns the function with those arguments filled in rather than calling it."""
        return self.bind(key, module).partial(args, kwargs, self._defaults(), later=None)

    def init_loss(self, module: Modules) -> Loss:
        binding = self._bind(self["loss"], "loss", module, is_scorer)
        self._check_agrees_with_loader(binding)
        self.loss = loss = binding.scorer(self._defaults())
        return loss

    def init_metrics(self, module: Modules, *keys: str) -> list[Metric]:
        """Build those listed under `keys`, by default under "metrics"."""
        metrics = {}
        seen = []
        for key in keys or ["metrics"]:
            for index, spec in enumerate(self[key]):
                if spec in seen:
                    continue
                seen.append(spec)
                metric = self._bind(spec, f"{key}.{index}", module, is_scorer).scorer(self._defaults())
                if metric.__name__ in metrics or metric.__name__ == "loss":
                    raise ConfigError(f'{key}.{index}: the name {metric.__name__} is taken. Give it a "name".')
                metrics[metric.__name__] = metric
        return list(metrics.values())

    def init_test_loader(self, module: Modules, file: str | None = None) -> BaseDataLoader | None:
        """Build the loader of `file`, or of the test split. None if the config has none."""
        binding = self.bind("data_loader", module)
        files = binding.spec.get("data_files") or {}
        if file:  # with no checkpoint nothing has been trained, so the config's splits have no bearing
            files = {key: name for key, name in files.items() if self.checkpoint or key == "corpus"} | {"test": file}

        if not binding.takes("training"):  # so it knows only one split
            return self._build_for_inference(binding, {"train": files["test"]}) if files.get("test") else None
        try:
            return self._build_for_inference(binding, files)
        except LookupError:  # only the loader can tell, as one file may hold all the splits
            if files.get("test") or not files:
                raise
            return None

    def init_input_loader(self, module: Modules) -> BaseDataLoader:
        """Build a loader to predict with. One that describes itself is rebuilt without any data files."""
        binding = self.bind("data_loader", module)
        files = {} if self.stored.get("data_loader") else binding.spec.get("data_files")
        return self._build_for_inference(binding, files)

    # What constructors get without being told

    def _defaults(self) -> Defaults:
        defaults: dict[str, Callable[[], object]] = {
            "seed": lambda: self["seed"],
            "tokenizer": self._tokenizer,
            "has_old_rules": lambda: RunHistory(self.checkpoint).has_old_rules,
            "pad_multiple": lambda: 8 if self["n_gpu"] and torch.cuda.is_available() else 1,  # for tensor cores
            "fast_paths": lambda: self.settings.fast_paths and has_option("fast_paths"),
            "fit_head": lambda: self.fits_head,
            # Early steps at the full rate would undo a fitted head.
            "min_warmup": lambda: 200 if self.fitted_head == "keep" else 0,
            "weighs_classes": lambda: self.settings.weighs_classes,
            "encoder_decoder": lambda: getattr(model_config(self._model_args), "is_encoder_decoder", None),
            # A function, as few loaders need it and it may have to be fetched.
            "model_config": lambda: functools.partial(optional_model_config, self._model_args),
        }
        description = describe(self.loader) or (self.checkpoint or {}).get("data_loader", {})
        description = mark_untrusted(description, self.untrusted)
        return defaults | {name: functools.partial(description.get, name) for name in description}

    def _tokenizer(self) -> Tokenizer | UntrainedTokenizer:
        """Return the loader's, or the checkpoint's, or the one that the config names, or the pretrained model's."""
        if self.loader is not None and self.loader.tokenizer:
            return self.loader.tokenizer
        if files := self.stored.get("tokenizer"):
            return tokenizer_from_data(files)
        return tokenizer_from_config(mark_untrusted(self["tokenizer"], self.untrusted), self._model_args.get("name"))

    @property
    def _model_args(self) -> JsonObject:
        return mark_untrusted(args_of(self.config, "model") | self.stored.get("model", {}), self.untrusted)

    @property
    def base_model(self) -> str | None:
        """The Hub's model that the first weights come from, if any."""
        if self.stored:
            return self.stored.get("base_model")
        name = self._model_args.get("name")
        return name if isinstance(name, str) and not local_path(name).exists() else None

    # Loaders

    def _build_for_inference(self, binding: Binding, files: JsonObject | None) -> BaseDataLoader:
        """It takes all its rows, in order."""
        wanted = {"training": False, "shuffle": False, "validation_split": 0.0}
        kwargs = {name: value for name, value in wanted.items() if binding.takes(name)}
        for name in ("train_size", "folds", "fold"):
            binding.args.pop(name, None)
        binding.spec["data_files"] = files
        return as_loader(self._build_loader(binding, (), kwargs), self["seed"])

    def _build_loader(
        self, binding: Binding, args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> Iterable[Batch]:
        binding.args, files = mark_untrusted(
            [binding.args, binding.spec.get("data_files")], self.untrusted_data, UntrustedPath
        )
        if files and not binding.takes("data_files"):
            raise ConfigError(
                f"{binding.spec['type']} has no data_files argument, so it can use neither --data nor "
                "data_loader.data_files. Add the argument, or set that key to null."
            )

        if self.checkpoint:
            fixed = getattr(binding.target, "fixed_by_weights", ())  # a plain DataLoader has none
            check_inference_changes(self.checkpoint["config"], self.config, fixed)
            note_changed_settings(self.checkpoint, self.config)
        history = self.history()

        seed_everything(self["seed"])
        given = {
            "data_files": lambda: files,
            "run_history": lambda: history,
            "keeps_columns": lambda: not self.training,
        }
        built = binding.build(args, kwargs, {**self._defaults(), **given})
        loader = as_loader(built, self["seed"])
        loader.follow(history)
        if self.loader is None:
            self.loader = loader
        return built

    def _check_agrees_with_loader(self, binding: Binding) -> None:
        for name in () if self.loader is None else self.loader.decides:
            if name in binding.args:
                raise ConfigError(
                    f"{binding.path}.args.{name} comes from the loader. Set data_loader.args.{name} instead."
                )

    # Models

    def _build_model(self, binding: Binding, args: tuple[object, ...], kwargs: Mapping[str, object]) -> nn.Module:
        self._check_agrees_with_loader(binding)
        description = mark_untrusted(self.stored.get("model", {}), self.untrusted)
        stored_args = {name: value for name, value in description.items() if binding.takes(name)}
        self.model_arguments = binding.partial(args, {**stored_args, **kwargs}, self._defaults()).keywords
        self._put_labels_in_order()
        if self.training and has_option("statistics"):
            load_option("statistics").check_memory(self, binding, args)

        seed_everything(derive_seed(self["seed"], "model"))
        if binding.reserved.keys() - {"keep_layers"} or "trained_part" in description:
            model = load_option("lora", "This checkpoint").build_model(self, binding, args)
        else:
            model = self.take_first_weights(self.construct(binding, args), binding, args)

        if self.settings.fast_paths and (has_option("fast_paths") or "fast_paths" in self["trainer"]):
            load_option("fast_paths", "trainer.fast_paths").speed_up_for_run(model, self)
        return model

    def construct(self, binding: Binding, args: tuple[object, ...]) -> nn.Module:
        if self.loads_lazily:
            return load_option("lazy_weights").construct(self, binding, args)
        return self.construct_whole(binding, args)

    def construct_whole(self, binding: Binding, args: tuple[object, ...]) -> nn.Module:
        """Call the model's constructor. A checkpoint's settings cannot make it take far more than the weights do."""
        with contextlib.ExitStack() as limits:
            if any(map(binding.takes, self.stored.get("model", {}))) or (self.checkpoint and self.untrusted):
                limits.enter_context(AllocationLimit(self.stored))
            if self.checkpoint and has_option("fast_paths"):
                limits.enter_context(load_option("fast_paths").SkippedFills())
            return binding.build(args, self.model_arguments, {})

    def take_first_weights(self, model: nn.Module, binding: Binding, args: tuple[object, ...]) -> nn.Module:
        """Prepare a new model for its checkpoint's weights, or give it those of --init and keep the chosen layers."""
        if self.checkpoint:
            match_structure(model, self.checkpoint)
            return model
        if self.init_checkpoint:
            if self.init_checkpoint.get("model") and (binding.args.get("name") or binding.args.get("architecture")):
                log.info("--init: the checkpoint's architecture replaces that of model.args.")
            carry_over_weights(model, self.init_checkpoint)

        if binding.reserved.get("keep_layers") is None:
            return model
        return load_option("distillation", "model.args.keep_layers").with_kept_layers(self, model, binding, args)

    def _put_labels_in_order(self) -> None:
        """The targets number the labels in the loader's order, so the model's outputs are in that order too."""
        names = self.model_arguments.get("label_names")
        loader_names = self._defaults().get("label_names")
        if isinstance(names, list) and loader_names and (ordered := in_loader_order(names, loader_names())) != names:
            remedy = "To choose the order, set data_loader.args.label_names"
            log.info("model.args.label_names is used in the loader's order: %s. %s.", format_names(ordered), remedy)
            self.model_arguments["label_names"] = ordered
