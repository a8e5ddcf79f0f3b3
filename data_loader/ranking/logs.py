"""Reading plain-text click logs and judgments, and gathering each query's rows."""

import contextlib
import pickle
import sqlite3
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from data_loader.readers import Record, is_empty, read_records
from data_loader.text_loader import DataFiles, text_of
from utils.errors import ConfigError, DataError, shorten
from utils.files import WriteError
from utils.log import log

MAX_RESULTS = 10_000  # in one list, which must fit in one micro-batch
MAX_GRADE = 20  # its gain is 2 ** grade

Columns = dict[str, str | None]  # the file's name for each of query_id, query, title, abstract, position, click, grade


class Result(NamedTuple):
    """One document, shown or judged for one query."""

    place: str
    row: int  # from 1, over all the files of a split
    query_id: str
    query: str
    title: str
    abstract: str
    position: int | None = None
    click: int | None = None
    grade: int | None = None


def whole_number(record: Record, column: str, lowest: int, highest: int) -> int:
    """Spreadsheets, pandas and NumPy may write 1 as 1.0, 1,0, 1e+00 or TRUE. 1,000 is not taken for one of those."""
    text = str(record[column])
    with contextlib.suppress(ValueError):
        value = float({"true": 1, "false": 0}.get(text.lower(), text.removesuffix(",0").removesuffix(",00")))
        if value.is_integer() and lowest <= value <= highest:
            return int(value)
    expected = "0 or 1" if highest == 1 else f"a whole number from {lowest} to {highest}"
    raise DataError(f"{record.place}: {column!r} should be {expected}, but is {shorten(text)!r}.")


def read_results(files: DataFiles, split: str, columns: Columns, labelled: bool = True) -> Iterator[Result]:
    """Training needs clicks, other splits clicks or grades, and prediction (not `labelled`) neither."""
    names = {field: name for field, name in columns.items() if name}
    if len(set(names.values())) < len(names):
        raise ConfigError("data_loader.args: two of the *_column keys name the same column.")

    def has(field: str) -> bool:
        found = field in names and _has_column(files, split, [names["query"], names["title"], names[field]])
        if not found and names.get(field, field) != field and split != "train":
            log.warning("The %s data has no column %r (%s_column), so it goes without.", split, names[field], field)
        return found

    fields = ["query", "title", "abstract", *["query_id"] * (labelled or has("query_id"))]
    if labelled:
        graded = has("grade") or "click" not in names
        if graded and split == "train" and not has("click"):
            raise DataError(
                f"{files.paths(split)[0]} has grades but no column {columns['click']!r}, and training needs clicks. "
                "Set data_loader.args.click_column, or simulate some: python ranking_tools.py simulate --help"
            )
        fields += ["grade"] * graded + ["click", "position"] * (not graded or has("click"))
    names = {field: names[field] for field in fields if field in names}
    limits = {"position": (1, MAX_RESULTS), "click": (0, 1), "grade": (0, MAX_GRADE)}
    optional = [name for field, name in names.items() if field in ("title", "abstract") or not labelled]
    both = [names["grade"]] if {"grade", "click"} <= names.keys() else []  # skip_empty must not drop a row's click
    for row, record in enumerate(files.read(split, list(names.values()), optional + both), 1):
        if both and is_empty(record[both[0]]):
            raise DataError(
                f"{record.place}: {both[0]!r} is empty. Set data_loader.args.grade_column to null to use clicks alone."
            )
        texts = (text_of(record, names[field]) if field in names else "" for field in Result._fields[2:6])
        numbers = (whole_number(record, names[field], *limits[field]) if field in names else None for field in limits)
        yield Result._make((record.place, row, *texts, *numbers))


def _has_column(files: DataFiles, split: str, columns: list[str]) -> bool:
    """Whether any file has the last of `columns`. The others tell its header from a title above it."""
    for path in files.paths(split):
        try:
            return bool(next(read_records(path, columns=columns, split=split, **files.options)))
        except DataError as error:
            if f"there is no column {columns[-1]!r}" not in str(error):
                raise
    return False


def gather_lists(results: Iterable[Result]) -> Iterator[list[Result]]:
    """The rows that share an id and a query, wherever they stand. A temporary database does that on disk."""
    rows = ((f"{result.query_id}\t{result.query}", result.position, pickle.dumps(result)) for result in results)
    try:
        with contextlib.closing(sqlite3.connect("")) as database:
            database.execute("CREATE TABLE results (query, position, result)")
            database.executemany("INSERT INTO results VALUES (?, ?, ?)", rows)
            database.execute("CREATE INDEX by_query ON results (query)")
            queries = "SELECT query, COUNT(position) > COUNT(DISTINCT position) FROM results GROUP BY query"
            for query, repeated in database.execute(f"{queries} ORDER BY MIN(rowid)"):
                found = database.execute("SELECT result FROM results WHERE query = ? ORDER BY rowid", [query])
                yield from _showings((pickle.loads(result) for (result,) in found), repeated)
    except sqlite3.OperationalError as error:
        raise WriteError(f"Could not sort the rows by query ({error}). Set TMPDIR to a folder with room.") from None


def _showings(results: Iterable[Result], repeated: bool) -> Iterator[list[Result]]:
    """In order of position. If positions are `repeated`, the query was shown again each time they start over."""
    shown: list[Result] = []
    for result in results:
        position, before = result.position or 0, (shown[-1].position or 0) if shown else 0
        if repeated and position == before > 1:
            raise DataError(
                f"{result.place}: position {position} comes twice running for {shorten(result.query)!r}, so its "
                "showings cannot be told apart. Set data_loader.args.query_id_column to an id of each showing."
            )
        if repeated and position <= before:
            yield shown
            shown = []
        append_result(shown, result)
    yield sorted(shown, key=lambda result: result.position or 0)


def append_result(results: list[Result], result: Result) -> None:
    if len(results) == MAX_RESULTS:
        raise DataError(f"{result.place}: the query {shorten(result.query)!r} has over {MAX_RESULTS:,} documents.")
    results.append(result)
