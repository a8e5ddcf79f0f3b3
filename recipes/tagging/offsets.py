"""From a file's spans to tags: what its offsets count, spans that overlap, and the words that each one covers."""

import bisect
import unicodedata
from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np
import regex

from recipes.tagging.schemes import Entity, Scheme, tags_of
from recipes.tagging.sentences import Sentence, Span
from utils.errors import DataError, shorten
from utils.log import log
from utils.text.records import clean

Offsets = Literal["characters", "inclusive", "utf16", "utf16_inclusive", "bytes", "crlf_as_one", "cleaned"]
Overlaps = Literal["refuse", "longest"]


def tag_spans(sentences: Sequence[Sentence], offsets: Offsets | None, overlaps: Overlaps, scheme: Scheme) -> None:
    """Turn the `spans` of one file's sentences into exact ones, by character and in order, and tag the words."""
    offsets = offsets or _find_offsets(sentences)
    left_out = []
    for sentence in sentences:
        pairs = zip(sentence.spans, _by_character(sentence, offsets), strict=True)
        spans = [_checked(given, span, sentence.text) for given, span in pairs]
        sentence.spans, shorter = _longest(spans, overlaps)
        left_out += shorter
        _tag_words(sentence, scheme)
    if left_out:
        log.info(f"{len(left_out)} spans overlap a longer one, and are left out, the first at {left_out[0].place}.")


# What the offsets count


def _by_character(sentence: Sentence, offsets: Offsets) -> list[Span]:
    """Return its spans as Python would slice them. An offset that is at no character's edge becomes -1."""
    spans = [span._replace(end=span.end + offsets.endswith("inclusive")) for span in sentence.spans]
    if offsets in ("characters", "inclusive") or not spans:
        return spans
    edges = _edges(sentence.text, offsets)

    def index_of(offset: int) -> int:
        index = bisect.bisect_left(edges, offset)
        return index if index < len(edges) and edges[index] == offset else -1

    return [span._replace(start=index_of(span.start), end=index_of(span.end)) for span in spans]


def _edges(text: str, offsets: Offsets) -> np.ndarray:
    """Return the offset that this way of counting gives to the start of each character, and to the text's end."""
    codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
    first = 0
    if offsets == "crlf_as_one":
        widths = codes != ord("\r")
    elif offsets == "cleaned":  # trimmed, and with each accent joined to its letter
        first = len(text.lstrip()) - len(text)
        widths = np.zeros(len(text), dtype=np.int64)
        for letter in regex.finditer(r"\X", text):
            widths[letter.end() - 1] = len(unicodedata.normalize("NFC", letter[0]))
    else:  # a character takes one more unit from each of these codes on
        widths = np.searchsorted([0, 0x80, 0x800, 0x10000] if offsets == "bytes" else [0, 0x10000], codes, "right")
    return first + np.concatenate([[0], np.cumsum(widths)])


def _fit(sentences: Sequence[Sentence], offsets: Offsets) -> tuple[np.ndarray, np.ndarray]:
    """Return for each span whether this reading moves it, and whether it then covers its quote, or else whole words."""
    moves, fits = [], []
    for sentence in sentences:
        starts, ends = map(set, sentence.offsets.T.tolist())
        for given, span in zip(sentence.spans, _by_character(sentence, offsets), strict=True):
            moves.append(span != given)
            if not 0 <= span.start < span.end <= len(sentence.text):
                fits.append(False)
            elif span.quote is not None:
                fits.append(_covers_quote(span, sentence.text))
            else:  # a space at the edge is excused only in the usual reading, or a shift by one would fit too
                span = _trimmed(span, sentence.text) if offsets == "characters" else span
                fits.append(span.start in starts and span.end in ends)
    return np.array(moves, dtype=bool), np.array(fits, dtype=bool)


