"""Joining a config entry, {"type", "args"}, to the class or function that it names."""

import copy
import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from utils.compat import keeps_old_names
from utils.config.arguments import Signature
from utils.config.lookup import Definition, Modules, find_type
from utils.config.trained_part import PART_KEYS, TrainedPart
from utils.errors import ConfigError
from utils.types import Built, Json, JsonObject

# Values for the arguments that a target names and the config leaves out. Each is computed only if it is wanted.
Defaults: TypeAlias = Mapping[str, Callable[[], object]]


@keeps_old_names
class Binding:
    """Made early, so that a misspelt name is reported before anything slow is built."""

    def __init__(
        self,
        spec: Json,
        path: str,
        modules: Modules,
        fits: Callable[[Definition], bool] = callable,
        extra: Sequence[Definition] = (),
    ) -> None:
        """`spec` is the config's entry at `path`."""
        if spec is None:
            raise ConfigError(f"{path} is missing from the config.")
        type_path = f"{path}.type"
        if isinstance(spec, str):  # a bare name is short for {"type": name}
            spec = {"type": spec}
            type_path = path
        if not isinstance(spec, dict) or not isinstance(spec.get("type"), str):
            raise ConfigError(f'{path}: expected {{"type": NAME, "args": {{...}}}}.')
        spec = copy.deepcopy(spec)  # so that a constructor which changes its arguments does not change the config
        self.spec: JsonObject = spec
        self.path = path
        self.target = find_type(spec["type"], modules, type_path, fits, extra)
        self.signature = Signature.of(self.target)
        if "schedulers" in self.signature.hints:  # they are built from config entries of their own
            self.signature.hints["schedulers"] = list[JsonObject]
        # A model's `train_part` gets these, unless its constructor has arguments of the same names.
        for_part = {}
        if hasattr(self.target, "train_part"):
            for_part = {key: hint for key, hint in PART_KEYS.items() if not self.takes(key)}
        for_layers: dict[str, object] = {}
        if hasattr(self.target, "with_layers") and not self.takes("keep_layers"):
            for_layers = {"keep_layers": list[int] | JsonObject | None}
        accepted = replace(self.signature, hints=self.signature.hints | for_part | for_layers)
        self.args = accepted.check(spec.get("args") or {}, f"{path}.args")
        self.keep_layers = self.args.pop("keep_layers", None) if for_layers else None
        self.trained_part = TrainedPart.of({key: self.args.pop(key, None) for key in for_part})

    def takes(self, name: str) -> bool:
        return name in self.signature.hints

    def partial(
        self, args: tuple[object, ...], kwargs: Mapping[str, object], defaults: Defaults, later: int | None = 0
    ) -> functools.partial[Built]:
        """`later` is how many more positional arguments the call will bring, if that is known."""
        positional = self.signature.positional[: len(args) + (later or 0)]
        for name in positional:
            if name in self.args:
                raise ConfigError(f"{self.path}.args.{name} is given by the program, not by the config.")

        values = {**self.args, **kwargs}
        for name, compute in defaults.items():
            if self.takes(name) and name not in positional and values.get(name) is None:
                value = compute()
                if value is not None:
                    values[name] = value
        for name in self.signature.required:
            if name not in values and name not in positional and later is not None:
                raise self._missing(name)

        bound = functools.partial(self.target, *args, **values)
        if inspect.isfunction(self.target):  # keep attributes such as `whole_batch`
            vars(bound).update(vars(self.target))
        return bound

    def build(self, args: tuple[object, ...], kwargs: Mapping[str, object], defaults: Defaults) -> Built:
        make = self.partial(args, kwargs, defaults)
        try:
            return make()
        except (TypeError, ValueError, KeyError, AssertionError, RuntimeError) as error:
            if key := self._refused_key(error):
                self.signature.hints.pop(key, None)
                raise self.signature.unknown(key, f"{self.path}.args") from None
            if key := self._missing_key(error):
                raise self._missing(key) from None
            if self.target.__module__.startswith("torch."):  # no code of the user's is at fault, so the values are
                raise ConfigError(f"{self.path}.args: {self.spec['type']} refuses them: {error}") from None
            raise

    def _missing(self, name: str) -> ConfigError:
        return ConfigError(f"{self.path}.args.{name} is missing: {self.spec['type']} needs it.")

    def _missing_key(self, error: Exception) -> str | None:
        """The argument, if `error` says that a parent class needs one which **kwargs did not bring."""
        match = re.search(r"(\w+)\.__init__\(\) missing \d+ required [\w-]+ arguments?: '(\w+)'", str(error))
        parents = [parent.__name__ for parent in getattr(self.target, "__mro__", ())]
        if match and match[1] in parents and self.takes(match[2]) and match[2] not in self.args:
            return match[2]
        return None

    def _refused_key(self, error: Exception) -> str | None:
        """The config's key, if `error` says that **kwargs passed it on to something that does not take it."""
        match = re.search(r"(?:unexpected|multiple values for)(?: keyword)? argument '(\w+)'", str(error))
        if not match or match[1] not in self.args:
            return None
        key = match[1]
        # A constructor that got the key under its own name has used it, so the error is a bug in what it did next.
        entry = error.__traceback__
        while entry:
            code = entry.tb_frame.f_code
            parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            if key in parameters and code.co_filename != __file__:
                return None
            entry = entry.tb_next
        return key

    def scorer(self, defaults: Defaults) -> Built:
        """A loss or metric: an instance of a class, or a function waiting for (output, target)."""
        if inspect.isclass(self.target):
            scorer = self.build((), {}, defaults)
        else:
            scorer = self.partial((), {}, defaults, later=2)
        scorer.__name__ = self.spec.get("name") or self.spec["type"]
        return scorer


def is_scorer(target: Definition) -> bool:
    """Whether it could be a loss or a metric."""
    if not inspect.isclass(target):
        takes_two = len(Signature.of(target).positional) >= 2
        return takes_two or bool(inspect.getfullargspec(target).varargs)
    if hasattr(target, "statistics"):
        return True
    is_callable = any("__call__" in vars(parent) for parent in target.__mro__)
    return is_callable and not hasattr(target, "predict")  # a model is callable too
