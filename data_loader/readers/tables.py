"""Tables with a header row: finding the separator and the header, and making records of the rows."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from data_loader.readers.fields import QuoteError, split_rows
from data_loader.readers.records import Record, clean, fold, is_empty, missing_column
from utils.errors import DataError, shorten
from utils.log import log
from utils.text_files import TextFile

_LOOK_AHEAD = 30  # rows searched for the header, and compared to choose the separator


def read_table(
    text: TextFile, usual: str, needed: Sequence[str], delimiter: str | None, quoting: str, skip_rows: int
) -> Iterator[Record]:
    first = skip_rows + 1
    if declared := re.match(r'"?sep=(.)"?[,;\t]*[\r\n]', text.head, re.IGNORECASE):  # Excel's own hint
        delimiter, first = delimiter or declared[1], first + 1
    delimiter = "\t" if delimiter in ("tab", "\\t") else delimiter
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise DataError(f"data_loader.args.delimiter: expected one character, such as ';', got {delimiter!r}.")
    options = [delimiter] if delimiter else list(dict.fromkeys([usual, "\t", ";", ",", "|"]))
    _, first, delimiter = max((_fit(text, first, option, needed) for option in options), key=lambda fit: fit[0])
    if quoting == "auto" and delimiter != "\t":
        quoting = "csv"
    return records(text.path, split_rows(text, first, delimiter, quoting), needed, 0, "line", delimiter)


def _fit(text: TextFile, first: int, delimiter: str, needed: Sequence[str]) -> tuple[tuple[int, ...], int, str]:
    """How well `delimiter` explains the first rows, and the line of the header under it."""
    sample: list[tuple[int, list[str], int]] = []
    try:
        rows = (row for row in split_rows(text, first, delimiter, "csv") if any(map(str.strip, row[1])))
        for number, fields in itertools.islice(rows, _LOOK_AHEAD):
            sample.append((number, [fold(field[:200]) for field in fields[:10_000]], len(fields)))
    except QuoteError:
        pass
    at = next((i for i, (_, names, _) in enumerate(sample) if needed and _has_all(names, needed)), None)
    if not sample:
        return (0,), first, delimiter
    line, _, width = sample[at or 0]
    agreeing = sum(size == width for _, _, size in sample[at or 0 :])
    # Under a title, the rows that follow still show which separator they use.
    usual_width, usual = Counter(size for _, _, size in sample).most_common(1)[0]
    is_table = at is None and usual_width > 1 and 2 * usual > len(sample)
    return (1, at is not None, -(at or 0), width > 1, is_table, agreeing), line, delimiter


def _has_all(names: Iterable[str], needed: Sequence[str]) -> bool:
    return set(map(fold, needed)) <= set(names)


def records(
    path: Path,
    rows: Iterator[tuple[int, list[Any]]],
    needed: Sequence[str],
    skip_rows: int,
    unit: str,
    delimiter: str = "",
) -> Iterator[Record]:
    """Columns with no name are left out, and a short row has its last values empty."""
    filled = ((number, values) for number, fields in rows if number > skip_rows and (values := _trimmed(fields)))
    start = list(itertools.islice(filled, 1))
    # A title above the header is passed over, when the header can be known by its columns.
    while start and not _has_all((fold(str(value)) for value in start[-1][1]), needed):
        if len(start) == _LOOK_AHEAD or not (row := next(filled, None)):
            number, names = max(start[:5], key=lambda row: len(row[1]))
            found = [str(name) for name in names if name != ""]
            missing = next(name for name in needed if not _has_all(map(fold, found), [name]))
            raise missing_column(f"{path}, {unit} {number}", missing, found)
        start = [*start[:5], *[(0, [])] * (len(start) - 5), row]  # only the first few can be named in the message
    if not start:
        return
    header_line, header = start[-1][0], [str(name) for name in start[-1][1]]
    seen: set[str] = set()
    for name in filter(None, header):
        if name in seen and (not needed or fold(name) in map(fold, needed)):
            raise DataError(f"{path}, {unit} {header_line}: two columns are called {shorten(name)!r}. Rename one.")
        seen.add(name)
    for number, values in filled:
        if len(values) > len(header):
            raise DataError(
                f"{path}, {unit} {number}: too many fields, {len(values)} where the header on {unit} {header_line} "
                f"has {len(header)}. Put quotes around a text that holds the separator, or name the extra column. If "
                "that is a title and not the header, set data_loader.args.skip_rows; the separator is set by delimiter."
            )
        if values == header and len(header) > 1:  # files joined end to end
            log.warning("%s, %s %d: the header is repeated here, and is skipped.", path, unit, number)
            continue
        pairs = itertools.zip_longest(header, values, fillvalue="")
        yield Record({name: value for name, value in pairs if name}, path, number, unit, delimiter)


def _trimmed(fields: list[Any]) -> list[Any]:
    values = [clean(field) if isinstance(field, str) else "" if field is None else field for field in fields]
    while values and is_empty(values[-1]):
        values.pop()
    return values
