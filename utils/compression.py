"""Compressed files and the files in a zip archive, as streams. `data.zip/train.csv` is the path of one of those."""

import bz2
import contextlib
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from utils.errors import DataError, listing, one_line

CODECS = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# What reading a damaged stream raises. gzip and bz2 use OSError.
DAMAGED = (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)

_GZIP_MAGIC = b"\x1f\x8b"
_NOT_DATA = ("readme", "license", "licence", "copying", "citation")


def is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def archive_of(path: Path) -> Path | None:
    """The zip archive that `path` leads into, if any."""
    return next(filter(is_zip, path.parents), None)


def files_in(archive: Path) -> list[Path]:
    """Without the hidden ones, such as those that macOS adds."""
    with _open_zip(archive) as opened:
        names = [member.filename for member in opened.infolist() if not member.is_dir()]
    visible = [name for name in names if not any(part.startswith((".", "__MACOSX")) for part in name.split("/"))]
    return [archive / name.lstrip("/") for name in visible]


def data_file_of(path: Path) -> Path:
    """`path` itself, or if that is a zip archive, the one data file in it."""
    if not is_zip(path):
        return path
    files = [file for file in files_in(path) if not file.name.lower().startswith(_NOT_DATA)]
    if not files:
        raise DataError(f"{path} holds no data file.")
    if len(files) > 1:
        names = listing(file.relative_to(path) for file in files)
        raise DataError(f"{path} holds several files: {names}. Name one, as in {files[0]}.")
    return files[0]


def is_file(path: Path) -> bool:
    """On the disk or in an archive."""
    if archive := archive_of(path):
        return path in files_in(archive)
    return path.is_file()


def plain_suffix(path: Path) -> str:
    """In lower case, and looking past that of the compression."""
    if path.suffix.lower() in CODECS:
        path = path.with_suffix("")
    return path.suffix.lower()


def open_stored(path: Path) -> IO[bytes]:
    """The bytes of a file on the disk or in an archive."""
    archive = archive_of(path)
    if archive is None:
        return path.open("rb")
    with _open_zip(archive) as opened:  # the member keeps the file open
        try:
            return opened.open(path.relative_to(archive).as_posix())
        except (KeyError, RuntimeError, zipfile.BadZipFile) as error:  # such as a password, or an unknown method
            raise DataError(f"Cannot read {path}: {one_line(error)}.") from None


@contextlib.contextmanager
def open_unpacked(path: Path) -> Iterator[IO[bytes]]:
    with open_stored(path) as file:
        codec = path.suffix.lower()
        # Servers add and remove gzip without renaming a file, so that one goes by its first bytes.
        if codec not in (".bz2", ".xz"):
            codec = ".gz" if cast(io.BufferedReader, file).peek(2).startswith(_GZIP_MAGIC) else ""
        if not codec:
            yield file
            return
        with CODECS[codec](file, "rb") as unpacked:  # type: ignore[operator]
            yield unpacked


@contextlib.contextmanager
def packing(file: IO[bytes], name: Path) -> Iterator[IO[bytes]]:
    """Writes to `file`, compressed as the end of `name` says."""
    suffix = name.suffix.lower()
    if suffix in CODECS:
        with CODECS[suffix](file, "wb") as packed:  # type: ignore[operator]
            yield packed
    elif suffix == ".zip":
        archive = zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED)
        with archive, archive.open(name.stem, "w", force_zip64=True) as packed:
            yield packed
    else:
        yield file


def _open_zip(archive: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(archive)
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError) as error:
        raise DataError(f"{archive} is cut off or is not a zip file ({one_line(error)}). Fetch it again.") from None
