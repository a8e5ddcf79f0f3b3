"""Paths as the user gives them, and the lines of a text file, with errors that give the line."""

import codecs
import io
import itertools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from utils.addresses import without_secrets
from utils.errors import DataError
from utils.text.compression import open_binary

MAX_RECORD = 32 * 2**20  # characters in one line or row
MAX_DOCUMENT = 2**30  # characters of a JSON document, or bytes of a workbook, which are held in memory whole

# What errors="surrogateescape" makes of an undecodable byte, or NULs close together. A stray NUL is just a character.
_NOT_TEXT = re.compile("[\udc80-\udcff]|\0.?\0")


def local_path(path: str | os.PathLike[str]) -> Path:
    """A path that can be opened whatever the locale, with ~ expanded."""
    utf8_bytes = os.fspath(path).encode("utf-8", "surrogateescape")
    return Path(os.path.expanduser(os.fsdecode(utf8_bytes)))


def locate(file: str) -> str:
    """Return a file named on the command line, in a form that does not depend on `data_dir`."""
    # OWNER/NAME, with no such folder and no extension, is a data set on the Hub.
    if re.fullmatch(r"\w[\w.-]*/[\w-]+(:[\w.-]+)?(@\w+)?", file) and not local_path(file).parent.exists():
        return f"hf://datasets/{file}"
    return without_secrets(file) if "://" in file else str(local_path(file).absolute())


def natural_order(path: Path) -> list[str]:
    """A sort key that puts part-2 before part-10, whatever the file system and the locale."""
    parts = re.split(r"(\d+)", str(path))
    return [part.zfill(20) if part.isdecimal() else part for part in parts]


def stands_alone(name: str) -> bool:
    """Return whether a name in `data_files` is an address or an absolute path, and so is not in `data_dir`."""
    return "://" in name or local_path(name).is_absolute()


def address_of(data_dir: str | None, pattern: str) -> str:
    """Return where a name in `data_files` points. The query of a folder's address goes after the name."""
    if not data_dir or stands_alone(pattern):
        return pattern
    return re.sub(r"/*(\?hidden=\w+)?$", lambda end: f"/{pattern}{end[1] or ''}", data_dir, count=1)


def _encoding_of(path: Path, asked: str | None) -> str:
    """The `encoding` setting covers all of a run's files, so it is for those of them that are not Unicode."""
    with open_binary(path) as file:
        start = file.read(2**16)
        unicode = json.detect_encoding(start)
        if not asked or unicode != "utf-8":
            return unicode
        while start and start.isascii():
            start = file.read(2**16)
        try:
            "".encode(asked)  # unlike codecs.lookup, this also refuses codecs such as "hex"
            codecs.utf_8_decode(start + file.read(2**16))
        except LookupError:
            raise DataError(f"{path}: unknown encoding {asked!r}. Try cp1252, cp949 or utf-8.") from None
        except UnicodeDecodeError:
            return asked
        return unicode if start else asked


def read_lines(
    path: Path, encoding: str | None = None, newline: str | None = "", limit: int = MAX_RECORD
) -> Iterator[tuple[int, str]]:
    """Yield (number, line with its end). LF, CRLF and CR end a line, or else only `newline`."""
    encoding = _encoding_of(path, encoding)
    with open_binary(path) as file:
        text = io.TextIOWrapper(file, encoding, "surrogateescape", newline)
        for number in itertools.count(1):
            try:
                line = text.readline(limit + 1)
            except UnicodeError:  # surrogateescape cannot escape a byte below 128, as in damaged UTF-16
                line = "\udc80"
            if not line:
                return
            if len(line) > limit:
                raise DataError(f"{path}, line {number}: one record is over the limit of {limit:,} characters.")
            if _NOT_TEXT.search(line):
                raise DataError(
                    f"{path}, line {number} or soon after: not valid {encoding.removesuffix('-sig').upper()} text, "
                    "or NUL bytes. "
                    "Save the file as UTF-8, or set data_loader.args.encoding (cp1252, cp949...)."
                )
            yield number, line


def read_start(path: Path, encoding: str | None = None) -> str:
    """Return the start of a file's text, to tell its format by. What cannot be decoded is left out."""
    with open_binary(path) as file:
        return file.read(2**16).decode(_encoding_of(path, encoding), "ignore")


def read_text(path: Path, encoding: str | None, limit: int) -> str:
    """Return a whole file's text, with LF line ends."""
    lines = []
    size = 0
    for _, line in read_lines(path, encoding, newline=None, limit=limit):
        lines.append(line)
        size += len(line)
        if size > limit:
            raise DataError(f"{path} is over the limit of {limit:,} characters. JSON Lines and tables have none.")
    return "".join(lines)


def check_is_data(source: object, start: str) -> None:
    """Refuse what a failed clone or download leaves under the data's name."""
    start = start.lstrip().lower()
    if start.startswith("version https://git-lfs.github.com/spec"):
        raise DataError(
            f"{source} is a Git LFS pointer, not the data. Run `git lfs pull`, or use the file's own address."
        )
    if start.startswith(("<!doctype html", "<html")):
        raise DataError(f"{source} is an HTML page, not the data. Download it from its raw address.")


def subfolders(folder: Path) -> list[Path]:
    visible = [path for path in folder.iterdir() if path.is_dir() and not path.name.startswith((".", "__"))]
    return sorted(visible, key=natural_order)


def is_datasets_folder(path: Path) -> bool:
    """Whether `save_to_disk` wrote it, for a DatasetDict or for one Dataset."""
    return (path / "dataset_dict.json").is_file() or (path / "state.json").is_file()
