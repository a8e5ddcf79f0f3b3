"""What a run was started with: the command, the code's commit and the packages."""

import functools
import importlib.metadata
import platform
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any


def _git(*args: str) -> str | None:
    try:
        done = subprocess.run(["git", *args], cwd=Path(__file__).parent, capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip()


@functools.cache
def _code() -> dict[str, Any]:
    commit = _git("rev-parse", "HEAD")
    # Names and versions only: the address that a package came from may hold a password.
    packages = {
        (data := found.metadata)["Name"]: data["Version"] for found in [*importlib.metadata.distributions()][::-1]
    }
    return {
        "git_commit": commit,
        "git_dirty": bool(_git("--no-optional-locks", "status", "--porcelain")) if commit else None,
        "python": platform.python_version(),
        "packages": {name: packages[name] for name in sorted(filter(None, packages), key=str.lower)},
    }


def provenance() -> dict[str, Any]:
    return {"command": shlex.join(sys.argv), **_code()}
