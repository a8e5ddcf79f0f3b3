"""Reading plain-text click logs and judgments, and gathering each query's rows."""

import contextlib
import math
import pickle
import sqlite3
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from data_loader.data_files import DataFiles
from data_loader.readers import Record, is_empty, read_records
from data_loader.text_loader import text_of
from utils.errors import ConfigError, DataError, shorten
from utils.files import WriteError
from utils.log import log
from utils.text.records import fold
from utils.types import JsonObject

MAX_RESULTS = 10_000  # in one list, which must fit in one micro-batch
MAX_GRADE = 20  # its gain is 2 ** grade

# The fields of a Result that a file holds.
TEXT_FIELDS = ("query_id", "query", "title", "abstract")
FILE_FIELDS = (*TEXT_FIELDS, "position", "click", "grade")

Columns = dict[str, str | None]  # the file's name for each of FILE_FIELDS

_BOOLEANS = {"true": 1.0, "false": 0.0}


class Result(NamedTuple):
    """One document, shown or judged for one query."""

    place: str  # its file and line, for messages
    row: int  # from 1, over all the files of a split
    query_id: str
    query: str
    title: str
    abstract: str
    position: int | None = None
    click: int | None = None
    grade: int | None = None

    def other_columns(self) -> JsonObject:
        """Return the columns of its row that ranking does not read, if they were kept."""
        return {}


class ResultWithColumns(Result):
    """For predictions, which get a copy of the row's other columns."""

    others: JsonObject

    def other_columns(self) -> JsonObject:
        return self.others


def whole_number(record: Record, column: str, lowest: int, highest: int) -> int:
    """Spreadsheets, pandas and NumPy may write 1 as 1.0, 1,0, 1e+00 or TRUE. 1,000 is not taken for one of those."""
    text = str(record[column])
    value = _parse_number(text)
    if value.is_integer() and lowest <= value <= highest:
        return int(value)
    expected = "0 or 1" if highest == 1 else f"a whole number from {lowest} to {highest}"
    raise DataError(f"{record.place}: {column!r} should be {expected}, but is {shorten(text)!r}.")


def _parse_number(text: str) -> float:
    """NaN if it is not one."""
    lowered = text.lower()
    if lowered in _BOOLEANS:
        return _BOOLEANS[lowered]
    try:
        return float(text.removesuffix(",0").removesuffix(",00"))
    except ValueError:
        return math.nan


def read_results(files: DataFiles, split: str, columns: Columns, labelled: bool = True) -> Iterator[Result]:
    """Training needs clicks, other splits clicks or grades, and prediction (not `labelled`) neither."""
    names = _columns_to_read(files, split, columns, labelled)

    may_be_empty = []
    for field, name in names.items():
        if field in ("title", "abstract") or not labelled:
            may_be_empty.append(name)
    # skip_empty must not drop a click for want of a grade, so an empty grade is let through and refused below.
    has_both_labels = "grade" in names and "click" in names
    if has_both_labels:
        may_be_empty.append(names["grade"])

    records = files.read(split, list(names.values()), may_be_empty)
    for row, record in enumerate(records, 1):
        if has_both_labels and is_empty(record[names["grade"]]):
            raise DataError(
                f"{record.place}: {names['grade']!r} is empty. "
                "Set data_loader.args.grade_column to null to use clicks alone."
            )
        yield _to_result(record, row, names)


def _to_result(record: Record, row: int, names: dict[str, str]) -> Result:
    """A field with no column in `names` is left empty."""

    def text(field: str) -> str:
        if field not in names:
            return ""
        return text_of(record, names[field])

    def number(field: str, lowest: int, highest: int) -> int | None:
        if field not in names:
            return None
        return whole_number(record, names[field], lowest, highest)

    result = Result(
        place=record.place,
        row=row,
        query_id=text("query_id"),
        query=text("query"),
        title=text("title"),
        abstract=text("abstract"),
        position=number("position", 1, MAX_RESULTS),
        click=number("click", 0, 1),
        grade=number("grade", 0, MAX_GRADE),
    )
    if not record.raw:
        return result
    shown = set(map(fold, record))
    with_columns = ResultWithColumns(*result)
    with_columns.others = {name: value for name, value in record.raw.items() if fold(name) not in shown}
    return with_columns


