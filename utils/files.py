"""Writing files so that a crash leaves the old version or the new one, never a part."""

import contextlib
import glob
import hashlib
import json
import os
import re
import shutil
import socket
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

from filelock import FileLock

from utils.errors import RunError
from utils.text.compression import open_binary
from utils.types import Json

TEMPORARY = ".*.tmp"  # matches the name that a file has while it is being written


class WriteError(RunError):
    pass


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a failed write by its path and its cause."""
    try:
        yield
    except RunError:
        raise
    except Exception as error:
        # torch.save hides the cause behind an error of its own, and safetensors and tokenizers give it only as text.
        cause = error.__context__ if isinstance(error, RuntimeError) else error
        if isinstance(cause, OSError):
            raise WriteError(f"Could not write {path}: {cause.strerror or cause}.") from error
        if code := re.search(r"\(os error (\d+)\)", str(error)):
            raise WriteError(f"Could not write {path}: {os.strerror(int(code[1]))}.") from error
        raise


def remove_unless_in_use(path: Path) -> None:
    """On Windows, a file that any program has open can be neither replaced nor deleted."""
    with contextlib.suppress(PermissionError, FileNotFoundError):
        path.unlink()


@contextlib.contextmanager
def _replacing(path: Path, scratch: Path) -> Iterator[Path]:
    """Yields a temporary path in the folder `scratch`, which takes the place of `path` if the block succeeds."""
    temporary = scratch / f".{path.name}.{uuid.uuid4().hex[:8]}.tmp"
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            os.replace(temporary, path)
        finally:
            remove_unless_in_use(temporary)
    # Syncing the folder makes the new name survive a power cut, where the system can.
    with contextlib.suppress(OSError):
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    with _replacing(path, path.parent) as temporary, temporary.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def atomic_link(source: Path, path: Path) -> None:
    """Give `source` a second name: a hard link, or a copy on a file system without them."""
    # The link is first made inside a run folder where possible, whose next owner clears what a crash left.
    scratch = path.parent
    if path.parent in source.parent.parents and source.stat().st_dev == path.parent.stat().st_dev:
        scratch = source.parent
    with _replacing(path, scratch) as temporary:
        try:
            os.link(source, temporary)
        except OSError:
            shutil.copyfile(source, temporary)


def to_json(value: object, indent: int | None = None) -> str:
    """Standard JSON, in which NaN and infinity become null, and tensors and arrays become numbers and lists."""
    text = json.dumps(value, default=_as_json_value, ensure_ascii=False, indent=indent)
    if "NaN" in text or "Infinity" in text:
        finite = json.loads(text, parse_constant=lambda name: None)
        text = json.dumps(finite, ensure_ascii=False, indent=indent)
    # json leaves these control characters as they are, and a terminal would obey them.
    return re.sub("[\x7f-\x9f]", lambda match: f"\\u{ord(match[0]):04x}", text)


def _as_json_value(value: Json) -> object:
    if isinstance(value, bytes):
        return value.hex()
    return value.tolist() if hasattr(value, "tolist") else str(value)


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with atomic_write(path) as file:
        write_lines_to(file, lines)


def write_lines_to(file: IO[bytes], lines: Iterable[str]) -> None:
    file.writelines(f"{line}\n".encode(errors="surrogateescape") for line in lines)


def write_json(path: Path, value: object) -> None:
    write_lines(path, [to_json(value, indent=2)])


def sha256_of(path: Path) -> str:
    """Return the digest of a file's bytes, or of all the files in a folder."""
    if path.is_dir():
        files = [child for child in sorted(path.rglob("*")) if child.is_file()]
        return hashlib.sha256("".join(map(sha256_of, files)).encode()).hexdigest()
    with open_binary(path, unpack=False) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


def is_free(path: Path) -> bool:
    """Whether `path` is an empty folder, or nothing at all."""
    if path.is_dir():
        return not any(path.iterdir())
    return not os.path.lexists(path)


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a folder whose files move into `path`, which is missing or empty, only once all are written."""
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path, prefix=".") as draft:
            yield Path(draft)
            for file in sorted(Path(draft).iterdir()):
                file.rename(path / file.name)


def cache_folder(kind: str) -> Path:
    project = Path(__file__).parents[1]
    return Path(os.environ.get("FIRELIGHTER_CACHE") or project / ".cache") / kind


def build_once(folder: Path, build: Callable[[Path], object]) -> Path:
    """Have `build` fill `folder`, unless it exists. One process builds; the others wait however long it takes.

    The lock only saves work. Where it fails or does not reach other nodes, each builds its own, and the first counts.
    """
    if folder.exists():
        return folder
    with writing(folder), contextlib.ExitStack() as stack:
        folder.parent.mkdir(parents=True, exist_ok=True)
        prefix = f".{folder.name}.{socket.gethostname()}."
        with contextlib.suppress(OSError, NotImplementedError):
            stack.enter_context(FileLock(folder.with_name(f".{folder.name}.lock"), fallback_to_soft=False))
            for partial in folder.parent.glob(f"{glob.escape(prefix)}*.partial"):  # whose builder has died
                shutil.rmtree(partial)
        if folder.exists():  # another process built it while this one waited
            return folder

        partial = folder.with_name(f"{prefix}{uuid.uuid4().hex[:8]}.partial")
        partial.mkdir()
        stack.callback(shutil.rmtree, partial, ignore_errors=True)
        (mark := partial / ".unfinished").touch()
        build(partial)
        mark.unlink()  # which fails if the folder was removed on the way, and so is not whole
        try:
            partial.rename(folder)
        except OSError:
            if not folder.exists():
                raise
    return folder
