"""Commands for the user to paste, quoted for the shell that they are likely to have."""

import re
import shlex
import subprocess
import sys
from collections.abc import Iterable


def join(words: Iterable[object]) -> str:
    return " ".join(map(quote, words))


def quote(word: object) -> str:
    if sys.platform != "win32":
        return shlex.quote(str(word))
    if re.fullmatch(r"[\w./:\\-]+", str(word)):
        return str(word)
    return '"' + subprocess.list2cmdline([f" {word}"])[2:]  # it quotes only what has a space, and cmd needs more
