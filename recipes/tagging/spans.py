"""Raw text with character spans, as doccano, Label Studio, Prodigy and spaCy write them."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from data_loader.readers import Record
from recipes.tagging.schemes import Entity, tags_of
from recipes.tagging.sentences import Sentence
from utils.errors import DataError, shorten
from utils.log import log
from utils.text.records import clean
from utils.types import Json, JsonObject

# What the tools call each part of a span.
_START_KEYS = ("start", "start_offset", "begin")
_END_KEYS = ("end", "end_offset")
_LABEL_KEYS = ("label", "labels", "type", "tag", "entity_group", "entity")


class Span(NamedTuple):
    """The characters text[start:end]."""

    start: int
    end: int
    label: str

    def __str__(self) -> str:
        return f"{self.start}-{self.end} ({shorten(self.label)})"


def annotated_records(records: Iterable[Record], span_column: str) -> Iterator[Record]:
    """The rows of a JSON export, without those that were passed over, which would be learnt as having no entities."""
    left_out = []
    for record in records:
        is_declined = record.get("answer") in ("reject", "ignore")  # Prodigy
        is_unfinished = "data" in record and _is_unfinished(record.get("annotations"))  # Label Studio
        if is_declined or is_unfinished:
            left_out.append(record.place)
            continue
        record.setdefault(span_column, None)  # some tools leave out the key where a text has no spans
        yield record
    if left_out:
        log.warning(
            "%d rows were rejected or never annotated, and are left out. The first is at %s.",
            len(left_out),
            left_out[0],
        )


def _is_unfinished(annotations: Json) -> bool:
    if not isinstance(annotations, list):
        return False
    return not annotations or (isinstance(annotations[-1], dict) and bool(annotations[-1].get("was_cancelled")))


def checked_spans(values: list[Json], text: str, record: Record) -> list[Span]:
    """A row's spans in order. One that is given twice counts once."""
    spans = sorted({_checked_span(value, text, record) for value in _without_label_studio_wrapping(values)})
    for before, after in itertools.pairwise(spans):
        if after.start < before.end:
            raise DataError(
                f"{record.place}: the spans {before} and {after} overlap. A word can have one tag, so remove one."
            )
    return spans


def _without_label_studio_wrapping(values: list[Json]) -> list[Json]:
    """Its full export has a list of annotations, each with its spans under "result". The last annotation counts."""
    last = values[-1] if values else None
    if not isinstance(last, dict) or not isinstance(last.get("result"), list):
        return values
    results = [result for result in last["result"] if isinstance(result, dict)]
    return [result.get("value") for result in results if result.get("type") == "labels"]


def _checked_span(value: Json, text: str, record: Record) -> Span:
    span = _parse_span(value)
    if span is None:
        raise DataError(
            f'{record.place}: a span should be [start, end, label] or {{"start": 0, "end": 5, "label": "place"}}, '
            f"not {shorten(repr(value))}."
        )
    if span.start < 0 or span.end > len(text):
        raise DataError(f"{record.place}: the span {span} lies outside its text, which has {len(text)} characters.")
    covered = text[span.start : span.end]
    if not covered.strip():
        raise DataError(f"{record.place}: the span {span} covers no text. Its end is one past its last character.")

    # A span that quotes its text shows whether the tool counted as Python does.
    quoted = value.get("text") if isinstance(value, dict) else None
    if isinstance(quoted, str) and _without_spaces(quoted) != _without_spaces(covered):
        raise DataError(
            f"{record.place}: the span {span} covers {shorten(covered)!r}, but says that it is {shorten(quoted)!r}. "
            "Offsets must count characters, not bytes or UTF-16 units, and end one past the last."
        )
    return span


def _without_spaces(text: str) -> str:
    text = text.replace("\\n", "\n")  # as Label Studio quotes a line break
    return "".join(clean(text).split())


def _parse_span(value: Json) -> Span | None:
    if isinstance(value, dict):
        value = [_first_of(value, keys) for keys in (_START_KEYS, _END_KEYS, _LABEL_KEYS)]
    if not isinstance(value, list | tuple) or len(value) != 3:
        return None
    start, end, label = value
    if isinstance(label, list) and len(label) == 1:
        label = label[0]
    if not is_whole_number(start) or not is_whole_number(end):
        return None
    if not isinstance(label, str | int) or not clean(str(label)):
        return None
    return Span(int(start), int(end), " ".join(clean(str(label)).split()))


def _first_of(span: JsonObject, keys: tuple[str, ...]) -> Json:
    return next((span[key] for key in keys if key in span), None)


def is_whole_number(value: Json) -> bool:
    """7, "7" or 7.0, as pandas writes any of them."""
    if isinstance(value, str):
        return value.isascii() and value.isdecimal() and len(value) < 20
    if isinstance(value, float):
        return value.is_integer()
    return isinstance(value, int) and not isinstance(value, bool)


def tag_words(sentence: Sentence, spans: list[Span]) -> list[Span]:
    """Give the sentence its BIO tags, and return the spans that do not fall on word boundaries.

    Such a span gets every word that it touches, unless the span before it has taken that word.
    """
    starts, ends = sentence.offsets.T.copy()  # contiguous, for the searches
    entities: list[Entity] = []
    misaligned = []
    taken = 0  # the first word that no span has yet
    for span in spans:
        first = max(taken, int(np.searchsorted(ends, span.start, side="right")))
        end = int(np.searchsorted(starts, span.end, side="left"))
        if first >= end:
            misaligned.append(span)
            continue
        if starts[first] != span.start or ends[end - 1] != span.end:
            misaligned.append(span)
        entities.append(Entity(first, end, span.label))
        taken = end
    sentence.tags = tags_of(entities, len(sentence), "bio")
    return misaligned
