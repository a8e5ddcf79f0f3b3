"""Finding the part of a very long text that gives the same tokens after truncation, without tokenizing it all."""

import itertools
import re
from collections.abc import Sequence

from utils.pretrained import Tokenizer
from utils.text.long_texts import LONG, pieces

_STEP = 2**8  # a long text is taken in multiples of so many characters

_SPARE_TOKENS = 128  # kept beyond those wanted, since the word at the cut is tokenized differently

_EDGE = 128  # characters kept at each end of a blank or unknown stretch; WordPiece gives up on a word at 100


def shorten_text(tokenizer: Tokenizer, text: str, tokens: int, side: str) -> str:
    """Return a short text with the same `tokens` tokens at the end that is not `side`."""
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


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def shorten_texts(tokenizer: Tokenizer, texts: Sequence[str], tokens: int) -> Sequence[str]:
    """The same, for one text or for two that are truncated together."""
    if len(texts) == 1:
        return [shorten_text(tokenizer, texts[0], tokens, tokenizer.truncation_side)]
    # Even a short one is cut, as the tokenizer pairs every overflowing part of one with every part of the other.
    # Where both are truncated, an odd token goes to the one that had more. So that one must still have more.
    counts = [sum(len(_encode(tokenizer, piece)) for piece in pieces(text, LONG)) for text in texts]
    longer = int(counts[0] <= counts[1])
    shorter = shorten_text(tokenizer, texts[1 - longer], tokens, tokenizer.truncation_side)
    other = shorten_text(
        tokenizer, texts[longer], max(tokens, len(_encode(tokenizer, shorter))), tokenizer.truncation_side
    )
    return [shorter, other] if longer else [other, shorter]
