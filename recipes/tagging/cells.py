"""Lists and numbers that a table holds as text."""

import ast
import json
import re
import warnings

from data_loader.readers import Record
from utils.errors import DataError
from utils.text.json_text import parse_json
from utils.text.records import look_up
from utils.types import Json

MAX_LITERAL = 2**20  # characters of a list in Python's notation, whose parser needs hundreds of bytes for each

_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d++""")
_NUMPY_ARRAY = re.compile(rf"\[\s*+(?:(?:{_ITEM.pattern})\s*+)*+\]")  # ['a' 'b'], which Python would read as ['ab']


def parsed_cell(record: Record, column: str) -> Json:
    """Return a column's value. A list or an object that JSON, pandas or NumPy wrote as text is parsed."""
    value = look_up(record, column)
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    text = value.strip()
    try:
        return parse_json(text)
    except json.JSONDecodeError:
        pass
    except ValueError as error:  # it is JSON, but past a limit
        raise DataError(f"{record.place}: {column!r} holds JSON that cannot be used: {error}.") from None

    if len(text) > MAX_LITERAL:
        raise DataError(f"{record.place}: {column!r} is not JSON, and is over the limit of {MAX_LITERAL:,} characters.")
    if _NUMPY_ARRAY.fullmatch(text):
        text = f"[{', '.join(_ITEM.findall(text))}]"
    try:
        with warnings.catch_warnings(action="ignore"):  # about Python's escapes
            return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return value


def is_whole_number(value: Json) -> bool:
    """Return whether it is 7, "7" or 7.0, as pandas writes any of them."""
    if isinstance(value, str):
        return value.isascii() and value.isdecimal() and len(value) < 20
    if isinstance(value, float):
        return value.is_integer()
    return isinstance(value, int) and not isinstance(value, bool)
