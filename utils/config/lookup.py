"""Finding a config's `type` among what a module or package defines. It is never an import path."""

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from utils.errors import ConfigError, suggest

Modules = ModuleType | Sequence[ModuleType]


def definitions(module: ModuleType) -> dict[str, list[Any]]:
    """Public classes and functions by name, leaving out those merely imported from elsewhere."""
    package = module.__name__
    members = [module]
    if hasattr(module, "__path__") and package.split(".")[0] != "torch":  # torch exports what it means to
        names = [found.name for found in pkgutil.walk_packages(module.__path__, f"{package}.")]
        members += [importlib.import_module(name) for name in names]
    found: dict[str, list[Any]] = {}
    for member in members:
        for name, value in vars(member).items():
            public = not name.startswith("_") and (inspect.isclass(value) or inspect.isfunction(value))
            if public and f"{value.__module__}.".startswith(f"{package}.") and value not in found.get(name, []):
                found.setdefault(name, []).append(value)
    return found


def find_type(name: str, modules: Modules, path: str, fits: Callable[[Any], bool]) -> Callable[..., Any]:
    """The one definition called `name` that `fits`. Of several modules, the first that has it wins."""
    valid: set[str] = set()
    for module in [modules] if isinstance(modules, ModuleType) else modules:
        found = {key: [value for value in values if fits(value)] for key, values in definitions(module).items()}
        matches = found.get(name, [])
        if len(matches) > 1:
            places = " and ".join(match.__module__.replace(".", "/") + ".py" for match in matches)
            raise ConfigError(f"{path}: {name} is defined twice, in {places}. Rename one.")
        if matches:
            return matches[0]
        valid.update(key for key, values in found.items() if values)
    raise ConfigError(f"{path}: unknown type {name!r}. {suggest(name, valid)}")


def makes(method: str) -> Callable[[Any], bool]:
    """Fits a class with this method, or a function that may return one. Keeps configs from calling helpers."""

    def fits(target: Any) -> bool:
        made = target if inspect.isclass(target) else target.__annotations__.get("return")
        if made is None or isinstance(made, str):
            return "return" not in target.__annotations__ or isinstance(made, str)
        return inspect.isclass(made) and hasattr(made, method)

    return fits
