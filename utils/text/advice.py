"""When a column is missing: showing the file's first rows, and the settings that are likely to read it."""

import json
import math
import re
from collections.abc import Mapping, Sequence

from utils import shell
from utils.errors import DataError, format_names, nearest, shorten

SAMPLE_ROWS = 30  # looked at to find a table's header, and to tell what each column holds

Sample = Sequence[Sequence[object]]  # the first rows


class MissingColumn(DataError):
    """`names` are the file's columns. In a table they are its first row, which may be data rather than a header."""

    def __init__(self, place: str, name: str, names: Sequence[str], sample: Sample = (), in_table: bool = False):
        self.problem = f"{place}: there is no column {name!r}."
        self.rows = [[*map(str, row), *[""] * len(names)][: len(names)] for row in [names, *sample]]
        self.in_table = in_table
        self.settings: Mapping[str, str] = {}  # the loader's, such as {"text_column": "text"}, where they are known

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return DataError, (str(self),)

    def __str__(self) -> str:
        names, *sample = self.rows
        found = format_names(map(repr, filter(None, names)), 20)
        lines = [f"{self.problem} The columns found are: {found}. The first rows are:", preview(self.rows)]

        if self.in_table and len(names) == 1 < len(self.settings):
            lines.append('It has one column. If the other is in a second file, list both: {"train": [FIRST, SECOND]}.')
        elif self.in_table and _is_data(names, sample):
            numbered = [f"column_{place + 1}" for place in range(len(names))]
            name_of = {
                name: self.settings[key] for key, name in _likely_columns(self.settings, numbered, self.rows).items()
            }
            flag = as_flag("columns", [name_of.get(name, name) for name in numbered])
            lines.append(f"It seems to have no header. Name its columns in order, probably with: {flag}")
        elif likely := _likely_columns(self.settings, names, sample):
            flags = [
                as_flag(key, name) for key, name in likely.items() if name.casefold() != self.settings[key].casefold()
            ]
            lines.append(f"The likely settings are: {' '.join(flags)}")
        else:
            lines.append("Name yours in data_loader.args (text_column, input_column or another *_column key).")
        if self.in_table:
            lines.append("If the table has no header row, list the names of its columns in data_loader.args.columns.")
        return "\n".join(lines)


def preview(rows: Sample) -> str:
    cells = [[shorten(" ".join(str(value)[:200].split()), 40) for value in row[:8]] for row in rows[:3]]
    return "\n".join("  " + " | ".join(row) for row in cells)


def as_flag(key: str, value: object) -> str:
    """Return a loader's setting as text to paste into a command."""
    is_plain = isinstance(value, str) and re.fullmatch(r"(?!(true|false|null)$)[^\W\d][\w .-]*", value)
    if not is_plain:
        value = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return "--set " + shell.quote(f"data_loader.args.{key}={value}")


def _is_data(first_row: Sequence[str], sample: Sequence[Sequence[str]]) -> bool:
    """Unlike a header, it has a number, a sentence, or a value that comes again below it."""
    comes_again = any(value and value == other for row in sample for value, other in zip(first_row, row, strict=True))
    return comes_again or any(re.fullmatch(r"[-+]?[\d.,]+", value) or value.count(" ") >= 4 for value in first_row)


def _likely_columns(
    settings: Mapping[str, str], names: Sequence[str], sample: Sequence[Sequence[str]]
) -> dict[str, str]:
    """Return for each setting the column that most looks the part."""
    is_like_an_id = re.compile(r"(.*[_ .])?(id|idx|index|uid|guid)|unnamed.*|", re.IGNORECASE).fullmatch
    free = {name: [row[place] for row in sample] for place, name in enumerate(names) if not is_like_an_id(name)}
    likely = {}
    for key, wanted in settings.items():
        if match := nearest(wanted, free, 0.8):
            likely[key] = match
            del free[match]

    # Texts are the longest columns, taken in the file's order.
    text_keys = [key for key in settings if key not in likely and "label" not in key]
    longest = sorted(free, key=lambda name: -len("".join(free[name])))[: len(text_keys)]
    likely |= zip(text_keys, [name for name in free if name in longest], strict=False)

    # A label is called something like one, or has few distinct values, though more than one.
    def unlike_a_label(name: str) -> tuple[bool, float]:
        is_so_called = re.search("label|class|categor|target|sentiment|intent|topic|choices", name.lower())
        return not is_so_called, len(set(free[name])) - 1 or math.inf

    rest = sorted((name for name in free if name not in longest), key=unlike_a_label)
    return likely | dict(zip([key for key in settings if key not in likely], rest, strict=False))