def _columns_to_read(files: DataFiles, split: str, columns: Columns, labelled: bool) -> dict[str, str]:
    """The column of each field that this split must supply. Which labels those are depends on what its files hold."""
    names = {field: name for field, name in columns.items() if name}
    if len(set(names.values())) < len(names):
        raise ConfigError("data_loader.args: two of the *_column keys name the same column.")

    def has(field: str) -> bool:
        if field not in names:
            return False
        name = names[field]
        if has_column(files, split, name, neighbours=[names["query"], names["title"]]):
            return True
        if name != field and split != "train":
            log.info("The %s data has no column %r (%s_column), so it goes without.", split, name, field)
        return False

    fields = ["query", "title", "abstract"]
    if labelled or has("query_id"):
        fields.append("query_id")

    if labelled:
        # With neither label in the files, one is still asked for, so that the reader reports it missing.
        reads_grades = has("grade") or "click" not in names
        reads_clicks = not reads_grades or has("click")
        if split == "train" and not reads_clicks:
            raise DataError(
                f"{files.paths(split)[0]} has grades but no column {columns['click']!r}, and training needs clicks. "
                "Set data_loader.args.click_column, or simulate some: python ranking_tools.py simulate --help"
            )
        if reads_grades:
            fields.append("grade")
        if reads_clicks:
            fields += ["click", "position"]

    return {field: names[field] for field in fields if field in names}


def has_column(files: DataFiles, split: str, name: str, neighbours: list[str]) -> bool:
    """Whether any file has that column. The `neighbours` tell its header from a title above it."""
    for path in files.paths(split):
        try:
            records = read_records(path, columns=[*neighbours, name], split=split, **files.options)
            return bool(next(records))
        except DataError as error:
            if f"there is no column {name!r}" not in str(error):
                raise
    return False


# Each query in order of first appearance, and whether any of its positions occurs twice.
_SELECT_QUERIES = """
    SELECT query, COUNT(position) > COUNT(DISTINCT position)
    FROM results GROUP BY query ORDER BY MIN(rowid)
"""
_SELECT_RESULTS = "SELECT result FROM results WHERE query = ? ORDER BY rowid"


def gather_lists(results: Iterable[Result]) -> Iterator[list[Result]]:
    """The rows that share an id and a query, wherever they stand. A temporary database does that on disk."""
    try:
        with contextlib.closing(sqlite3.connect("")) as database:
            database.execute("CREATE TABLE results (query, position, result)")
            database.executemany("INSERT INTO results VALUES (?, ?, ?)", map(_database_row, results))
            database.execute("CREATE INDEX by_query ON results (query)")

            for query, positions_repeat in database.execute(_SELECT_QUERIES):
                rows = database.execute(_SELECT_RESULTS, [query])
                query_results = (pickle.loads(pickled) for (pickled,) in rows)
                yield from _showings(query_results, positions_repeat)
    except sqlite3.OperationalError as error:
        raise WriteError(f"Could not sort the rows by query ({error}). Set TMPDIR to a folder with room.") from None


def by_row_number(predictions: Iterable[JsonObject]) -> Iterator[JsonObject]:
    """Undoes `gather_lists`, on disk too."""
    try:
        with contextlib.closing(sqlite3.connect("")) as database:
            database.execute("CREATE TABLE predictions (number INTEGER PRIMARY KEY, prediction)")
            numbered = ((row["row"], pickle.dumps(row)) for row in predictions)
            database.executemany("INSERT INTO predictions VALUES (?, ?)", numbered)
            for (pickled,) in database.execute("SELECT prediction FROM predictions ORDER BY number"):
                yield pickle.loads(pickled)
    except sqlite3.OperationalError as error:
        raise WriteError(f"Could not sort the predictions ({error}). Set TMPDIR to a folder with room.") from None


def _database_row(result: Result) -> tuple[str, int | None, bytes]:
    key = f"{result.query_id}\t{result.query}"
    return key, result.position, pickle.dumps(result)


def _showings(results: Iterable[Result], positions_repeat: bool) -> Iterator[list[Result]]:
    """In order of position. If positions repeat, the query was shown again each time they start over."""
    shown: list[Result] = []
    previous = 0
    for result in results:
        position = result.position or 0
        if positions_repeat and position <= previous:
            if position == previous and position > 1:  # 1 after 1 is fine: the first list held one document
                raise DataError(
                    f"{result.place}: position {position} comes twice running for {shorten(result.query)!r}, so its "
                    "showings cannot be told apart. Set data_loader.args.query_id_column to an id of each showing."
                )
            yield shown
            shown = []
        append_result(shown, result)
        previous = position
    yield sorted(shown, key=lambda result: result.position or 0)


def append_result(results: list[Result], result: Result) -> None:
    """Append, unless that would make the list longer than MAX_RESULTS."""
    if len(results) == MAX_RESULTS:
        raise DataError(f"{result.place}: the query {shorten(result.query)!r} has over {MAX_RESULTS:,} documents.")
    results.append(result)
