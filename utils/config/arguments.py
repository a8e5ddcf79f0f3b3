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
from typing import Annotated, Literal, TypeVar, Union, get_args, get_origin

import torch

from utils.errors import ConfigError, nearest, shorten, suggest
from utils.types import Json, JsonObject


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
_HINTS_BY_DEFAULT = {int: int | float | list | None, float: float | list | None, bool: bool | int}


def is_share(value: float) -> bool:
    """Whether a StepsOrShare is a fraction."""
    return isinstance(value, float) and value <= 1


class _Mismatch(Exception):
    """Carries the words for what was expected."""


def conform(value: Json, hint: object, path: str) -> Json:
    """`value` as the type `hint` (2.0 becomes 2 where a whole number is due), or a ConfigError."""
    try:
        return _conform(value, hint, path)
    except _Mismatch as expected:
        found = shorten(json.dumps(value, ensure_ascii=False, default=repr))
        message = f"{path}: expected {expected}, got {found}."
        if get_origin(hint) is Literal and (match := nearest(value, map(str, get_args(hint)))):
            message += f" Did you mean {match!r}?"
        raise ConfigError(message) from None


def _conform(value: Json, hint: object, path: str) -> Json:
    origin = get_origin(hint) or hint  # list, for list[int]
    inner = get_args(hint)  # (int,), for list[int]
    if origin is Annotated:
        if isinstance(inner[1], Within):
            return _conform_number(value, inner[0], inner[1])
        return _conform(value, inner[0], path)
    if origin in (Union, types.UnionType):
        return _conform_union(value, inner, path)
    if origin is Literal:
        return _conform_literal(value, inner)
    if origin in _LISTS:
        return _conform_list(value, origin, inner, path)
    if origin in _OBJECTS:
        return _conform_object(value, inner, path)
    if hint in (Json, object) or isinstance(hint, TypeVar) or not inspect.isclass(origin):
        return value
    return _conform_class(value, origin)


def _conform_number(value: Json, kind: type, limit: Within) -> Json:
    if not isinstance(value, Real) or isinstance(value, bool):
        raise _Mismatch(limit.words)
    number = float(value)
    if not limit.holds(number) or (kind is not float and not number.is_integer()):
        raise _Mismatch(limit.words)
    if kind is int:
        return math.trunc(value)
    return value


def _conform_union(value: Json, options: tuple[object, ...], path: str) -> Json:
    if value is None and type(None) in options:
        return None
    if set(options) == {torch.Tensor, type(None)}:  # such as the class weights of torch's losses
        return torch.tensor(_conform(value, list[float], path), dtype=torch.float32)
    expected = []
    for option in options:
        try:
            return _conform(value, option, path)
        except _Mismatch as words:
            expected.append(str(words))
    # An option that JSON cannot express is no help, unless there is no other.
    possible = [words for words in expected if not words.startswith("a Python")]
    raise _Mismatch(" or ".join(possible or expected[:1]))


def _conform_literal(value: Json, options: tuple[Json, ...]) -> Json:
    for option in options:
        if value == option and isinstance(value, bool) == isinstance(option, bool):  # true is not 1
            return option
    raise _Mismatch("one of " + ", ".join(map(json.dumps, options)))


def _conform_list(value: Json, kind: object, inner: tuple[object, ...], path: str) -> Json:
    if kind is tuple and inner and ... not in inner:  # a type for each place
        if not isinstance(value, list) or len(value) != len(inner):
            raise _Mismatch(f"a list of {len(inner)}")
        hints = inner
    elif isinstance(value, list):
        hints = (inner[:1] or (object,)) * len(value)
    else:
        raise _Mismatch("a list")
    items = [conform(item, hints[index], f"{path}.{index}") for index, item in enumerate(value)]
    if kind is tuple:
        return tuple(items)
    if kind is set:
        return set(items)
    return items


def _conform_object(value: Json, inner: tuple[object, ...], path: str) -> Json:
    if not isinstance(value, dict):
        raise _Mismatch("an object")
    if not inner:
        return dict(value)
    return {key: conform(item, inner[1], f"{path}.{key}") for key, item in value.items()}


def _conform_class(value: Json, kind: type) -> Json:
    if type(value) is kind:
        return value
    if kind is bool and value is None:  # null switches a thing off
        return False
    if kind is float and type(value) is int:
        return value
    if kind is int and type(value) is float and value.is_integer():
        return int(value)
    if issubclass(kind, os.PathLike) and isinstance(value, str):
        return value
    raise _Mismatch(_WORDS.get(kind, f"a Python {kind.__name__}, which JSON cannot express"))


def check_finite(value: Json, path: str) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise ConfigError(f"{path}: expected a finite number, got {json.dumps(value)}.")
    if isinstance(value, list):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, item in value.items():
            check_finite(item, f"{path}.{key}")


@dataclass
class Signature:
    """What a function or class takes. A constructor with **kwargs also takes what its parent's does."""

    hints: dict[str, object]
    required: list[str]
    positional: list[str]
    takes_any: bool

    @classmethod
    def of(cls, target: Callable[..., object]) -> "Signature":
        signature = cls({}, [], [], False)
        for depth, function in enumerate(_functions_of(target)):
            parameters = list(inspect.signature(function).parameters.values())
            if inspect.isclass(target):
                parameters = parameters[1:]  # without self
            for parameter in parameters:
                signature._add(parameter, function, inherited=depth > 0)
            if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
                break
            signature.takes_any = True
        return signature

    def _add(self, parameter: inspect.Parameter, function: Callable[..., object], inherited: bool) -> None:
        if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            return
        self.hints.setdefault(parameter.name, _hint(parameter, function))
        if inherited:  # the subclass may give it
            return
        if parameter.default is parameter.empty:
            self.required.append(parameter.name)
        if parameter.kind is not parameter.KEYWORD_ONLY:
            self.positional.append(parameter.name)

    def check(self, values: JsonObject, path: str) -> JsonObject:
        """`values` conformed to their hints. An unknown name is an error, unless it is null or for **kwargs."""
        checked = {}
        for name, value in values.items():
            if name in self.hints:
                checked[name] = conform(value, self.hints[name], f"{path}.{name}")
            elif nearest(name, self.hints, 0.8):
                raise self.unknown(name, path)
            elif value is None:
                continue
            elif self.takes_any:
                checked[name] = value
            else:
                raise self.unknown(name, path)
        return checked

    def unknown(self, name: str, path: str) -> ConfigError:
        return ConfigError(f"{path}.{name}: unknown key. {suggest(name, self.hints)}")


def _functions_of(target: Callable[..., object]) -> list[Callable[..., object]]:
    """A function itself, or the constructors of a class and its parents."""
    if not inspect.isclass(target):
        return [target]
    return [vars(parent)["__init__"] for parent in target.__mro__[:-1] if "__init__" in vars(parent)]


def _hint(parameter: inspect.Parameter, function: Callable[..., object]) -> object:
    hint = parameter.annotation
    if hint is parameter.empty:  # a default still tells that "32" is not 32
        return _HINTS_BY_DEFAULT.get(type(parameter.default), object)
    if isinstance(hint, str):
        try:
            hint = eval(hint, inspect.unwrap(function).__globals__)  # the source's own annotation, never config
        except NameError:
            return object
    if parameter.default is None:
        return Union[hint, None]  # noqa: UP007
    return hint