def _find_offsets(sentences: Sequence[Sentence]) -> Offsets:
    """Return "characters", unless the spans' quotes prove another reading. Raise if only the words point to one."""
    _, usual_fits = _fit(sentences, "characters")
    if usual_fits.all():
        return "characters"
    best: Offsets = "characters"
    mended = np.zeros_like(usual_fits)
    for offsets in get_args(Offsets)[1:]:
        moves, fits = _fit(sentences, offsets)
        gained = fits & ~usual_fits
        if gained.sum() > max(mended.sum(), 4 * np.sum(moves & ~fits)):
            best, mended = offsets, gained
    if best == "characters":
        return best

    spans = [span for sentence in sentences for span in sentence.spans]
    evidence = [spans[index] for index in np.flatnonzero(mended)]
    if any(span.quote is not None for span in evidence):
        log.info(f'The spans quote their text, which shows that their offsets are "{best}", as at {evidence[0].place}.')
        return best
    raise DataError(
        f"{evidence[0].place}: the span {evidence[0]} and {len(evidence) - 1} more do not cover whole words, but would "
        f'if their offsets were counted in another way. Set data_loader.args.offsets to "{best}". '
        'If they are right as they are, set data_loader.args.offsets to "characters".'
    )


# Checking each span


def _checked(given: Span, span: Span, text: str) -> Span:
    """Return `span`, which is `given` by character, without the spaces at its edges."""
    where = f"{given.place}: the span {given}"
    if min(span.start, span.end) < 0 or span.end > len(text):
        raise DataError(f"{where} lies outside its text, which has {len(text)} characters, or inside a character.")
    if span.quote is not None and not _covers_quote(span, text):
        raise DataError(
            f"{where} covers {shorten(text[span.start : span.end])!r}, but says that it is {shorten(span.quote)!r}. "
            "If that key is not meant to be its text, list it in data_loader.args.ignore_keys."
        )
    span = _trimmed(span, text)
    if span.start >= span.end:
        raise DataError(f"{where} covers no text.")
    return span


def _trimmed(span: Span, text: str) -> Span:
    start, end = span.start, span.end
    while start < end and text[start].isspace():
        start += 1
    while start < end and text[end - 1].isspace():
        end -= 1
    return span._replace(start=start, end=end)


def _covers_quote(span: Span, text: str) -> bool:
    def letters(text: str) -> str:
        return "".join(clean(text.replace("\\n", "\n")).split())  # Label Studio quotes a line break as \n

    return letters(span.quote or "") == letters(text[span.start : span.end])


def _longest(spans: list[Span], overlaps: Overlaps) -> tuple[list[Span], list[Span]]:
    """Return the spans to keep, in order, and those that overlap a longer one. One that is given twice counts once."""
    kept: list[Span] = []
    left_out = []
    distinct = {(span.start, span.end, span.label): span for span in spans}
    for span in sorted(distinct.values(), key=lambda span: (span.start - span.end, span.start)):
        index = bisect.bisect_right(kept, span.start, key=lambda other: other.end)
        if index == len(kept) or span.end <= kept[index].start:
            kept.insert(index, span)
        elif overlaps == "longest":
            left_out.append(span)
        else:
            raise DataError(
                f"{span.place}: the spans {kept[index]} and {span} overlap, and a word can have one tag. "
                'Remove one, or set data_loader.args.overlapping_spans to "longest".'
            )
    return kept, left_out


def _tag_words(sentence: Sentence, scheme: Scheme) -> None:
    """A span that is not on word boundaries gets every word that it touches, unless the span before has taken it."""
    starts, ends = sentence.offsets.T.copy()  # contiguous, for the searches
    entities: list[Entity] = []
    taken = 0  # the first word that no span has yet
    for span in sentence.spans:
        first = max(taken, int(np.searchsorted(ends, span.start, side="right")))
        end = int(np.searchsorted(starts, span.end, side="left"))
        if first >= end or starts[first] != span.start or ends[end - 1] != span.end:
            sentence.inexact.append((span, range(first, end)))
        if first < end:
            entities.append(Entity(first, end, span.label))
            taken = end
    sentence.tags = tags_of(entities, len(sentence), scheme)
