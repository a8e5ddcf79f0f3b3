"""Keeping very long texts from the tokenizer, which needs a hundred bytes or more for each character.

Truncation does not help, since a tokenizer truncates only after it has tokenized everything.
"""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence

from utils.pretrained import Tokenizer

LONG = 2**14  # characters; a text of up to so many is tokenized as it is
BATCH = 2**17  # characters in one call to the tokenizer
_STEP = 2**8  # a long text is taken in multiples of so many characters
_SPARE_TOKENS = 128  # kept beyond those wanted, since the word at the cut is tokenized differently
_EDGE = 128  # characters kept at each end of a blank or unknown stretch; WordPiece gives up on a word at 100
_TEXT_OVERHEAD = 8  # what each text adds to a batch beyond its characters, so that tiny texts fill one too
_RUN = 1000  # characters with no white space, or with nothing else, that are too many for one word
_LONG_RUN = re.compile(rf"(?<!\S)\S{{{_RUN},}}|(?<!\s)\s{{{_RUN},}}")


def cut_text(tokenizer: Tokenizer, text: str, tokens: int, side: str | None = None) -> str:
    """A short text with the same first `tokens` tokens, and with more than that only if `text` has more.

    `side` is the end to cut off, by default the tokenizer's truncation_side. With "left" the last tokens are kept.
    """
    if len(text) <= LONG:
        return text
    return _cut(tokenizer, text, tokens, side or tokenizer.truncation_side)


def _cut(tokenizer: Tokenizer, text: str, tokens: int, side: str) -> str:
    kept = ""
    taken = 0
    while taken < len(text):
        # Little at first, so as to keep little. Never less than `kept`, which is tokenized again each time.
        size = max(len(kept), min(taken, LONG // 4))
        step = _STEP * (1 + size // _STEP)
        if side == "left":
            # BPE pairs up a repeated character from the start of its run, so cut a whole number of steps from there.
            end = len(text) - taken
            start = max(end - step, 0) // _STEP * _STEP
            kept = text[start:end] + kept
            taken += end - start
        else:
            kept += text[taken : taken + step]
            taken += step
        kept, count = _squeeze(tokenizer, kept)
        if count > tokens + _SPARE_TOKENS:
            break
    return kept


def _squeeze(tokenizer: Tokenizer, text: str) -> tuple[str, int]:
    """`text` without the middle of long stretches that are blank or one unknown word, and its number of tokens."""
    if not tokenizer.is_fast:  # it cannot say where its tokens are
        return text, len(_encode(tokenizer, text))
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ids = encoded["input_ids"]
    bounds = sorted({0, len(text), *itertools.chain.from_iterable(encoded["offset_mapping"])})
    parts = []
    for start, end in itertools.pairwise(bounds):
        if end - start > 2 * _EDGE:
            # One space stays, as it may be all that separates two words, among characters that the tokenizer drops.
            space = re.search(r"\s", text[start + _EDGE : end - _EDGE])
            parts += [text[start : start + _EDGE], space[0] if space else "", text[end - _EDGE : end]]
        else:
            parts.append(text[start:end])
    squeezed = "".join(parts)
    if squeezed != text and _encode(tokenizer, squeezed) == ids:
        return squeezed, len(ids)
    return text, len(ids)


def cut_texts(tokenizer: Tokenizer, texts: Sequence[str], tokens: int) -> Sequence[str]:
    """`cut_text` for one text, or for a pair that is truncated together."""
    if len(texts) == 1 or max(map(len, texts)) <= LONG:
        return [cut_text(tokenizer, text, tokens) for text in texts]

    # Where both are truncated, an odd token goes to the one that had more. So that one must still have more.
    # Even a short one is cut, as the tokenizer pairs every overflowing part of one with every part of the other.
    first, second = texts
    side = tokenizer.truncation_side
    if _has_more_tokens(tokenizer, first, second):
        second = _cut(tokenizer, second, tokens, side)
        first = _cut(tokenizer, first, max(tokens, _count(tokenizer, second)), side)
    else:
        first = _cut(tokenizer, first, tokens, side)
        second = _cut(tokenizer, second, max(tokens, _count(tokenizer, first)), side)
    return [first, second]


def _has_more_tokens(tokenizer: Tokenizer, first: str, second: str) -> bool:
    """Only the shorter text is counted to its end."""
    if len(first) <= len(second):
        count = _count(tokenizer, first)
        return count > _count(tokenizer, second, enough=count)
    count = _count(tokenizer, second)
    return _count(tokenizer, first, enough=count) > count


def _count(tokenizer: Tokenizer, text: str, enough: float = math.inf) -> int:
    """Its tokens, or some number above `enough`."""
    count = 0
    for piece in pieces(text, LONG):
        count += len(_encode(tokenizer, piece))
        if count > enough:
            break
    return count


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def encode_in_pieces(tokenizer: Tokenizer, text: str, size: int = BATCH) -> list[int]:
    """All the ids of a text of any length, with no special tokens added."""
    ids: list[int] = []
    shared: dict[int, int] = {}  # one object for each id, or a token would take 40 bytes rather than 8
    for piece in pieces(text, size):
        ids += [shared.setdefault(token_id, token_id) for token_id in _encode(tokenizer, piece)]
    return ids


def pieces(text: str, size: int) -> Iterator[str]:
    """Parts of at most `size` characters. Where it can, it cuts before a space, as tokenizers do."""
    start = 0
    while len(text) - start > size:
        end = text.rfind(" ", start + 1, start + size)
        if end < 0:
            end = start + size
        yield text[start:end]
        start = end
    yield text[start:]


def batches(rows: Iterable[Sequence[str]]) -> Iterator[list[Sequence[str]]]:
    """Rows of texts, in lists of about BATCH characters."""
    batch = []
    size = 0
    for row in rows:
        batch.append(row)
        size += sum(map(len, row)) + _TEXT_OVERHEAD
        if size >= BATCH:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def training_pieces(texts: Iterable[str]) -> Iterator[str]:
    """The texts as a new tokenizer learns from them: the same words, but in pieces."""
    for text in texts:
        if len(text) <= BATCH:
            yield text
            continue
        # A trainer takes a run with no spaces for one word, which costs time in the square of its length.
        # So runs are broken up, and a text gets only BATCH characters of them.
        room = BATCH
        start = 0
        for run in _LONG_RUN.finditer(text):
            yield from pieces(text[start : run.start()], BATCH)
            if room > 0:
                yield from pieces(run[0][:room], _RUN)
            room -= run.end() - run.start()
            start = run.end()
        yield from pieces(text[start:], BATCH)
