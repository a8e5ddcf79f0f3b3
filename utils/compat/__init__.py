"""Keeps the import paths and names of earlier releases working. There is no need to read it.

names.py says where each old name is now, and the other files hold what has no direct counterpart.
"""

import functools
import importlib
import importlib.abc
import inspect
import pkgutil
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TypeVar

from utils.compat.names import MOVED_MODULES, MOVED_NAMES, OLD_METHODS, RENAMED_MEMBERS

Class = TypeVar("Class", bound=type)


def install() -> None:
    sys.meta_path.append(_MovedModules())


class _MovedModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports an old path as a module that holds the public names of its successors."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in MOVED_MODULES:
            return ModuleSpec(name, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        for successor in MOVED_MODULES[module.__name__]:
            for name, value in vars(importlib.import_module(successor)).items():
                if not name.startswith("_"):
                    setattr(module, name, value)
        for name, place in MOVED_NAMES.get(module.__name__, {}).items():
            setattr(module, name, pkgutil.resolve_name(place))


def old_names_of(module: str) -> Callable[[str], object]:
    """The `__getattr__` of a module that is still there, but from which names have moved."""

    def find(name: str) -> object:
        if name in MOVED_NAMES[module]:
            return pkgutil.resolve_name(MOVED_NAMES[module][name])
        if f"{module}.{name}" in MOVED_MODULES:
            return importlib.import_module(f"{module}.{name}")
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find


def keeps_old_names(cls: Class) -> Class:
    """A class decorator: the old names of its attributes, methods and arguments still work."""
    renamed = RENAMED_MEMBERS.get(cls.__name__, {})
    for name, member in list(vars(cls).items()):
        if inspect.isfunction(member) and set(renamed.values()) & inspect.signature(member).parameters.keys():
            setattr(cls, name, _taking_old_keywords(member, renamed))
    for old, new in renamed.items():
        setattr(cls, old, vars(cls).get(new) if callable(vars(cls).get(new)) else _alias(new))
    if cls.__name__ in OLD_METHODS:
        for name, member in vars(pkgutil.resolve_name(OLD_METHODS[cls.__name__])).items():
            if isinstance(member, property | classmethod) or inspect.isfunction(member):
                setattr(cls, name, member)
    return cls


def _alias(name: str) -> property:
    return property(lambda self: getattr(self, name), lambda self, value: setattr(self, name, value))


def _taking_old_keywords(function: Callable[..., object], renamed: dict[str, str]) -> Callable[..., object]:
    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        return function(*args, **{renamed.get(name, name): value for name, value in kwargs.items()})

    # Its signature stays the released one, for code that binds arguments by it.
    old_names = {new: old for old, new in renamed.items()}
    signature = inspect.signature(function)
    parameters = [item.replace(name=old_names.get(item.name, item.name)) for item in signature.parameters.values()]
    call.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return call
