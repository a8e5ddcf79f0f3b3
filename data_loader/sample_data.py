"""Sample text that needs no download: the docstrings of this Python's standard library."""

import ast
import contextlib
import csv
import sysconfig
import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from utils.errors import DataError

# The labels of sample://topics, and the modules whose docstrings get each.
AREAS = {
    "internet": "email http urllib ftplib imaplib poplib smtplib socketserver wsgiref xmlrpc ipaddress ssl socket",
    "concurrency": "asyncio concurrent multiprocessing threading queue subprocess sched selectors",
    "files": "pathlib shutil tempfile glob fnmatch filecmp fileinput posixpath ntpath genericpath zipfile tarfile "
    "gzip bz2 lzma",
    "testing": "unittest doctest",
    "numbers": "_pydecimal fractions statistics random numbers",
    "imports": "importlib pkgutil zipimport runpy modulefinder",
    "logging": "logging",
}
_NOT_LIBRARY = {"test", "tests", "idle_test", "site-packages", "dist-packages"}


def docstrings(modules: Iterable[str] | None = None) -> Iterator[tuple[str, str]]:
    """(name, docstring on one line) from these top-level modules, or from all. They are parsed, never imported."""
    root = Path(sysconfig.get_path("stdlib"))
    names = modules or sorted({path.stem for path in root.iterdir()} - _NOT_LIBRARY)  # each a file or a package
    files = [file for name in names for file in [*root.glob(f"{name}.py"), *sorted(root.glob(f"{name}/**/*.py"))]]
    if not files:
        raise DataError(f"The sample data is made from Python's source files, and {root} has none. Use --data FILE.")
    for file in files:
        if _NOT_LIBRARY.isdisjoint(file.relative_to(root).parts):
            with contextlib.suppress(SyntaxError):
                yield from _docstrings_in(file)


def _docstrings_in(file: Path) -> Iterator[tuple[str, str]]:
    """Yield those of five words or more."""
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(file.read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            # Escapes in a docstring can make lone surrogates and NULs, which a text file cannot hold.
            words = (ast.get_docstring(node) or "").encode(errors="replace").decode().replace("\0", " ").split()
            if len(words) >= 5:
                yield getattr(node, "name", file.stem), " ".join(words)


def split_of(text: str) -> str:
    """80, 10 and 10 in a hundred, by a hash that is the same on every machine."""
    return {0: "valid", 1: "test"}.get(zlib.crc32(text.encode()) % 10, "train")


def write_splits(folder: Path, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """train.csv, valid.csv and test.csv, split by each row's first value."""
    for split in ("train", "valid", "test"):
        with (folder / f"{split}.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow(header)
            writer.writerows(row for row in rows if split_of(row[0]) == split)


def sample_topics(folder: Path) -> None:
    """sample://topics: each docstring once, labelled with its module's area."""
    found = defaultdict(list)  # by the text with its case folded
    for area, modules in AREAS.items():
        for _, text in docstrings(modules.split()):
            if text.count(" ") >= 6:  # a short one seldom shows its area
                found[text.casefold()].append((text, area))
    # A text found in two areas has no one right label.
    write_splits(folder, ["text", "label"], [rows[0] for rows in found.values() if rows[0][1] == rows[-1][1]])
