"""Checking config values against the signature and annotations of whatever receives them."""

import collections.abc
import inspect
import json
import math
import os
import types
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from utils.errors import ConfigError, nearest, shorten, suggest


@dataclass(frozen=True)
class Within:
    """Annotated[int, Within(...)] limits a number."""

    words: str
    holds: Callable[[float], bool]


Positive = Annotated[int, Within("a whole number from 1 up", lambda x: x >= 1)]
Count = Annotated[int, Within("a whole number from 0 up", lambda x: x >= 0)]
Amount = Annotated[float, Within("a number from 0 up", lambda x: x >= 0)]
Share = Annotated[float, Within("a fraction from 0 to 1", lambda x: 0 <= x <= 1)]
# As in Lightning, 1 is one step and 1.0 is the whole.
StepsOrShare = Annotated[
    float, Within("a whole number of steps or a fraction", lambda x: 0 <= x <= 1 or (x > 1 and x == int(x)))
]

_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", type(None): "null"}
_LISTS = (list, tuple, set, collections.abc.Sequence, collections.abc.Iterable)
_OBJECTS = (dict, collections.abc.Mapping)


def is_share(value: float) -> bool:
    return isinstance(value, float) and value <= 1


class _Mismatch(Exception):
    """Carries the words for what was expected."""


def conform(value: Any, hint: Any, path: str) -> Any:
    """`value` as the type `hint` (2.0 becomes 2 where a whole number is due), or a ConfigError."""
    try:
        return _conform(value, hint, path)
    except _Mismatch as expected:
        found = shorten(json.dumps(value, ensure_ascii=False, default=repr))
        match = nearest(value, map(str, get_args(hint))) if get_origin(hint) is Literal else None
        raise ConfigError(
            f"{path}: expected {expected}, got {found}." + (f" Did you mean {match!r}?" if match else "")
        ) from None


def _conform(value: Any, hint: Any, path: str) -> Any:
    origin, inner = get_origin(hint) or hint, get_args(hint)
    if origin is Annotated:
        if not isinstance(inner[1], Within):
            return _conform(value, inner[0], path)
        number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
        if inner[1].holds(number) and (inner[0] is float or number.is_integer()):
            return int(value) if inner[0] is int else value
        raise _Mismatch(inner[1].words)
    if origin in (Union, types.UnionType):
        if value is None and type(None) in inner:
            return None
        expected = []
        for option in inner:
            try:
                return _conform(value, option, path)
            except _Mismatch as words:
                expected.append(str(words))
        raise _Mismatch(" or ".join(words for words in expected if not words.startswith("a Python")) or expected[0])
    if origin is Literal:
        if value in inner and isinstance(value, bool) == isinstance(inner[inner.index(value)], bool):
            return inner[inner.index(value)]
        raise _Mismatch("one of " + ", ".join(map(json.dumps, inner)))
    if origin in _LISTS:
        fixed = origin is tuple and inner and ... not in inner
        if not isinstance(value, list) or (fixed and len(value) != len(inner)):
            raise _Mismatch(f"a list of {len(inner)}" if fixed else "a list")
        hints = inner if fixed else (inner[:1] or (Any,)) * len(value)
        items = [conform(item, hints[index], f"{path}.{index}") for index, item in enumerate(value)]
        return origin(items) if origin in (tuple, set) else items
    if origin in _OBJECTS:
        if not isinstance(value, dict):
            raise _Mismatch("an object")
        return {key: conform(item, inner[1] if inner else Any, f"{path}.{key}") for key, item in value.items()}
    if hint is bool and value is None:
        return False  # null switches a thing off
    if hint in (int, float) and type(value) in (int, float) and (hint is float or value == int(value)):
        return int(value) if hint is int else value
    if hint in (Any, object) or isinstance(hint, TypeVar) or not inspect.isclass(origin):
        return value
    if issubclass(origin, os.PathLike) and isinstance(value, str):
        return value
    if type(value) is not origin:
        raise _Mismatch(_WORDS.get(origin, f"a Python {origin.__name__}, which JSON cannot express"))
    return value


def check_finite(value: Any, path: str) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise ConfigError(f"{path}: expected a finite number, got {json.dumps(value)}.")
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            check_finite(item, f"{path}.{key}")


@dataclass
class Signature:
    """What a function or class takes. A constructor with **kwargs also takes what its parent's does."""

    hints: dict[str, Any]
    required: list[str]
    positional: list[str]
    takes_any: bool

    @classmethod
    def of(cls, target: Callable[..., Any]) -> "Signature":
        chain = [target]
        if inspect.isclass(target):
            chain = [vars(parent)["__init__"] for parent in target.__mro__[:-1] if "__init__" in vars(parent)]
        found = cls({}, [], [], False)
        for function in chain:
            own = function is chain[0]
            parameters = list(inspect.signature(function).parameters.values())[inspect.isclass(target) :]
            for parameter in parameters:
                if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                    found.hints.setdefault(parameter.name, _hint(parameter, function))
                    if own and parameter.default is parameter.empty:
                        found.required.append(parameter.name)
                    if own and parameter.kind is not parameter.KEYWORD_ONLY:
                        found.positional.append(parameter.name)
            if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
                break
            found.takes_any = True
        return found

    def check(self, values: dict[str, Any], path: str) -> dict[str, Any]:
        """`values` conformed to their hints. An unknown name is an error, unless it is null or for **kwargs."""
        checked = {}
        for name, value in values.items():
            if name in self.hints:
                checked[name] = conform(value, self.hints[name], f"{path}.{name}")
            elif nearest(name, self.hints, 0.8) or not (value is None or self.takes_any):
                raise self.unknown(name, path)
            elif value is not None:
                checked[name] = value
        return checked

    def unknown(self, name: str, path: str) -> ConfigError:
        return ConfigError(f"{path}.{name}: unknown key. {suggest(name, self.hints)}")


def _hint(parameter: inspect.Parameter, function: Callable[..., Any]) -> Any:
    hint, default = parameter.annotation, parameter.default
    if hint is parameter.empty:  # a default still tells that "32" is not 32
        if type(default) in (int, float):
            return (int | float if type(default) is int else float) | list | None
        return bool | int if type(default) is bool else Any
    if isinstance(hint, str):
        try:
            hint = eval(hint, inspect.unwrap(function).__globals__)  # the source's own annotation, never config
        except NameError:
            return Any
    return Union[hint, None] if default is None else hint  # noqa: UP007
