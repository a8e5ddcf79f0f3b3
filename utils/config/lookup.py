"""Finding a config's `type` among what a module or package defines. It is never an import path."""

import importlib
import inspect
import pkgutil
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import TypeAlias

from torch import Tensor

from utils.errors import ConfigError, suggest
from utils.options import load_option

Modules: TypeAlias = ModuleType | Sequence[ModuleType]
Definition: TypeAlias = Callable[..., object]  # a class or a function


_OPTION_OF = {"MuonAdamW": "muon", **dict.fromkeys(["matthews", "roc_auc", "pearson", "spearman"], "statistics")}
_PROJECT = Path(__file__).parents[2]


def definitions(module: ModuleType) -> Iterator[tuple[str, Definition]]:
    """Yield the public classes and functions of a module or package, leaving out those merely imported into it."""
    members = [module]
    if not module.__name__.startswith("torch."):  # which exports all that it means to
        inside = pkgutil.walk_packages(vars(module).get("__path__", []), f"{module.__name__}.")
        members += [importlib.import_module(found.name) for found in inside]
    for member in members:
        yield from _defined_in(member)


def _defined_in(module: ModuleType) -> Iterator[tuple[str, Definition]]:
    for name, value in vars(module).items():
        is_public = not name.startswith("_") and (inspect.isclass(value) or inspect.isfunction(value))
        if is_public and f"{value.__module__}.".startswith(f"{module.__name__}."):
            yield name, value


def folder_definitions(name: str = "") -> Iterator[tuple[str, Definition]]:
    """Yield what trainer/ and the recipes define and the options export. Only files that have `name` are imported."""
    mention = re.compile(rf'^(def |class |__all__ = .*"){re.escape(name)}', re.MULTILINE | re.DOTALL)
    patterns = ("trainer/*.py", "recipes/*/**/*.py", "options/*/__init__.py")
    for file in sorted(file for pattern in patterns for file in _PROJECT.glob(pattern)):
        parts = file.relative_to(_PROJECT).with_suffix("").parts
        if "tests" not in parts and mention.search(file.read_text(encoding="utf-8")):
            yield from _defined_in(importlib.import_module(".".join(parts).removesuffix(".__init__")))


def find_type(
    name: str, modules: Modules, path: str, fits: Callable[[Definition], bool], extra: Sequence[Definition] = ()
) -> Definition:
    """Return the one definition called `name` that `fits`: in the first of `modules` with it, or in a folder."""
    if isinstance(modules, ModuleType):
        modules = [modules]

    matches: set[Definition] = set()
    for found in map(definitions, modules):
        matches = matches or {value for key, value in found if key == name and fits(value)}
    matches.update(value for key, value in folder_definitions(name) if key == name and fits(value))
    matches.update(item for item in extra if item.__name__ == name)

    if len(matches) > 1:
        places = sorted("extra" if match in extra else match.__module__.replace(".", "/") + ".py" for match in matches)
        raise ConfigError(f"{path}: {name} is defined twice, in {' and '.join(places)}. Rename one.")
    if matches:
        return matches.pop()

    if name in _OPTION_OF:
        load_option(_OPTION_OF[name], name)  # which raises, with the command that adds it
    known = [key for found in [*map(definitions, modules), folder_definitions()] for key, value in found if fits(value)]
    raise ConfigError(
        f"{path}: unknown type {name!r}. {suggest(name, {*known, *(item.__name__ for item in extra)})}\n"
        "If it is of a recipe that this project lacks, add that with: firelighter update --recipe NAME\n"
        "If it is defined outside the project, list it in the argument extra of train() or load()."
    )


def check_extra(extra: Sequence[Definition], earlier: Sequence[Definition] = ()) -> list[Definition]:
    """The user's own classes and functions, which a config names as they are named in Python."""
    if not isinstance(extra, list | tuple) or not all(callable(item) and hasattr(item, "__name__") for item in extra):
        raise ConfigError("extra must list classes and functions, as in extra=[my_loss]. The config gives their args.")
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


def is_scorer(target: Definition) -> bool:
    """Return whether it could be a loss or a metric."""
    if not inspect.isclass(target):
        spec = inspect.getfullargspec(target)
        return (len(spec.args) >= 2 or bool(spec.varargs)) and spec.annotations.get("return", Tensor) is not None
    is_callable = any("__call__" in vars(parent) for parent in target.__mro__)
    return hasattr(target, "statistics") or (is_callable and not hasattr(target, "predict"))  # a model is callable too
