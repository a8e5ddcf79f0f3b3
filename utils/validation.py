"""Checking config values against the signature and annotations of whatever receives them."""

import contextlib
import functools
import inspect
import json
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Literal, Union, get_args, get_origin

import torch
from pydantic import ConfigDict, Field, NonNegativeInt, TypeAdapter, ValidationError
from torch import Tensor

from utils.errors import ConfigError, nearest, shorten, suggest
from utils.files import to_json
from utils.types import Json, JsonObject

Fraction = Annotated[float, Field(ge=0, le=1)]
StepsOrFraction = NonNegativeInt | Fraction  # as in Lightning, 1 is one step and 1.0 is the whole

# An argument with no annotation is checked by the type of its default, which still tells that "32" is not 32.
_HINTS_BY_DEFAULT = {int: int | float | list | None, float: float | list | None, bool: bool | int}


def is_fraction(value: float) -> bool:
    """Return whether a StepsOrFraction is a fraction."""
    return isinstance(value, float) and value <= 1


def validate(value: Json, hint: object, path: str) -> Json:
    """Return `value` as the type `hint`, or raise a ConfigError that names `path`."""
    if hint is bool and value is None:  # null switches a thing off
        return False
    if hint == Tensor | None and value is not None:  # such as the class weights of torch's losses
        return torch.tensor(validate(value, list[float], path), dtype=torch.float32)

    adapter = adapter_for(hint)
    with contextlib.suppress(ValidationError):
        adapter.validate_python(value, strict=True)
        return value  # as it is, since pydantic would turn 1 into 1.0

    # Read as JSON, a list may stand for a tuple and a text for a path.
    whole = json.loads(json.dumps(value, default=repr), parse_float=_whole_if_possible)
    try:
        return adapter.validate_json(json.dumps(whole), strict=True)
    except ValidationError as error:
        raise _explain(error, value, hint, path) from None


@functools.cache
def adapter_for(hint: Json) -> TypeAdapter:
    try:
        return TypeAdapter(hint, config=ConfigDict(arbitrary_types_allowed=True))
    except Exception:  # an annotation that cannot be checked, such as a Protocol
        return TypeAdapter(object)


def _whole_if_possible(text: str) -> float:
    """Read 2.0 as 2."""
    return int(float(text)) if float(text).is_integer() else float(text)


def _explain(error: ValidationError, value: Json, hint: object, path: str) -> ConfigError:
    """Turn pydantic's complaints about the innermost wrong value into one sentence."""
    problems = [(_path_inside(value, problem["loc"]), problem) for problem in error.errors()]
    inner, deepest = max(problems, key=lambda pair: len(pair[0]))
    # Of a union, each member complains. Those that JSON cannot give, such as a tensor, are passed over.
    wanted = [
        problem["msg"].removeprefix("Input should be ").replace("Field required", "more items")
        for place, problem in problems
        if place == inner and problem["type"] != "needs_python_object"
    ]
    expected = " or ".join(dict.fromkeys(wanted)) or "an object that only code can give"
    advice = suggest(value, map(str, get_args(hint))) if get_origin(hint) is Literal else ""
    return ConfigError(f"{path}{inner}: expected {expected}, got {shorten(to_json(deepest['input']))}. {advice}")


def _path_inside(value: Json, location: Sequence[str | int]) -> str:
    """Return the keys and indices in one of pydantic's locations, which also name the members of unions."""
    path = ""
    for key in location:
        if isinstance(value, list):
            value = dict(enumerate(value))
        if isinstance(value, dict) and key in value:
            path += f".{key}"
            value = value[key]
    return path


def check_finite(value: Json, path: str) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise ConfigError(f"{path}: expected a finite number, got {json.dumps(value)}.")
    if isinstance(value, list):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, item in value.items():
            check_finite(item, f"{path}.{key}")


class Signature:
    """What a function or class takes. A constructor with **kwargs also takes what its parent's does."""

    def __init__(self, target: Callable[..., object]) -> None:
        self.hints: dict[str, object] = {}
        self.required: list[str] = []
        self.positional: list[str] = []
        self.takes_any = False

        is_class = inspect.isclass(target)
        functions = [target]
        if inspect.isclass(target):
            functions = [vars(parent)["__init__"] for parent in target.__mro__[:-1] if "__init__" in vars(parent)]
        for function in functions:
            parameters = list(inspect.signature(function).parameters.values())[is_class:]  # without self
            for parameter in parameters:
                self._add(parameter, function)
            if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
                break
            self.takes_any = True

    def _add(self, parameter: inspect.Parameter, function: Callable[..., object]) -> None:
        if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            return
        self.hints.setdefault(parameter.name, _hint(parameter, function))
        if self.takes_any:  # so it is a parent's, which the subclass may give itself
            return
        if parameter.default is parameter.empty:
            self.required.append(parameter.name)
        if parameter.kind is not parameter.KEYWORD_ONLY:
            self.positional.append(parameter.name)

    def check(self, values: JsonObject, path: str) -> JsonObject:
        """Return `values`, validated. An unknown name is an error, unless it is null or for **kwargs."""
        checked = {}
        for name, value in values.items():
            if name in self.hints:
                checked[name] = validate(value, self.hints[name], f"{path}.{name}")
            elif nearest(name, self.hints, 0.8) or (value is not None and not self.takes_any):
                raise ConfigError(f"{path}.{name}: unknown key. {suggest(name, self.hints)}")
            elif value is not None:
                checked[name] = value
        return checked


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


def check_section(value: Json, section: type, path: str) -> Json:
    """Check an object against the fields of a dataclass. A bare name or null passes as it is."""
    if not isinstance(value, dict):
        return value
    signature = Signature(section)
    checked = signature.check(value, path)
    for name in signature.required:
        if name not in checked:
            raise ConfigError(f"{path}.{name} is missing.")
    return checked
