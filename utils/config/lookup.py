"""Finding a config's `type` among what a module or package defines. It is never an import path."""

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TypeAlias

from utils.errors import ConfigError, suggest

Modules: TypeAlias = ModuleType | Sequence[ModuleType]
Definition: TypeAlias = Callable[..., object]  # a class or a function


def definitions(module: ModuleType) -> dict[str, list[Definition]]:
    """Public classes and functions by name, leaving out those merely imported from elsewhere."""
    found: dict[str, list[Definition]] = {}
    for member in _modules_in(module):
        for name, value in vars(member).items():
            if name.startswith("_") or not (inspect.isclass(value) or inspect.isfunction(value)):
                continue
            defined_here = f"{value.__module__}.".startswith(f"{module.__name__}.")
            if defined_here and value not in found.get(name, []):
                found.setdefault(name, []).append(value)
    return found


def _modules_in(package: ModuleType) -> list[ModuleType]:
    is_torch = package.__name__.partition(".")[0] == "torch"  # it exports what it means to
    if is_torch or not hasattr(package, "__path__"):
        return [package]
    inside = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    return [package, *(importlib.import_module(found.name) for found in inside)]


def find_type(
    name: str, modules: Modules, path: str, fits: Callable[[Definition], bool], extra: Sequence[Definition] = ()
) -> Definition:
    """The one definition called `name` that `fits`. Of several modules, the first that has it wins."""
    if isinstance(modules, ModuleType):
        modules = [modules]
    matches: list[Definition] = []
    valid = {item.__name__ for item in extra}
    for module in modules:
        for key, values in definitions(module).items():
            fitting = list(filter(fits, values))
            if fitting:
                valid.add(key)
            if key == name:
                matches = fitting
        if matches:
            break

    places = [match.__module__.replace(".", "/") + ".py" for match in matches]
    for item in extra:
        if item.__name__ == name and item not in matches:
            matches.append(item)
            places.append("extra")
    if len(matches) > 1:
        raise ConfigError(f"{path}: {name} is defined twice, in {' and '.join(places)}. Rename one.")
    if not matches:
        hint = "If it is defined outside the project, list it in the argument extra of train() or load()."
        raise ConfigError(f"{path}: unknown type {name!r}. {suggest(name, valid)}\n{hint}")
    return matches[0]


def check_extra(extra: Sequence[Definition], earlier: Sequence[Definition] = ()) -> list[Definition]:
    """The user's own classes and functions, which a config names as they are named in Python."""
    if not isinstance(extra, list | tuple):
        raise ConfigError("extra must be a list of classes and functions, such as extra=[my_loss].")
    for item in extra:
        if not callable(item) or not hasattr(item, "__name__"):
            raise ConfigError(f"extra: {item!r} is not a class or a function. The config gives it its args.")
    # A notebook's cell that is run again defines its names anew.
    names = {item.__name__ for item in extra}
    return [*(item for item in earlier if item.__name__ not in names), *extra]


def makes(method: str) -> Callable[[Definition], bool]:
    """Fits a class with this method, or a function that may return one. Keeps configs from calling helpers."""

    def fits(target: Definition) -> bool:
        if inspect.isclass(target):
            return hasattr(target, method)
        returned = target.__annotations__.get("return", "unknown")
        if isinstance(returned, str):
            return True
        return inspect.isclass(returned) and hasattr(returned, method)

    return fits
