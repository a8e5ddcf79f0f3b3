"""When a column is missing: working out the settings that are likely to read the file."""

import itertools
import json
import math
import re
from collections.abc import Mapping

from utils import shell
from utils.errors import DataError, nearest
from utils.text.missing_column import MissingColumn


def with_advice(error: MissingColumn, settings: Mapping[str, str]) -> DataError:
    """Add the settings that are likely to read the file. `settings` are the loader's, as in {"text_column": "text"}."""
    columns = [list(map(str, column)) for column in itertools.zip_longest(*error.rows, fillvalue="")]
    likely = _likely_columns(settings, columns)

    # Unlike a header, a row of data has a number, a sentence, or a value that comes again below it.
    is_data = any(top in below or re.fullmatch(r"[-+]?[\d.,]+|(\S+ ){4}.*", top) for top, *below in columns if top)
    if error.in_table and len(columns) == 1 < len(settings):
        advice = 'It has one column. If the other is in a second file, list both: {"train": [FIRST, SECOND]}.'
    elif error.in_table and is_data:
        name_at = {place: settings[key] for key, place in likely.items()}
        names = [name_at.get(place, f"column_{place + 1}") for place in range(len(columns))]
        advice = f"It seems to have no header. Name its columns in order, probably with: {as_flag('columns', names)}"
    else:
        flags = " ".join(as_flag(key, columns[place][0]) for key, place in likely.items())
        advice = f"The likely settings are: {flags or 'not known'}"
    return DataError(f"{error}\n{advice}")


def _likely_columns(settings: Mapping[str, str], columns: list[list[str]]) -> dict[str, int]:
    """Return for each setting the place of the column that most looks the part. Each starts with its name."""
    is_like_an_id = re.compile(r"(.*[_ .])?(id|idx|index|uid|guid)|unnamed.*|", re.IGNORECASE).fullmatch
    free = [place for place, column in enumerate(columns) if not is_like_an_id(column[0])]

    # A label has few distinct values, though more than one. Texts are the longest columns, taken in the file's order.
    likely = {}
    text_keys = [key for key in settings if "label" not in key]
    longest = sorted(free, key=lambda place: -len("".join(columns[place][1:])))[: len(text_keys)]
    for key in settings.keys() - text_keys:
        for place in sorted(set(free) - set(longest), key=lambda place: len(set(columns[place][1:])) - 1 or math.inf)[
            :1
        ]:
            likely[key] = place
    likely |= zip(text_keys, sorted(longest), strict=False)

    # A name that is nearly the one wanted says more than all that.
    for key, wanted in settings.items():
        if match := nearest(wanted, [columns[place][0] for place in free], 0.7):
            likely[key] = [column[0] for column in columns].index(match)
    return {key: likely[key] for key in settings if key in likely}


def as_flag(key: str, value: object) -> str:
    """Return a loader's setting as text to paste into a command."""
    is_plain = isinstance(value, str) and re.fullmatch(r"(?!(true|false|null)$)[^\W\d][\w .-]*", value)
    if not is_plain:
        value = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return "--set " + shell.quote(f"data_loader.args.{key}={value}")
