"""Keeping very long texts from the tokenizer, which needs a hundred bytes or more for each character.

Truncation does not help, since a tokenizer truncates only after it has tokenized everything.
"""

from collections.abc import Iterable, Iterator, Sequence

from utils.options import has_option, load_option
from utils.pretrained import Tokenizer

LONG = 2**14  # characters; a text of up to so many is tokenized as it is
BATCH = 2**17  # characters in one call to the tokenizer
_TEXT_OVERHEAD = 8  # what each text adds to a batch beyond its characters, so that tiny texts fill one too


def cut_text(tokenizer: Tokenizer, text: str, tokens: int, side: str | None = None) -> str:
    """A short text with the same first `tokens` tokens, and with more than that only if `text` has more.

    `side` is the end to cut off, by default the tokenizer's truncation_side. With "left" the last tokens are kept.
    """
    if len(text) <= LONG or not has_option("fast_paths"):
        return text
    return load_option("fast_paths").shorten_text(tokenizer, text, tokens, side or tokenizer.truncation_side)


def cut_texts(tokenizer: Tokenizer, texts: Sequence[str], tokens: int) -> Sequence[str]:
    """`cut_text` for one text, or for a pair that is truncated together."""
    if max(map(len, texts)) <= LONG or not has_option("fast_paths"):
        return texts
    return load_option("fast_paths").shorten_texts(tokenizer, texts, tokens)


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
