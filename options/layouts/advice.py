"""When a column is missing: working out the settings that are likely to read the file."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence

from utils import shell
from utils.errors import DataError, nearest
from utils.text.missing_column import SAMPLE_ROWS, MissingColumn

_ID_NAME = re.compile(r"(.*[_ .])?(id|idx|index|uid|guid)|unnamed.*", re.IGNORECASE)
_TARGET_NAME = re.compile(r"output|answer|response|completion|summary|reference|ref|tgt", re.IGNORECASE)
_LABEL_NAME = re.compile(r"label|class|categor|target|sentiment|intent|topic|choices", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")

Columns = Mapping[str, Sequence[str]]  # the first values of each, by name


def with_advice(error: MissingColumn, settings: Mapping[str, str]) -> DataError:
    """Add the settings that are likely to read the file. `settings` are the loader's, like {"text_column": "text"}."""
    columns = [list(map(str, column)) for column in itertools.zip_longest(*error.rows, fillvalue="")]
    if error.in_table and len(columns) == 1 < len(settings):
        advice = 'It has one column. If the other is in a second file, list both: {"train": [FIRST, SECOND]}.'
    elif error.in_table and any(map(_starts_with_data, columns)):
        advice = _advice_on_header(settings, columns)
    else:
        advice = _advice_on_names(settings, {name: values for name, *values in columns if name})
    return DataError(f"{error}\n{advice}".rstrip())


def _starts_with_data(column: Sequence[str]) -> bool:
    """Unlike a name, a value may be a number or a sentence, or come again further down."""
    top = column[0]
    return bool(top and (top in column[1:] or _NUMBER.fullmatch(top) or top.count(" ") >= 4))


def _advice_on_header(settings: Mapping[str, str], columns: Sequence[Sequence[str]]) -> str:
    numbered = {f"column_{number}": column for number, column in enumerate(columns, 1)}
    name_of = {column: settings[key] for key, column in _likely_columns(settings, numbered).items()}
    names = [name_of.get(column, column) for column in numbered]
    return f"It seems to have no header. Name its columns in order, probably with: {as_flag('columns', names)}"


def _advice_on_names(settings: Mapping[str, str], columns: Columns) -> str:
    missing = {key: name for key, name in settings.items() if not nearest(name, columns, 1.0)}
    unused = {name: values for name, values in columns.items() if not nearest(name, settings.values(), 1.0)}
    flags = [as_flag(key, _with_related(key, name, unused)) for key, name in _likely_columns(missing, unused).items()]
    return f"The likely settings are: {' '.join(flags)}" if flags else ""


def _likely_columns(settings: Mapping[str, str], columns: Columns) -> dict[str, str]:
    """Return for each setting the column that most looks the part."""
    free = [name for name in columns if not _ID_NAME.fullmatch(name)]
    likely = {}
    for key, wanted in settings.items():
        usual = [name for name in free if "target" in key and _TARGET_NAME.fullmatch(name)]
        if match := nearest(wanted, free, 0.8) or next(iter(usual), None):
            likely[key] = match
            free.remove(match)

    # Texts are the longest columns, taken in the file's order.
    text_keys = [key for key in settings if key not in likely and "label" not in key]
    longest = sorted(free, key=lambda name: -sum(map(len, columns[name])))[: len(text_keys)]
    likely |= zip(text_keys, [name for name in free if name in longest], strict=False)

    # A label is called something like one, or has few distinct values, though more than one.
    def unlike_a_label(name: str) -> tuple[bool, bool, int]:
        distinct = len(set(columns[name]))
        return not _LABEL_NAME.search(name), distinct == 1 and len(columns[name]) >= SAMPLE_ROWS, distinct

    rest = sorted((name for name in free if name not in longest), key=unlike_a_label)
    likely |= zip([key for key in settings if key not in likely and "label" in key], rest, strict=False)
    return {key: likely[key] for key in settings if key in likely}


def _with_related(key: str, name: str, columns: Columns) -> str | list[str]:
    """Return `name`, or the set that it is part of: a 0/1 column for each label, or an instruction and its input."""
    flags = [other for other in columns if set(columns[other]) <= {"0", "1"}]
    if key == "label_column" and name in flags and len(flags) > 1 and not _LABEL_NAME.search(name):
        return flags
    if key == "input_column" and {"instruction", "input"} <= columns.keys():
        return ["instruction", "input"]
    return name


def as_flag(key: str, value: object) -> str:
    """Return a loader's setting as text to paste into a command."""
    is_plain = isinstance(value, str) and re.fullmatch(r"(?!(true|false|null)$)[^\W\d][\w .-]*", value)
    if not is_plain:
        value = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return "--set " + shell.quote(f"data_loader.args.{key}={value}")
