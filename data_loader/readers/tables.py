"""Tables with a header row: finding the separator and the header, and making records of the rows."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from data_loader.readers.fields import QuoteError, Rows, split_rows
from data_loader.readers.records import Record, clean, fold, missing_column
from utils.errors import DataError, shorten
from utils.log import log
from utils.text_files import TextFile

_LOOK_AHEAD = 30  # rows searched for the header, and compared to choose the separator


def read_table(
    text: TextFile,
    usual: str,
    needed: Sequence[str],
    delimiter: str | None,
    quoting: str,
    skip_rows: int,
    keep_blank: bool,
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
    return records(text.path, split_rows(text, first, delimiter, quoting), needed, 0, "line", delimiter, keep_blank)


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


def _find_header(path: Path, rows: Rows, needed: Sequence[str], unit: str) -> tuple[int, list[str], int] | None:
    """Its line, names and number of fields. A title above it is passed over, if `needed` tells the two apart."""
    widest: tuple[int, list[str]] | None = None
    filled = ((number, fields) for number, fields in rows if _trimmed(fields))
    for seen, (number, fields) in enumerate(itertools.islice(filled, _LOOK_AHEAD)):
        names = _trimmed(fields)
        if _has_all(map(fold, names), needed):
            return number, names, len(fields)
        if widest is None or (seen < 5 and len(widest[1]) == 1 < len(names)):
            widest = number, list(filter(None, names))
    if widest:
        missing = next(name for name in needed if not _has_all(map(fold, widest[1]), [name]))
        raise missing_column(f"{path}, {unit} {widest[0]}", missing, widest[1])
    return None


def records(
    path: Path,
    rows: Rows,
    needed: Sequence[str],
    skip_rows: int,
    unit: str,
    delimiter: str = "",
    keep_blank: bool = False,
) -> Iterator[Record]:
    """Columns with no name are left out, and a short row has its last values empty."""
    rows = (row for row in rows if row[0] > skip_rows)
    if not (found := _find_header(path, rows, needed, unit)):
        return
    header_line, header, header_fields = found
    for name, count in Counter(filter(None, header)).items():
        if count > 1 and (not needed or _has_all(map(fold, needed), [name])):
            raise DataError(f"{path}, {unit} {header_line}: two columns are called {shorten(name)!r}. Rename one.")

    def too_many(number: int, count: int) -> DataError:
        return DataError(
            f"{path}, {unit} {number}: too many fields, {count} where the header on {unit} {header_line} has "
            f"{len(header)}. Put quotes around a text that holds the separator, or name the extra column. If that is "
            "a title and not the header, set data_loader.args.skip_rows; the separator is set by delimiter."
        )

    # An empty last column hides a stray separator. It shows as one row having an empty field more than the others.
    may_hide = delimiter and not _has_all(map(fold, needed), header[-1:])
    longer, some_exact = None, False
    for number, fields in rows:
        values = _trimmed(fields)
        if not values and not (keep_blank and len(header) == 1 == len(fields)):
            continue
        if len(values) > len(header):
            raise too_many(number, len(values))
        some_exact |= len(fields) == header_fields
        if may_hide and len(fields) > header_fields and len(values) == len(header):
            longer = longer or (number, len(header) + len(fields) - header_fields)
        if longer and some_exact:
            raise too_many(*longer)
        if values == header and len(header) > 1:  # files joined end to end
            log.warning("%s, %s %d: the header is repeated here, and is skipped.", path, unit, number)
            continue
        pairs = itertools.zip_longest(header, values, fillvalue="")
        yield Record({name: value for name, value in pairs if name}, path, number, unit, delimiter)


def _trimmed(fields: list[str]) -> list[str]:
    values = list(map(clean, fields))
    while values and not values[-1]:
        values.pop()
    return values
