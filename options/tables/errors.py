"""Turning a library's complaint about a file into an error that names the file."""

import contextlib
import zipfile
from collections.abc import Iterator
from pathlib import Path

from utils.errors import DataError, one_line


@contextlib.contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, SyntaxError, zipfile.BadZipFile) as error:
        raise DataError(f"{path} is damaged or is not {kind}: {one_line(error, 120)}") from None
