"""Commands for the user to paste, quoted for the shell that they are likely to have."""

import shlex
import subprocess
import sys
from collections.abc import Iterable


def join(words: Iterable[object]) -> str:
    texts = list(map(str, words))
    return subprocess.list2cmdline(texts) if sys.platform == "win32" else shlex.join(texts)


def quote(word: object) -> str:
    return join([word])
