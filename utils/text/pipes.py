"""Reading inputs from the standard input, or from another pipe."""

import contextlib
import os
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from utils.errors import DataError
from utils.text.files import local_path, read_start
from utils.text.records import fold


def is_piped() -> bool:
    """Whether the standard input comes from a pipe or a file."""
    try:
        mode = os.fstat(sys.stdin.fileno()).st_mode
    except (OSError, AttributeError):
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)


@contextlib.contextmanager
def as_file(name: str, columns: Sequence[object]) -> Iterator[str]:
    """`name` itself, or for "-" or a pipe, a copy that can be read more than once."""
    path = local_path(name)
    if name != "-" and not path.is_fifo() and not path.is_char_device():
        yield name
        return
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        source = sys.stdin.buffer if name == "-" else stack.enter_context(path.open("rb"))
        copy = Path(folder) / "input"
        with copy.open("wb") as file:
            shutil.copyfileobj(source, file)
        if not copy.stat().st_size:
            raise DataError("The standard input is empty. Give texts, or a file with --data.")
        yield str(copy.rename(copy.with_suffix(path.suffix or _suffix_for(copy, columns))))


def _suffix_for(file: Path, columns: Sequence[object]) -> str:
    """A stream has no name to go by. As .txt, it is a table if it has a header, and otherwise a text a line."""
    first_line = read_start(file).lstrip().partition("\n")[0].strip()
    if re.match(r'\[?\s*\{\s*("|$)|\[$', first_line):
        return ".json"
    fields = {fold(field.strip(' "')) for field in re.split("[,;\t|]", first_line)}
    is_header = re.fullmatch(r"\w+([,;\t|]\w+)+", first_line) or fields & {fold(str(name)) for name in columns}
    return ".csv" if is_header else ".txt"
