"""Which worker does which run, when several share a folder. It needs no server, and no clocks that agree.

A claim is a numbered file that only one worker can create, and that its owner keeps rewriting. The next number may be
taken once the owner has let go or is dead: at once on its own machine, whose lock tells, and elsewhere after LEASE.
"""

import contextlib
import itertools
import os
import socket
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from utils.files import writing

RENEWAL = 5  # seconds
LEASE = 120  # seconds of silence. Well above the minute for which NFS may show an old version.
_RELEASED = "released"


@dataclass
class _Held:
    number: int
    lock: BaseFileLock | None
    renewed_at: float


class Claims:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.host = uuid.uuid5(uuid.NAMESPACE_DNS, socket.gethostname()).hex
        self._held: dict[str, _Held] = {}
        self._seen: dict[Path, tuple[str, float]] = {}  # what another's claim said, and since when

    def take(self, name: str) -> bool:
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            lock: BaseFileLock | None = FileLock(self.folder / f"{name}.{self.host}.lock", fallback_to_soft=False)
            try:
                assert lock
                lock.acquire(timeout=0)
            except Timeout:
                return False
            except (OSError, NotImplementedError):  # the file system has no locks
                lock = None

            number = next(number for number in itertools.count() if not self._path(name, number).exists())
            if number == 0 or self._is_abandoned(self._path(name, number - 1), has_lock=lock is not None):
                with contextlib.suppress(FileExistsError), self._path(name, number).open("x") as file:
                    file.write(self._sign_of_life())
                    self._held[name] = _Held(number, lock, time.monotonic())
                    return True
        if lock:
            lock.release()
        return False

    def _is_abandoned(self, path: Path, has_lock: bool) -> bool:
        content = path.read_text()
        if content.startswith(_RELEASED) or (has_lock and content.startswith(self.host)):
            return True
        if path not in self._seen or self._seen[path][0] != content:
            self._seen[path] = content, time.monotonic()
        return time.monotonic() - self._seen[path][1] > LEASE

    def renew(self) -> list[str]:
        """Call it every second or so. Returns the claims that others have taken over, as after a long suspension."""
        lost = []
        for name, held in self._held.items():
            if time.monotonic() - held.renewed_at < RENEWAL:
                continue
            held.renewed_at = time.monotonic()
            self._overwrite(name, self._sign_of_life())
            if self._path(name, held.number + 1).exists():
                lost.append(name)
        return lost

    def release(self, name: str) -> None:
        self._overwrite(name, _RELEASED)
        if lock := self._held.pop(name).lock:
            lock.release()

    def _overwrite(self, name: str, text: str) -> None:
        """In place, so that the file is never empty and a full disk is no hindrance."""
        path = self._path(name, self._held[name].number)
        with writing(path), path.open("r+") as file:
            file.write(text)

    def _sign_of_life(self) -> str:
        return f"{self.host} {os.getpid()} {uuid.uuid4().hex}"

    def _path(self, name: str, number: int) -> Path:
        return self.folder / f"{name}.{number}"
