"""The half of ConfigParser that turns config entries into objects."""

import functools
import inspect
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from utils.config.binding import Binding, Offers, is_scorer
from utils.config.check import TrainerSettings
from utils.config.lookup import Modules, makes
from utils.config.optimizer import parameter_groups
from utils.config.read import Config
from utils.errors import ConfigError, listing, nearest
from utils.log import log
from utils.pretrained import (
    TRAINED_TOKENIZERS,
    UntrainedTokenizer,
    is_encoder_decoder,
    load_tokenizer,
    tokenizer_from_data,
)
from utils.run.checkpoint import Checkpoint, carry_over_weights
from utils.run.description import describe
from utils.run.schedule import default_interval
from utils.seeding import derive_seed, seed_everything
from utils.text_files import local_path

_MUST_HAVE = {"model": "forward", "data_loader": "__iter__", "optimizer": "step", "lr_scheduler": "step"}


class Builder:
    """Build the loader first: what it learnt from the data is offered to everything built after it."""

    settings: TrainerSettings

    def __init__(self, config: Config, checkpoint: Checkpoint | None, init: Checkpoint | None) -> None:
        self.config, self.checkpoint = config, checkpoint
        self.origin = checkpoint or init or {}  # gives the architecture and tokenizer, in place of the config
        self._loader: Any = None

    def __getitem__(self, key: str) -> Any:
        return self.config["model" if key == "arch" else key]

    def __contains__(self, key: str) -> bool:
        return self.config.get("model" if key == "arch" else key) is not None

    def bind(self, key: str, module: Modules) -> Binding:
        key = "model" if key == "arch" else key
        return Binding(self.config.get(key), key, module, makes(_MUST_HAVE[key]) if key in _MUST_HAVE else callable)

    def check_types(self, **modules: Modules) -> None:
        """Look up the types and check the arguments under these keys now, before anything slow is built."""
        for key, module in modules.items():
            if key in self:
                self.bind(key, module)

    def init_obj(self, key: str, module: Modules, *args: Any, **kwargs: Any) -> Any:
        """`config.init_obj("key", module, a, b=1)` is `module.<type>(a, b=1, **<args>)`."""
        if key == "lr_scheduler" and key not in self:
            return None
        binding = self.bind(key, module)
        if binding.path == "data_loader":
            return self._data_loader(binding, args, kwargs)
        if binding.path == "model":
            return self._model(self._agreeing(binding), args, kwargs)
        if binding.path == "optimizer" and args:
            return self._optimizer(binding, args, kwargs)
        if binding.path == "lr_scheduler":
            return self._scheduler(binding, module, args, kwargs)
        return binding.build(args, kwargs, self._offers())

    def init_ftn(self, key: str, module: Modules, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        """Like `init_obj`, but returns the function with those arguments filled in rather than calling it."""
        return self.bind(key, module).partial(args, kwargs, self._offers(), later=None)

    def init_loss(self, module: Modules) -> Any:
        return self._agreeing(Binding(self["loss"], "loss", module, is_scorer)).scorer(self._offers())

    def _agreeing(self, binding: Binding) -> Binding:
        """A loader lists under `decides` the settings on which the model and the loss must agree with it."""
        for name in binding.args.keys() & set(getattr(self._loader, "decides", ())):
            raise ConfigError(f"{binding.path}.args.{name} comes from the loader. Set data_loader.args.{name} instead.")
        return binding

    def init_metrics(self, module: Modules, *keys: str) -> list[Any]:
        """Those listed under `keys`, by default under "metrics"."""
        metrics: dict[str, Any] = {}
        seen = []
        for key in keys or ["metrics"]:
            for index, spec in enumerate(self[key]):
                if spec not in seen:
                    metric = Binding(spec, f"{key}.{index}", module, is_scorer).scorer(self._offers())
                    if metrics.setdefault(metric.__name__, metric) is not metric or metric.__name__ == "loss":
                        raise ConfigError(f'{key}.{index}: the name {metric.__name__} is taken. Give it a "name".')
                    seen.append(spec)
        return list(metrics.values())

    def init_test_loader(self, module: Modules, file: str | None = None) -> Any:
        """The loader of `file`, or of the test split. None if the config has none."""
        binding = self.bind("data_loader", module)
        files, names = dict(binding.spec.get("data_files") or {}), binding.signature.hints
        if file:
            files["test"] = file
        if "training" not in names:  # so it knows only one split
            return self._for_inference(binding, {"train": files["test"]}) if files.get("test") else None
        try:
            return self._for_inference(binding, files)
        except LookupError:  # only the loader can tell, as one file may hold all the splits
            if files.get("test") or not files:
                raise
            return None

    def init_input_loader(self, module: Modules) -> Any:
        """For predicting. A loader that describes itself is rebuilt without any data files."""
        binding = self.bind("data_loader", module)
        described = self.origin.get("data_loader")
        return self._for_inference(binding, {} if described else binding.spec.get("data_files") or {})

    def _for_inference(self, binding: Binding, files: dict[str, Any]) -> Any:
        wanted = {"training": False, "shuffle": False, "validation_split": 0.0}
        kwargs = {name: value for name, value in wanted.items() if name in binding.signature.hints}
        binding.spec = binding.spec | {"data_files": files}
        return self._data_loader(binding, (), kwargs)

    @functools.cached_property
    def tokenizer(self) -> Any:
        if self.origin.get("tokenizer"):
            return tokenizer_from_data(self.origin["tokenizer"])
        spec: Any = {"type": self["tokenizer"]} if isinstance(self["tokenizer"], str) else self["tokenizer"]
        name = self._model_args.get("name")
        if spec and spec["type"] in TRAINED_TOKENIZERS:
            if name:
                raise ConfigError(
                    f"tokenizer: the ids of a newly trained one would mean nothing to {name}. "
                    "Set tokenizer to null to use the model's own."
                )
            return UntrainedTokenizer(spec["type"], spec.get("args") or {})
        if spec and (match := nearest(spec["type"], TRAINED_TOKENIZERS, 0.8)) and not Path(spec["type"]).exists():
            raise ConfigError(f"tokenizer.type: unknown type {spec['type']!r}. Did you mean {match!r}?")
        if spec:
            return load_tokenizer(spec["type"], "tokenizer.type", **spec.get("args") or {})
        if not isinstance(name, str):
            raise ConfigError("tokenizer is missing from the config, and there is no model.args.name to take it from.")
        return load_tokenizer(name, "model.args.name")

    @property
    def _model_args(self) -> dict[str, Any]:
        return ((self["model"] or {}).get("args") or {}) | self.origin.get("model", {})

    @property
    def base_model(self) -> str | None:
        """The Hub's model that the first weights come from, if any."""
        name = self._model_args.get("name")
        on_hub = isinstance(name, str) and not local_path(name).exists()
        return self.origin.get("base_model") if self.origin else name if on_hub else None

    def _offers(self) -> Offers:
        facts = describe(self._loader) or (self.checkpoint or {}).get("data_loader") or {}
        return {
            "seed": lambda: self["seed"],
            "tokenizer": lambda: getattr(self._loader, "tokenizer", None) or self.tokenizer,
            "pad_multiple": lambda: 8 if self["n_gpu"] and torch.cuda.is_available() else 1,  # for tensor cores
            "encoder_decoder": lambda: is_encoder_decoder(self._model_args),
            **{name: functools.partial(facts.get, name) for name in facts},
        }

    def _data_loader(self, binding: Binding, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        files = binding.spec.get("data_files")
        if files and "data_files" not in binding.signature.hints:
            raise ConfigError(
                f"{binding.spec['type']} has no data_files argument, so it can use neither --data nor "
                "data_loader.data_files. Add the argument, or set that key to null."
            )
        seed_everything(self["seed"])
        loader = binding.build(args, kwargs, {**self._offers(), "data_files": lambda: files})
        self._loader = loader if self._loader is None else self._loader
        return loader

    def _model(self, binding: Binding, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stored = {
            name: value for name, value in self.origin.get("model", {}).items() if name in binding.signature.hints
        }
        seed_everything(derive_seed(self["seed"], "model"))
        self.model_arguments = binding.partial(args, stored | kwargs, self._offers()).keywords
        model = binding.build(args, self.model_arguments, {})
        if self.origin and not self.checkpoint:
            if stored and (unused := [key for key in ("name", "architecture") if binding.args.get(key)]):
                log.info("--init: the checkpoint's architecture replaces that of model.args (%s).", listing(unused))
            carry_over_weights(model, self.origin)
        return model

    def _optimizer(self, binding: Binding, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Takes the model, or parameters. Only the model gives the names that `groups` matches."""
        if binding.target in (torch.optim.LBFGS, torch.optim.SparseAdam):
            raise ConfigError(f"optimizer.type: {binding.spec['type']} needs a step of its own kind. Try AdamW.")
        given = args[0] if isinstance(args[0], nn.Module) else list(args[0])
        if isinstance(given, list) and all(isinstance(item, Tensor) for item in given):
            given = nn.ParameterList(given)
        groups = parameter_groups(given, binding.spec, binding.signature) if isinstance(given, nn.Module) else given
        offers = dict(self._offers())
        slow = {"foreach", "differentiable"} & binding.args.keys()
        if binding.target.__module__ in ("torch.optim.adam", "torch.optim.adamw") and not slow:
            offers["fused"] = lambda: all(p.is_floating_point() for group in groups for p in group["params"]) or None
        return binding.build((groups, *args[1:]), kwargs, offers)

    def _scheduler(self, binding: Binding, module: Modules, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def total_steps() -> int | None:
            if self._loader is None or "epochs" in binding.args:
                return None
            steps = self.settings.total_steps(len(self._loader))
            interval = self["lr_scheduler"].get("interval") or default_interval(kind)
            return steps if interval == "step" else math.ceil(steps / max(len(self._loader), 1))

        kind = binding.target if inspect.isclass(binding.target) else object
        if "schedulers" in binding.args:  # SequentialLR and ChainedScheduler
            parts = [
                Binding(spec, f"{binding.path}.args.schedulers.{index}", module, makes("step"))
                for index, spec in enumerate(binding.args.pop("schedulers"))
            ]
            built = [self._scheduler(part, module, args, {}) for part in parts]
            kwargs, args = kwargs | {"optimizer": args[0], "schedulers": built}, ()
        offers = {**self._offers(), "total_steps": total_steps}
        if binding.spec["type"] == "ReduceLROnPlateau":
            offers["mode"] = lambda: "max" if (self.settings.monitor or "").startswith("max") else "min"
        return binding.build(args, kwargs, offers)
