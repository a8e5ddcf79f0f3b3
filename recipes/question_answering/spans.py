"""From a question and its context to windows of tokens, and from the windows' logits to an answer.

An export's model card holds this file as it is, so it imports nothing of the project's.
"""

import itertools
import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

NO_ANSWER = 0  # the position in a window that stands for no answer, which in BERT is that of [CLS]


@dataclass
class TokenizedContext:
    text: str
    ids: np.ndarray  # [tokens]
    offsets: np.ndarray  # [tokens, 2]: the characters that each comes from
    is_blank: np.ndarray  # [tokens]: whether it is only white space, on which no answer starts or ends

    def characters(self, first: int, last: int) -> tuple[int, int]:
        """Return where the tokens from `first` to `last` start and end in the text, without white space around."""
        start, end = int(self.offsets[first, 0]), int(self.offsets[last, 1])
        # A tokenizer may drop a character, such as a combining accent. It belongs to the token before it.
        next_start = self.offsets[last + 1, 0] if last + 1 < len(self.ids) else len(self.text)
        span = self.text[start:end] + re.split(r"\s", self.text[end:next_start])[0]
        return start + len(span) - len(span.lstrip()), start + len(span.rstrip())


@dataclass
class ContextWindow:
    """One input of the model: the question and a part of the context, with the special tokens."""

    input_ids: np.ndarray
    token_type_ids: np.ndarray
    tokens: range  # those of the context that it has
    position: int  # of the first of them in `input_ids`


class QuestionEncoder:
    """Windows have at most `max_length` tokens, and neighbours share `overlap` tokens of the context."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", max_length: int, overlap: int) -> None:
        self.tokenizer = tokenizer
        self.overlap = overlap

        # How the tokenizer lays out a pair: (sequence, id, type) for each special token, and once for each text.
        pair = tokenizer("a", "a", return_token_type_ids=True)
        sequences = pair.sequence_ids()
        places = enumerate(zip(sequences, pair["input_ids"], pair["token_type_ids"], strict=True))
        self.layout = [place for index, place in places if place[0] is None or index == sequences.index(place[0])]
        self.special_before_context = sequences[: sequences.index(1)].count(None)
        self.room = max_length - sequences.count(None)
        self.max_question_length = (self.room - overlap) // 2  # so that each window moves on by at least as many

    def question_ids(self, question: str) -> list[int]:
        text = unicodedata.normalize("NFC", " ".join(question.split()))
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def context(self, text: str) -> TokenizedContext:
        """The tokenizer reads the text in Unicode NFC, as models are trained, and the offsets are in `text` itself."""
        composed, sources = _composed(text)
        encoded = self.tokenizer(composed, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        offsets = sources[np.array(encoded["offset_mapping"], dtype=np.int32).reshape(-1, 2)]
        is_blank = np.array([not text[start:end].strip() for start, end in offsets.tolist()], dtype=bool)
        return TokenizedContext(text, np.array(encoded["input_ids"], dtype=np.int32), offsets, is_blank)

    def windows(self, question_ids: list[int], context: TokenizedContext) -> list[ContextWindow]:
        """Return windows that cover every token of the context. An empty context gets one."""
        question_ids = question_ids[: self.max_question_length]
        size = self.room - len(question_ids)
        windows = []
        for start in range(0, max(len(context.ids) - self.overlap, 1), size - self.overlap):
            texts = [question_ids, context.ids[start : start + size].tolist()]
            ids: list[int] = []
            types: list[int] = []
            for sequence, special_id, type_id in self.layout:
                part = [special_id] if sequence is None else texts[sequence]
                ids += part
                types += [type_id] * len(part)
            tokens = range(start, start + len(texts[1]))
            position = self.special_before_context + len(question_ids)
            windows.append(ContextWindow(np.array(ids, np.int32), np.array(types, np.int8), tokens, position))
        return windows


def _composed(text: str) -> tuple[str, np.ndarray]:
    """Return the text in NFC, and for each position in that, its end included, the position in `text`."""
    if unicodedata.is_normalized("NFC", text):
        return text, np.arange(len(text) + 1, dtype=np.int32)
    parts, sources = [], []
    # A letter with its accents, or the letters of a Korean syllable. Those may become fewer characters.
    starts = [0] + [at for at in range(1, len(text)) if not _joins_previous(text[at])]
    for start, end in itertools.pairwise([*starts, len(text)]):
        parts.append(unicodedata.normalize("NFC", text[start:end]))
        sources += [min(start + number, end - 1) for number in range(len(parts[-1]))]
    return "".join(parts), np.array([*sources, len(text)], dtype=np.int32)


def _joins_previous(character: str) -> bool:
    return unicodedata.category(character).startswith("M") or "\u1161" <= character <= "\u11c2"


@dataclass
class SpanChooser:
    """A span's score is the start logit of its first token plus the end logit of its last. The best one wins."""

    max_answer_length: int
    allow_no_answer: bool
    no_answer_threshold: float

    def choose(
        self, context: TokenizedContext, windows: Sequence[ContextWindow], logits: Sequence[np.ndarray] | np.ndarray
    ) -> dict[str, str | float | None]:
        """Return the prediction, from logits [2, length] for each window. Its score is a probability in its window."""
        spans, no_answers = [], []
        for window, padded in zip(windows, logits, strict=True):
            start_logits, end_logits = both = padded[:, : len(window.input_ids)].astype(np.float64)
            log_total = np.logaddexp.reduce(both, axis=1).sum()
            no_answers.append((both[:, NO_ANSWER].sum(), log_total))
            if not context.is_blank[window.tokens].all():
                spans.append((*self._best_span(context, window, start_logits, end_logits), log_total))

        # Most windows of a long context lack the answer, so the one that is least sure of that decides.
        no_answer, log_total = min(no_answers)
        answer: dict[str, str | float | None] = {"prediction": "", "start": None, "end": None}
        score = no_answer
        if spans:
            best, first, last, own_log_total = max(spans, key=lambda span: span[0])
            if not self.allow_no_answer or no_answer - best <= self.no_answer_threshold:
                start, end = context.characters(first, last)
                answer = {"prediction": context.text[start:end], "start": start, "end": end}
                score, log_total = best, own_log_total
        return answer | {"score": float(f"{math.exp(score - log_total):.6g}")}

    def _best_span(
        self, context: TokenizedContext, window: ContextWindow, start_logits: np.ndarray, end_logits: np.ndarray
    ) -> tuple[float, int, int]:
        """Return the best score in a window, with the first and the last token of that span in the context."""
        places = slice(window.position, window.position + len(window.tokens))
        starts, ends = np.where(context.is_blank[window.tokens], -np.inf, [start_logits[places], end_logits[places]])
        longest = min(self.max_answer_length, len(ends))
        ends = np.append(ends, np.full(longest - 1, -np.inf))
        scores = starts[:, None] + np.lib.stride_tricks.sliding_window_view(ends, longest)  # [first, last - first]
        first, further = divmod(int(scores.argmax()), longest)
        return scores[first, further], window.tokens[first], window.tokens[first] + further
