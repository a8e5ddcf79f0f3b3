"""A text as words that know their place in it, whether a file gave the words or only the text."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import regex

from data_loader.readers import Record
from utils.errors import shorten
from utils.text.records import clean
from utils.types import JsonObject

SplitOn = Literal["script", "punctuation", "spaces", "characters"]

# Nearly BERT's rule, with ALONE for the letters that are each a word. Accents and joiners stay with their character.
_WORD = (
    r"[ALONE\p{P}$+<=>^\x60|~]\p{M}*"  # such a letter, or a punctuation mark
    r"|(?:(?![ALONE])[\p{L}\p{N}](?:\p{Cf}*\p{M}|\p{Cf}+(?=\p{L}))*){1,100000}"  # letters and digits, not without end
    r"|(?:(?![$+<=>^\x60|~])[\p{S}\p{Co}\p{Cn}][\p{M}\p{Cf}]*)+"  # a run of emoji or other symbols
)
_WITHOUT_SPACES = r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"

# What a word of raw text is.
WORD_PATTERNS: dict[SplitOn, str] = {
    "script": _WORD.replace("ALONE", _WITHOUT_SPACES),
    "punctuation": _WORD.replace("ALONE", r"\p{Han}"),
    "spaces": r"\S+",
    "characters": r"(?=\S)\X",
}


class Span(NamedTuple):
    """The characters text[start:end]. `quote` is what the file says that they are, and `place` is its line there."""

    start: int
    end: int
    label: str
    quote: str | None = None
    place: str = ""

    def __str__(self) -> str:
        return f"{self.start}-{self.end} ({shorten(self.label)})"


@dataclass
class Sentence:
    """One row of the data: a sentence, or a whole document."""

    text: str
    offsets: np.ndarray  # [words, 2]: where each word starts and ends in `text`
    record: Record  # the row that it came from, or its first row
    is_split: bool  # whether the file gave the words
    tags: list[str] | None = None  # in the file's scheme. None for an input to predict on.
    lines: Sequence[int] = ()  # of each word, in a file with a word to a line
    other_columns: JsonObject = field(default_factory=dict)  # for its prediction to carry
    spans: list[Span] = field(default_factory=list)  # the file's own, where it has no tags
    inexact: list[tuple[Span, range]] = field(default_factory=list)  # those off word boundaries, with their words

    @classmethod
    def from_text(cls, text: str, record: Record, split_on: SplitOn) -> "Sentence":
        matches = regex.finditer(WORD_PATTERNS[split_on], text)
        offsets = np.fromiter((match.span() for match in matches), np.dtype((np.int64, 2)))
        return cls(text, offsets, record, is_split=False)

    @classmethod
    def from_words(
        cls, words: Sequence[str], record: Record, tags: list[str] | None, lines: Sequence[int] = ()
    ) -> "Sentence":
        """Its text is the words with a space between each two."""
        lengths = np.array([len(word) for word in words], dtype=np.int64)
        ends = np.cumsum(lengths + 1) - 1
        offsets = np.stack([ends - lengths, ends], axis=1)
        return cls(" ".join(words), offsets, record, is_split=True, tags=tags, lines=lines)

    def __len__(self) -> int:
        return len(self.offsets)

    @property
    def words(self) -> list[str]:
        return [self.text[start:end] for start, end in self.offsets.tolist()]

    @property
    def key(self) -> str:
        """What it is known by, to keep equal texts on one side of a split."""
        return clean(self.text)

    def place_of(self, word: int) -> str:
        """For the start of a message about that word."""
        if not self.lines:
            return self.record.place
        return f"{self.record.path}, {self.record.unit} {self.lines[word]}"
