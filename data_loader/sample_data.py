"""Sample text that needs no download: the docstrings of this Python's standard library."""

import ast
import csv
import sysconfig
import warnings
import zlib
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
    for file in _source_files(root, modules):
        folders = file.relative_to(root).parts
        if _NOT_LIBRARY.isdisjoint(folders):
            yield from _docstrings_in(file)


def _source_files(root: Path, modules: Iterable[str] | None) -> list[Path]:
    if not modules:
        everything = {path.stem for path in root.iterdir()}
        modules = sorted(everything - _NOT_LIBRARY)
    files: list[Path] = []
    for name in modules:  # each is one file, or a package
        files += root.glob(f"{name}.py")
        files += sorted(root.glob(f"{name}/**/*.py"))
    if not files:
        raise DataError(f"The sample data is made from Python's source files, and {root} has none. Use --data FILE.")
    return files


def _docstrings_in(file: Path) -> Iterator[tuple[str, str]]:
    """Those of five words or more."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(file.read_bytes())
    except SyntaxError:
        return
    for node in ast.walk(tree):
        if not isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            continue
        text = ast.get_docstring(node) or ""
        # Escapes in a docstring can make lone surrogates and NULs, which a text file cannot hold.
        text = text.encode(errors="replace").decode()
        words = text.replace("\0", " ").split()
        if len(words) >= 5:
            name = getattr(node, "name", file.stem)
            yield name, " ".join(words)


def split_of(text: str) -> str:
    """80, 10 and 10 in a hundred, by a hash that is the same on every machine."""
    bucket = zlib.crc32(text.encode()) % 10
    if bucket == 0:
        return "valid"
    if bucket == 1:
        return "test"
    return "train"


def write_splits(folder: Path, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """train.csv, valid.csv and test.csv, split by each row's first value."""
    for split in ("train", "valid", "test"):
        with (folder / f"{split}.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow(header)
            writer.writerows(row for row in rows if split_of(row[0]) == split)


def sample_topics(folder: Path) -> None:
    """sample://topics: each docstring once, labelled with its module's area."""
    texts: dict[str, str] = {}  # both are keyed by the text with its case folded
    areas: dict[str, set[str]] = {}
    for area, modules in AREAS.items():
        for _, text in docstrings(modules.split()):
            if text.count(" ") < 6:  # a short one seldom shows its area
                continue
            key = text.casefold()
            texts.setdefault(key, text)
            areas.setdefault(key, set()).add(area)

    rows = []
    for key, text in texts.items():
        if len(areas[key]) == 1:  # a text found in two areas has no one right label
            rows.append((text, areas[key].pop()))
    write_splits(folder, ["text", "label"], rows)
