"""Joining a config entry, {"type", "args"}, to the class or function that it names."""

import copy
import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import TypeAlias

from utils.config.lookup import Definition
from utils.errors import ConfigError
from utils.options import has_option, load_option
from utils.types import Built, Json, JsonObject
from utils.validation import Signature

# Values for the arguments that a target names and the config leaves out. Each is computed only if it is wanted.
Defaults: TypeAlias = Mapping[str, Callable[[], Json]]


class Binding:
    """A class or function with its checked arguments. It is made early, so that mistakes show before slow work."""

    def __init__(self, spec: JsonObject, path: str, target: Definition, reserved: Collection[str] = ()) -> None:
        """`spec` is the config's entry at `path`. Arguments in `reserved` are kept aside, unless it takes them."""
        self.spec = copy.deepcopy(spec)  # so that a constructor which changes its arguments does not change the config
        self.path = path
        self.target = target
        self.signature = Signature(target)
        if self.takes("schedulers"):  # they are built from config entries of their own
            self.signature.hints["schedulers"] = list[JsonObject]

        aside = [key for key in reserved if not self.takes(key)]
        accepted = copy.copy(self.signature)
        accepted.hints = self.signature.hints | dict.fromkeys(aside, object)
        self.args = accepted.check(self.spec.get("args") or {}, f"{path}.args")
        self.reserved = {key: value for key in aside if (value := self.args.pop(key, None)) is not None}

    def takes(self, name: str) -> bool:
        return name in self.signature.hints

    def partial(
        self, args: tuple[object, ...], kwargs: Mapping[str, object], defaults: Defaults, later: int | None = 0
    ) -> functools.partial:
        """Fill in the arguments. `later` is how many more positional ones the call will bring, if that is known."""
        positional = self.signature.positional[: len(args) + (later or 0)]
        for name in self.args.keys() & positional:
            raise ConfigError(f"{self.path}.args.{name} is given by the program, not by the config.")

        values = {**self.args, **kwargs}
        for name, compute in defaults.items():
            is_wanted = self.takes(name) and name not in positional and values.get(name) is None
            if is_wanted and (value := compute()) is not None:
                values[name] = value

        for name in self.signature.required:
            if name not in values and name not in positional and later is not None:
                raise self.missing(name)

        bound = functools.partial(self.target, *args, **values)
        if inspect.isfunction(self.target):  # keep attributes such as `whole_batch`
            vars(bound).update(vars(self.target))
        return bound

    def build(self, args: tuple[object, ...], kwargs: Mapping[str, object], defaults: Defaults) -> Built:
        make = self.partial(args, kwargs, defaults)
        try:
            return make()
        except (TypeError, ValueError, KeyError, AssertionError, RuntimeError) as error:
            if has_option("statistics"):
                load_option("statistics").check_passed_on(self, error)
            if self.target.__module__.startswith("torch."):  # no code of the user's is at fault, so the values are
                raise ConfigError(f"{self.path}.args: {self.spec['type']} refuses them: {error}") from None
            raise

    def missing(self, name: str) -> ConfigError:
        return ConfigError(f"{self.path}.args.{name} is missing: {self.spec['type']} needs it.")

    def scorer(self, defaults: Defaults) -> Built:
        """Build a loss or a metric: an instance of a class, or a function that waits for (output, target)."""
        if inspect.isclass(self.target):
            scorer = self.build((), {}, defaults)
        else:
            scorer = self.partial((), {}, defaults, later=2)
        scorer.__name__ = self.spec.get("name") or self.spec["type"]
        return scorer
