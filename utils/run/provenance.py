"""What a run was started with: the command, the code's commit and the packages."""

import functools
import importlib.metadata
import platform
import subprocess
import sys
from pathlib import Path

from utils import shell
from utils.addresses import without_secrets
from utils.types import JsonObject


def _git(*args: str) -> str | None:
    try:
        done = subprocess.run(["git", *args], cwd=Path(__file__).parent, capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip()


def _packages() -> dict[str, str]:
    """Names and versions only: the address that a package came from may hold a password."""
    found = [package.metadata for package in importlib.metadata.distributions()]
    return {each["Name"]: each["Version"] for each in reversed(found)}  # the first on the path is the one imported


@functools.cache
def _code() -> JsonObject:
    commit = _git("rev-parse", "HEAD")
    is_dirty = commit and bool(_git("--no-optional-locks", "status", "--porcelain"))
    return {"git_commit": commit, "git_dirty": is_dirty, "python": platform.python_version(), "packages": _packages()}


def provenance() -> JsonObject:
    return {"command": shell.join(without_secrets(sys.argv)), **_code()}
