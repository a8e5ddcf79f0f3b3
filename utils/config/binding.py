"""Joining a config entry, {"type", "args"}, to the class or function that it names."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from utils.config.arguments import Signature
from utils.config.lookup import Modules, find_type
from utils.errors import ConfigError

Offers = Mapping[str, Callable[[], Any]]  # each is worked out only if the target names it and nothing else sets it


class Binding:
    """Made early, so that a misspelt name is reported before anything slow is built."""

    def __init__(self, spec: Any, path: str, modules: Modules, fits: Callable[[Any], bool] = callable) -> None:
        if spec is None:
            raise ConfigError(f"{path} is missing from the config.")
        self.spec: Any = {"type": spec} if isinstance(spec, str) else spec
        if not isinstance(self.spec, dict) or not isinstance(self.spec.get("type"), str):
            raise ConfigError(f'{path}: expected {{"type": NAME, "args": {{...}}}}.')
        self.path = path
        self.target = find_type(self.spec["type"], modules, path if isinstance(spec, str) else f"{path}.type", fits)
        self.signature = Signature.of(self.target)
        if "schedulers" in self.signature.hints:  # built from config entries of their own
            self.signature.hints["schedulers"] = list[dict[str, Any]]
        self.args = self.signature.check(self.spec.get("args") or {}, f"{path}.args")

    def partial(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], offers: Offers, later: int | None = 0
    ) -> "functools.partial[Any]":
        """`later` is how many more positional arguments the call will bring, if that is known."""
        positional = self.signature.positional[: len(args) + (later or 0)]
        if clash := [name for name in positional if name in self.args]:
            raise ConfigError(f"{self.path}.args.{clash[0]} is given by the program, not by the config.")
        values = self.args | kwargs
        for name, offer in offers.items():
            wanted = name in self.signature.hints and name not in positional and values.get(name) is None
            if wanted and (value := offer()) is not None:
                values[name] = value
        missing = [name for name in self.signature.required if name not in values and name not in positional]
        if missing and later is not None:
            raise ConfigError(f"{self.path}.args.{missing[0]} is missing: {self.spec['type']} needs it.")
        bound = functools.partial(self.target, *args, **values)
        bound.__dict__.update(vars(self.target) if inspect.isfunction(self.target) else {})
        return bound

    def build(self, args: tuple[Any, ...], kwargs: dict[str, Any], offers: Offers) -> Any:
        make = self.partial(args, kwargs, offers)
        try:
            return make()
        except (TypeError, ValueError, KeyError, AssertionError, RuntimeError) as error:
            refused = re.search(r"(?:unexpected|multiple values for)(?: keyword)? argument '(\w+)'", str(error))
            if refused and refused[1] in self.args:  # passed on through **kwargs, to something that lacks it
                self.signature.hints.pop(refused[1], None)
                raise self.signature.unknown(refused[1], f"{self.path}.args") from None
            if self.target.__module__.startswith("torch."):  # no code of the user's is at fault, so the values are
                raise ConfigError(f"{self.path}.args: {self.spec['type']} refuses them: {error}") from None
            raise

    def scorer(self, offers: Offers) -> Any:
        """A loss or metric: an instance of a class, or a function waiting for (output, target)."""
        made: Any = self.build((), {}, offers) if inspect.isclass(self.target) else self.partial((), {}, offers, 2)
        made.__name__ = self.spec.get("name") or self.spec["type"]
        return made


def is_scorer(target: Any) -> bool:
    if inspect.isclass(target):
        return hasattr(target, "statistics") or (
            not hasattr(target, "predict") and any("__call__" in vars(parent) for parent in target.__mro__)
        )
    return len(Signature.of(target).positional) >= 2 or bool(inspect.getfullargspec(target).varargs)
