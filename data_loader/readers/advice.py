"""When a column is missing: showing the file's first rows, and working out the settings that would read it."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence

from utils import shell
from utils.errors import DataError, listing, nearest, shorten

SAMPLE_ROWS = 30  # looked at to tell what each column holds

Sample = Sequence[Sequence[object]]  # the first rows, each with a value for every column

_LIKE_AN_ID = re.compile(r"(.*[_ .])?(id|idx|index|uid|guid)|unnamed.*", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
_TARGET_NAMES = re.compile(r"output|answer|response|completion|summary|reference|ref|tgt", re.IGNORECASE)
_LABEL_NAMES = re.compile(r"label|class|categor|target|sentiment|intent|topic|choices", re.IGNORECASE)


class MissingColumn(DataError):
    """`names` are the file's columns. In a table they are its first row, which may be data rather than a header."""

    def __init__(self, place: str, name: str, names: Sequence[str], sample: Sample = (), in_table: bool = False):
        self.place = place
        self.name = name
        self.names = list(names)
        self.sample = [[*map(str, row), *[""] * len(names)][: len(names)] for row in sample]
        self.in_table = in_table
        self.settings: Mapping[str, str] = {}  # the loader's, such as {"text_column": "text"}, where they are known

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return DataError, (str(self),)

    def __str__(self) -> str:
        named = [repr(name) for name in self.names if name]
        lines = [f"{self.place}: there is no column {self.name!r}. The columns found are: {listing(named, 20)}."]
        if self.sample:
            lines += ["The first rows are:", *preview([self.names, *self.sample[:2]])]
        settings = self.settings or {f"{self.name}_column": self.name}

        if self.in_table and len(self.names) == 1 < len(settings):
            lines.append('It has one column. If the other is in a second file, list both: {"train": [FIRST, SECOND]}.')
            return "\n".join(lines)
        if self.in_table and _is_data(self.names, self.sample):
            lines.append(no_header_advice([self.names, *self.sample], settings))
            return "\n".join(lines)
        missing = {key: name for key, name in settings.items() if not nearest(name, self.names, 1.0)}
        free = [name for name in self.names if name and not nearest(name, settings.values(), 1.0)]
        values = {name: [row[self.names.index(name)] for row in self.sample] for name in free}
        likely = _likely_columns(missing, values)
        if likely and self.settings:
            flags = [as_flag(key, _with_its_like(key, name, values)) for key, name in likely.items()]
            lines.append(f"The likely settings are: {' '.join(flags)}")
        else:
            lines.append("Name yours in data_loader.args (text_column, input_column or another *_column key).")
        if self.in_table:
            lines.append("If the table has no header row, list the names of its columns in data_loader.args.columns.")
        return "\n".join(lines)


class NoHeader(MissingColumn):
    """JSON rows that are lists."""

    def __init__(self, place: str, rows: Sample) -> None:
        super().__init__(place, "", [str(value) for value in rows[0]], rows[1:])

    def __str__(self) -> str:
        rows = [self.names, *self.sample]
        settings = self.settings or {"text_column": "text", "label_column": "label"}
        problem = f"{self.place}: expected a JSON object, found a list. The first rows are:"
        return "\n".join([problem, *preview(rows[:3]), no_header_advice(rows, settings)])


def preview(rows: Sample) -> Iterator[str]:
    for row in rows:
        cells = [shorten(" ".join(str(value)[:200].split()), 40) for value in row[:8]]
        yield "  " + " | ".join(cells)


def as_flag(key: str, value: object) -> str:
    """To paste into a command."""
    is_plain = isinstance(value, str) and re.fullmatch(r"[^\W\d][\w .-]*", value)
    if not is_plain or value in ("true", "false", "null"):
        value = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return "--set " + shell.quote(f"data_loader.args.{key}={value}")


def no_header_advice(rows: Sequence[Sequence[str]], settings: Mapping[str, str]) -> str:
    values = {f"column_{place + 1}": [row[place] for row in rows] for place in range(len(rows[0]))}
    name_of = {column: settings[key] for key, column in _likely_columns(settings, values).items()}
    names = [name_of.get(column, column) for column in values]
    return f"It seems to have no header. Name its columns in order, probably with: {as_flag('columns', names)}"


def _with_its_like(key: str, name: str, values: Mapping[str, Sequence[str]]) -> str | list[str]:
    """Some columns come in sets: one of 0 and 1 for each label, and an instruction with its input."""
    flags = [other for other in values if set(values[other]) <= {"0", "1"}]
    if key == "label_column" and name in flags and len(flags) > 1 and not _LABEL_NAMES.search(name):
        return flags
    if key == "input_column" and {"instruction", "input"} <= values.keys():
        return ["instruction", "input"]
    return name


def _is_data(first_row: Sequence[str], sample: Sequence[Sequence[str]]) -> bool:
    """Unlike a header, it has a number, a sentence, or a value that comes again below it."""
    for place, value in enumerate(first_row):
        comes_again = value and any(row[place] == value for row in sample)
        if comes_again or _NUMBER.fullmatch(value) or value.count(" ") >= 4:
            return True
    return False


def _likely_columns(settings: Mapping[str, str], values: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """For each setting, the column among `values` that most looks the part."""
    free = [name for name in values if not _LIKE_AN_ID.fullmatch(name)]
    likely = {}
    for key, wanted in settings.items():
        usual = [name for name in free if "target" in key and _TARGET_NAMES.fullmatch(name)]
        if match := nearest(wanted, free, 0.8) or next(iter(usual), None):
            likely[key] = match
            free.remove(match)

    # Texts are the longest columns, taken in the file's order.
    text_keys = [key for key in settings if key not in likely and "label" not in key]
    longest = sorted(free, key=lambda name: -sum(map(len, values[name])))[: len(text_keys)]
    likely |= zip(text_keys, [name for name in free if name in longest], strict=False)

    # A label is called something like one, or has few distinct values, though more than one.
    def unlike_a_label(name: str) -> tuple[bool, bool, int]:
        distinct = len(set(values[name]))
        return not _LABEL_NAMES.search(name), distinct == 1 and len(values[name]) == SAMPLE_ROWS, distinct

    rest = sorted((name for name in free if name not in longest), key=unlike_a_label)
    likely |= zip([key for key in settings if key not in likely and "label" in key], rest, strict=False)
    return {key: likely[key] for key in settings if key in likely}
