"""Writing files so that a crash leaves the old version or the new one, never a part."""

import contextlib
import errno
import hashlib
import json
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from utils.errors import RunError

TEMPORARY = ".*.tmp"


class WriteError(RunError):
    pass


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a failed write by its path and its cause."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, OSError):  # torch.save hides the cause behind an error of its own
            cause = cause.__context__
        if not isinstance(cause, OSError):
            raise
        raise WriteError(f"Could not write {path}: {cause.strerror or cause}.") from error


@contextlib.contextmanager
def _replacing(path: Path, scratch: Path | None = None) -> Iterator[Path]:
    temporary = (scratch or path.parent) / f".{path.name}.{uuid.uuid4().hex[:8]}.tmp"
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            os.replace(temporary, path)
        finally:
            temporary.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # makes the new name survive a power cut, where the system can
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    with _replacing(path) as temporary, temporary.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def atomic_link(source: Path, path: Path) -> None:
    """Give `source` a second name: a hard link, or a copy on a file system without them."""
    same_disk = path.parent.is_dir() and source.stat().st_dev == path.parent.stat().st_dev
    # Made inside a run folder where possible, whose next owner clears what a crash left.
    scratch = source.parent if same_disk and path.parent in source.parent.parents else None
    with _replacing(path, scratch) as temporary:
        try:
            os.link(source, temporary)
        except OSError:
            shutil.copyfile(source, temporary)


def to_json(value: Any, indent: int | None = None) -> str:
    """Standard JSON, in which NaN and infinity become null."""
    plain = json.loads(json.dumps(value, default=str), parse_constant=lambda name: None)
    return json.dumps(plain, ensure_ascii=False, indent=indent)


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with atomic_write(path) as file:
        file.writelines(f"{line}\n".encode(errors="surrogateescape") for line in lines)


def write_json(path: Path, value: Any) -> None:
    write_lines(path, [to_json(value, indent=2)])


def try_lock(file: IO[bytes]) -> bool:
    """Lock an open file until it is closed or this process dies. Forked children do not keep the lock."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in (errno.EACCES, errno.EAGAIN)  # other codes: a file system with no locks
    return True


def sha256_of(path: Path) -> str:
    """Of a file's bytes, or of all the files in a folder."""
    if path.is_dir():
        parts = [sha256_of(child) for child in sorted(path.rglob("*")) if child.is_file()]
        return hashlib.sha256("".join(parts).encode()).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_free(path: Path) -> bool:
    return not any(path.iterdir()) if path.is_dir() else not os.path.lexists(path)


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
    return Path(os.environ.get("FIRELIGHTER_CACHE") or Path(__file__).parents[1] / ".cache") / kind


def build_once(folder: Path, build: Callable[[Path], object]) -> Path:
    """Have `build` fill `folder`, unless it exists. One process builds; the others wait however long it takes."""
    from filelock import FileLock

    if folder.exists():
        return folder
    with writing(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{folder.name}.lock")):
            if not folder.exists():
                partial = folder.with_name(f".{folder.name}.partial")
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                try:
                    build(partial)
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    return folder
