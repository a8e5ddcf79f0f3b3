"""Reading pairs of texts, and the corpus that they are searched in."""

import ast
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from data_loader import labels
from data_loader.data_files import Column, DataFiles, names_of
from data_loader.readers import Record, is_empty
from data_loader.text_loader import text_of, texts_of
from utils.errors import DataError, shorten
from utils.text.records import clean, cleaned, fold, look_up

_NEGATIVE = re.compile(r"(hard.?)?neg(ative)?s?(.?\d+)?")  # negative, negatives, negative_1, hard_negative, neg
_SCORES = ("score", "label", "similarity", "relevance", "relevant")
_QUOTED = re.compile(r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\"""")
_WRITTEN_LIST = re.compile(rf"\[(?! [^,]*$)\s*(?:(?:{_QUOTED.pattern})[\s,]*)*\]")  # not a shell's [ "$name" ]


@dataclass
class Pair:
    record: Record
    query: str
    positive: str
    negatives: list[str] = field(default_factory=list)
    also_relevant: list[str] = field(default_factory=list)  # the corpus's texts that its `relevant` column names
    score: float | None = None


@dataclass
class Corpus:
    texts: list[str] = field(default_factory=list)
    by_id: dict[str, str] = field(default_factory=dict)


def read_corpus(files: DataFiles) -> Corpus:
    """Return the documents of data_files.corpus, which has `text` and perhaps `id`, or BEIR's `_id`."""
    corpus = Corpus()
    for path in files.paths("corpus"):
        for record in files.filled(files.records(path, ["text"], split_column=None, keep_raw=True), ["text"]):
            text = text_of(record, "text")
            corpus.texts.append(text)
            row = _whole_row(record)
            name = look_up(row, "id", missing=look_up(row, "_id"))
            if not is_empty(name) and corpus.by_id.setdefault(labels.label_name(name, record), text) != text:
                raise DataError(f"{record.place}: the id {shorten(str(name))!r} is that of another text too.")
    return corpus


@dataclass
class PairReader:
    """`negative` and `score` are None to go by the file's own names, and `score` is False to read none."""

    files: DataFiles
    corpus: Corpus
    query: str
    positive: str
    negative: Column | None
    score: str | Literal[False] | None

    def read(self, split: str, other_columns: Sequence[str]) -> list[Pair]:
        """Return a pair for each positive of each row."""
        negatives = names_of([self.negative] if self.negative else [])
        columns = [self.query, self.positive, *([self.score] if self.score else []), *other_columns]
        records = list(self.files.read(split, [*columns, *negatives], may_be_empty=negatives))
        if self.score:
            scored = zip(records, labels.numbers(records, self.score), strict=True)
            return [
                Pair(record, text_of(record, self.query), text_of(record, self.positive), score=score)
                for record, score in scored
            ]

        pairs = []
        named = set(map(fold, columns))
        if self.corpus.texts:  # whose ids that column then holds
            named.add("relevant")
        for record in records:
            # Any row may have the optional columns, even if the first has not.
            row = _whole_row(record)
            others = [name for name in row if fold(name) not in named]
            if self.score is None:
                _refuse_scores(row, others)
            if self.negative is None:
                hard = _texts_in(row, [name for name in others if _NEGATIVE.fullmatch(fold(name))])
            else:
                hard = _texts_in(record, negatives)
            positives = _texts_in(record, [self.positive])
            if not positives:
                raise DataError(f"{record.place}: {self.positive!r} is an empty list.")
            relevant = self._relevant(row)
            for positive in positives:
                own = record.with_values(record | {self.positive: positive})  # as group_column may name that column
                pairs.append(Pair(own, text_of(record, self.query), positive, hard, relevant))
        return pairs

    def _relevant(self, row: Record) -> list[str]:
        if not self.corpus.texts:
            return []
        ids = labels.label_list(row.with_values({"ids": look_up(row, "relevant")}), "ids", ",")
        for name in set(ids) - self.corpus.by_id.keys():
            raise DataError(f"{row.place}: 'relevant' has the id {shorten(name)!r}, and data_files.corpus has not.")
        return [self.corpus.by_id[name] for name in ids]


def _whole_row(record: Record) -> Record:
    return cleaned(record.with_values(dict(record.raw or {})))


def _refuse_scores(row: Record, columns: Sequence[str]) -> None:
    """A pair that is marked as unlike would be trained to be alike."""
    for name in columns:
        if fold(name) in _SCORES and re.fullmatch(r"[-+]?[\d.,]+|true|false", str(row[name]).lower()):
            raise DataError(
                f"{row.place}: {name!r} may say how alike the two texts are. To train on that, set "
                f"data_loader.args.score_column to {name!r}. If every pair is a match, set it to false."
            )


def _texts_in(record: Record, columns: Sequence[str]) -> list[str]:
    """Return the texts of these columns. Each may hold a list, or one that is written out, as in a table's cell."""
    values = {name: record[name] for name in columns}
    for name, value in values.items():
        if isinstance(value, str) and _WRITTEN_LIST.fullmatch(value):
            values[name] = [clean(_unquoted(item, record)) for item in _QUOTED.findall(value)]
    return texts_of(record.with_values(values), columns)


def _unquoted(item: str, record: Record) -> str:
    """Return the text of a string as JSON or Python writes it."""
    try:
        return json.loads(item) if item[0] == '"' and "\\x" not in item else ast.literal_eval(item)
    except (ValueError, SyntaxError):
        raise DataError(f"{record.place}: {shorten(item)} has a backslash that is no escape. Write it twice.") from None
