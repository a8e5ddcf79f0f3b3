"""A question with its windows, and a data set of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from base.seen_rows import row_keys, text_key
from data_loader.readers import Record
from recipes.question_answering.reading import Answer
from recipes.question_answering.spans import NO_ANSWER, ContextWindow, TokenizedContext
from utils.text.records import clean


@dataclass
class QuestionExample:
    record: Record
    question: str
    question_ids: list[int]
    context: TokenizedContext
    windows: list[ContextWindow]
    answers: list[Answer] | None  # empty if the question has no answer, and None for an input to predict on

    def answer_tokens(self) -> range:
        """Return the context's tokens that share a character with the first answer, which is the one that is learnt."""
        if not self.answers:
            return range(0)
        answer = self.answers[0]
        starts, ends = self.context.offsets.T
        inside = np.flatnonzero((ends > answer.start) & (starts < answer.start + len(answer.text)))
        inside = inside[~self.context.is_blank[inside]]
        return range(inside[0], inside[-1] + 1) if len(inside) else range(0)

    def labels(self) -> list[tuple[int, int]]:
        """Return the answer's first and last position in each window, or NO_ANSWER in one that lacks any of it."""
        tokens = self.answer_tokens()
        labels = []
        for window in self.windows:
            shift = window.position - window.tokens.start
            is_whole = tokens and tokens[0] in window.tokens and tokens[-1] in window.tokens
            labels.append((tokens[0] + shift, tokens[-1] + shift) if is_whole else (NO_ANSWER, NO_ANSWER))
        return labels


class QuestionDataset:
    """To evaluate, an example has all the windows of its question, so that one answer is chosen among them.

    To train, it has one, so that a step's memory does not depend on the longest context.
    """

    def __init__(self, examples: list[QuestionExample], keys: np.ndarray | None = None) -> None:
        self.examples = examples

        # BaseDataLoader and TextLoader read these. A row is known by its question and its context together.
        self.records = [example.record for example in examples]
        self.lengths = np.array([sum(len(window.input_ids) for window in example.windows) for example in examples])
        if keys is None:
            texts = (text_key(example.question, clean(example.context.text)) for example in examples)
            ids = (np.concatenate([example.question_ids, [-1], example.context.ids]) for example in examples)
            keys = row_keys(texts, ids)
        self.row_keys = keys

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> QuestionExample:
        return self.examples[index]

    def subset(self, indices: Sequence[int] | np.ndarray) -> "QuestionDataset":
        return QuestionDataset([self.examples[index] for index in indices], self.row_keys[indices])

    def by_window(self) -> "QuestionDataset":
        """Return a data set with an example for each window."""
        singles = [replace(example, windows=[window]) for example in self.examples for window in example.windows]
        counts = [len(example.windows) for example in self.examples]
        return QuestionDataset(singles, self.row_keys.repeat(counts, axis=0))
