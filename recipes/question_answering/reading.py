"""Reading questions and their answers, from SQuAD's JSON or from plain rows."""

import ast
import contextlib
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from data_loader.data_files import Column, DataFiles, names_of
from data_loader.readers import Record, is_empty
from utils.errors import DataError, shorten
from utils.text.json_text import parse_json
from utils.text.records import cleaned, look_up, matching_key, select
from utils.types import Json, JsonObject

_NESTED = ("paragraphs", "qas")  # the lists in SQuAD's articles, and in its paragraphs
_IS_LIST_OR_OBJECT = re.compile(r"""\s*(\{\s*['"]|\[\s*[]{'"])""")
_NUMPY_ARRAY = re.compile(r"array\((\[.*?\])(?:,\s*dtype=\w+)?\)", re.DOTALL)  # as `datasets` writes one in a CSV


@dataclass
class Answer:
    text: str
    start: int  # in characters of the context
    is_guessed: bool = False  # whether the file gave no start, and the context has this text more than once


class QuestionFiles(DataFiles):
    """Gives a row for each question of SQuAD's JSON too. Every row keeps all its columns, in `raw`."""

    def records(self, path: Path, columns: Sequence[Column], **options: Json) -> Iterator[Record]:
        options |= {"keep_raw": True}
        names = names_of(columns)
        whole_rows = super().records(path, [], **options)
        first = _peek(whole_rows)
        if first and first.keys() & _NESTED:
            questions = _questions_in(itertools.chain([first], whole_rows), path)
            return select(questions, names, options.get("verbatim", ()), keep_raw=True)

        if "answers" in names and not matching_key("answers", first or {}):  # the column may be called "answer"
            singular = ["answer" if name == "answers" else name for name in names]
            rows = super().records(path, singular, **options | {"verbatim": [*options.get("verbatim", ()), "answer"]})
            if first := _peek(rows):
                return (row.with_values(row | {"answers": row["answer"]}) for row in itertools.chain([first], rows))
        return super().records(path, names, **options)


def _peek(rows: Iterator[Record]) -> Record | None:
    """Take the first row. If the file cannot be read in this way, the usual way will say what is wrong with it."""
    with contextlib.suppress(DataError):
        return next(rows)
    return None


def _questions_in(articles: Iterable[Record], path: Path) -> Iterator[Record]:
    """Yield each question, with the fields of its paragraph and its article."""

    def flatten(row: JsonObject, place: str) -> Iterator[JsonObject]:
        key = next((key for key in _NESTED if key in row), None)
        if key is None:
            yield row
            return
        if not isinstance(row[key], list) or not all(isinstance(item, dict) for item in row[key]):
            raise DataError(f"{place}: {key!r} should be a list of objects, but is {shorten(repr(row[key]))}.")
        outer = {name: value for name, value in row.items() if name != key}
        for item in row[key]:
            yield from flatten(outer | item, place)

    number = 0
    for article in articles:
        for row in flatten(dict(article.raw or article), article.place):
            number += 1
            label = f"question {row['id']!r}, number" if "id" in row else "question"
            yield cleaned(Record(row, path, number, label))
    if not number:
        raise DataError(f"{path} has no questions.")


def answers_of(record: Record, column: str, context: str) -> list[Answer]:
    """Return a row's answers, each checked against the context. A question that has no answer gives none."""
    whole = record.with_values(dict(record.raw or {}))
    pairs = _texts_and_starts(_parsed(record[column]), look_up(whole, "answer_start"), record.place)
    answers = [_locate(str(text), start, context, record.place) for text, start in pairs if not is_empty(text)]

    flag = str(look_up(whole, "is_impossible")).strip().lower()
    if flag in (("true", "1") if answers else ("false", "0")):
        raise DataError(f"{record.place}: is_impossible is {flag}, but the question has {len(answers)} answers.")
    is_absent = all(look_up(whole, name, missing=...) is ... for name in (column, "answer"))
    if is_absent and flag != "true":
        raise DataError(f"{record.place}: {column!r} is missing. For a question with no answer, give it as [].")
    return answers


def _parsed(value: Json) -> Json:
    """Return the list or the object that a table's cell holds in JSON or in Python's notation, or else the value."""
    if not isinstance(value, str) or not _IS_LIST_OR_OBJECT.match(value):
        return value
    with contextlib.suppress(ValueError):
        return parse_json(value)
    failures = ValueError, TypeError, SyntaxError, RecursionError, MemoryError
    with contextlib.suppress(*failures), warnings.catch_warnings(action="ignore"):  # about Python's escapes
        return ast.literal_eval(_NUMPY_ARRAY.sub(r"\1", value.strip()))
    return value


def _texts_and_starts(value: Json, start: Json, place: str) -> list[tuple[Json, Json]]:
    """Take a text, an object with text and answer_start, a list of either, or an object of two lists."""
    if isinstance(value, dict):
        if "text" not in value or ("answer_start" not in value and len(value) > 1):
            raise DataError(f"{place}: an answer should have text and answer_start, but is {shorten(repr(value))}.")
        return _texts_and_starts(value["text"], value.get("answer_start"), place)
    if not isinstance(value, list):
        return [(value, start)]
    starts = start if isinstance(start, list) else [start] * len(value)
    if len(starts) != len(value):
        raise DataError(f"{place}: there are {len(value)} answers, and {len(starts)} values of answer_start.")
    return [pair for item, own in zip(value, starts, strict=True) for pair in _texts_and_starts(item, own, place)]


def _locate(given: str, start: Json, context: str, place: str) -> Answer:
    """Return the answer without white space around it. With no `start`, it is where the context first has it."""
    text = given.strip()
    if is_empty(start) or start != start:  # pandas writes a missing number as NaN
        as_words = re.finditer(rf"(?<!\w){re.escape(text)}(?!\w)", context)
        found = list(as_words) or list(re.finditer(re.escape(text), context))
        if not found:
            raise DataError(f"{place}: the answer {shorten(text)!r} is not in the context. It must be a part of it.")
        return Answer(text, found[0].start(), is_guessed=len(found) > 1)

    digits = re.fullmatch(r"\s*([0-9]{1,12})(\.0*)?\s*", str(start))
    if not digits:
        raise DataError(f"{place}: answer_start should be a whole number from 0, but is {shorten(repr(start))}.")
    for position in (int(digits[1]) + given.index(text), int(digits[1])):
        if context.startswith(text, position):
            return Answer(text, position)
    raise DataError(
        f"{place}: the answer {shorten(text)!r} is not at its answer_start, {position}, where the context has "
        f"{shorten(context[position : position + len(text)])!r}. It counts characters from 0, in the context as the "
        "file has it. Correct it, or leave it out to have the text looked up."
    )
