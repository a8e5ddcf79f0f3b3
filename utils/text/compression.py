"""Compressed files and the files in a zip archive, as streams. `data.zip/train.csv` is the path of one of those."""

import bz2
import contextlib
import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from utils.errors import DataError, format_names, one_line
from utils.types import Json

CODECS: dict[str, Callable[..., Json]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
PACKED = (*CODECS, ".zip")

# What reading a damaged stream raises. gzip and bz2 use OSError, and zipfile RuntimeError for a password.
_DAMAGED = (EOFError, OSError, KeyError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)

_NOT_DATA = ("readme", "license", "licence", "copying", "citation")


def is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def archive_of(path: Path) -> Path | None:
    """The zip archive that `path` leads into, if any."""
    return next(filter(is_zip, path.parents), None)


def files_in(archive: Path) -> list[Path]:
    """Return its files, without the hidden ones, such as those that macOS adds."""
    with open_binary(archive) as file:
        names = [member.filename for member in zipfile.ZipFile(file).infolist() if not member.is_dir()]
    return [archive / name.lstrip("/") for name in names if not re.search(r"(^|/)(\.|__MACOSX)", name)]


def data_file_of(path: Path) -> Path:
    """`path` itself, or if that is a zip archive, the one data file in it."""
    if not is_zip(path):
        return path
    files = [file for file in files_in(path) if not file.name.lower().startswith(_NOT_DATA)]
    if len(files) != 1:
        names = format_names(file.relative_to(path) for file in files)
        raise DataError(f"{path} holds {len(files)} data files: {names}. Name one, as in {path}/NAME.")
    return files[0]


def extension(path: Path) -> str:
    """Return its suffix in lower case, and looking past that of the compression."""
    if path.suffix.lower() in CODECS:
        path = path.with_suffix("")
    return path.suffix.lower()


@contextlib.contextmanager
def open_binary(path: Path, unpack: bool = True) -> Iterator[IO[bytes]]:
    """Open a file on the disk or in an archive. A failure to read it, now or later, is a DataError."""
    try:
        with contextlib.ExitStack() as stack:
            if archive := archive_of(path):
                opened = stack.enter_context(zipfile.ZipFile(archive))
                file = stack.enter_context(opened.open(path.relative_to(archive).as_posix()))
            else:
                file = stack.enter_context(path.open("rb"))
            if unpack and path.suffix.lower() in CODECS:
                file = stack.enter_context(CODECS[path.suffix.lower()](file))
            yield file
    except _DAMAGED as error:
        if cause := getattr(error, "strerror", None):
            raise DataError(f"Cannot read {path}: {cause}.") from None
        raise DataError(f"{path} is cut off or damaged ({one_line(error)}). Fetch it again.") from None


@contextlib.contextmanager
def packing(file: IO[bytes], name: Path) -> Iterator[IO[bytes]]:
    """Writes to `file`, compressed as the end of `name` says."""
    suffix = name.suffix.lower()
    if suffix in CODECS:
        with CODECS[suffix](file, "wb") as packed:
            yield packed
    elif suffix == ".zip":
        archive = zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED)
        with archive, archive.open(name.stem, "w", force_zip64=True) as packed:
            yield packed
    else:
        yield file
