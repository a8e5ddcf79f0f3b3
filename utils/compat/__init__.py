"""Keeps the import paths and names of earlier releases working. Nothing else in the project uses them.

If you have no code written against an earlier release, delete this folder and its two lines in utils/__init__.py.
"""

import importlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Sequence
from types import ModuleType

from utils.compat.names import MOVED_MODULES


class _Forwarder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name in MOVED_MODULES:
            return importlib.machinery.ModuleSpec(name, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED_MODULES[module.__name__])


def install() -> None:
    sys.meta_path.append(_Forwarder())
