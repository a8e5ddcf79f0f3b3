"""The loss, and SQuAD's two metrics.

`output` is logits [windows, 2, length], for the start and for the end, or a dict that has them under "logits".
`target` has the true positions as "labels" [windows, 2], and the batch's QuestionExamples as "examples".
"""

import re
import string
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from recipes.question_answering.examples import QuestionExample
from recipes.question_answering.spans import SpanChooser
from utils.tensors import for_scoring, labels_of, logits_of
from utils.types import JsonObject, Nested

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


class SpanCrossEntropy:
    """The cross-entropy over a window's tokens, averaged over the windows and over start and end."""

    def count(self, target: Nested) -> dict[str, int]:
        return {"positions": labels_of(target).numel()}

    def __call__(self, output: Nested, target: Nested) -> dict[str, Tensor]:
        logits = logits_of(output).float().flatten(0, 1)
        return {"positions": F.cross_entropy(logits, labels_of(target).flatten(), reduction="sum")}


def chosen_answers(chooser: SpanChooser, output: Nested, examples: Sequence[QuestionExample]) -> list[JsonObject]:
    """Return the prediction for each question of a batch."""
    parts = for_scoring(logits_of(output)).split([len(example.windows) for example in examples])
    pairs = zip(examples, parts, strict=True)
    return [chooser.choose(example.context, example.windows, logits.numpy()) for example, logits in pairs]


def _words(text: str) -> list[str]:
    """Return them as SQuAD compares them: in lower case, without ASCII punctuation and English articles."""
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def _references(answers: Sequence[str]) -> list[list[str]]:
    """Return the words of each answer that has any. With none, the only right answer is the empty one."""
    return [words for words in map(_words, answers) if words] or [[]]


def squad_exact_match(prediction: str, answers: Sequence[str]) -> float:
    return float(_words(prediction) in _references(answers))


def squad_f1(prediction: str, answers: Sequence[str]) -> float:
    """Return the F1 of the prediction's words, against the answer that gives the highest."""
    predicted = _words(prediction)

    def against(true: list[str]) -> float:
        shared = (Counter(predicted) & Counter(true)).total()
        return 2 * shared / (len(predicted) + len(true)) if true else float(not predicted)

    return max(map(against, _references(answers)))


class _AnswerMetric:
    """A mean over questions. The loader supplies the arguments, so that this scores the answers that it predicts."""

    compare: Callable[[str, Sequence[str]], float]

    def __init__(self, max_answer_length: int, allow_no_answer: bool, no_answer_threshold: float) -> None:
        self.chooser = SpanChooser(max_answer_length, allow_no_answer, no_answer_threshold)

    def statistics(self, output: Nested, target: JsonObject) -> Sequence[float]:
        examples = target["examples"]
        total = 0.0
        for example, row in zip(examples, chosen_answers(self.chooser, output, examples), strict=True):
            total += self.compare(row["prediction"], [answer.text for answer in example.answers])
        return total, len(examples)

    def score(self, totals: np.ndarray) -> float:
        total, questions = totals
        return total / max(questions, 1)


class answer_exact_match(_AnswerMetric):  # in lower case, as the name is also the logged one
    """The share of questions whose predicted answer has the words of one of the true ones."""

    compare = staticmethod(squad_exact_match)


class answer_f1(_AnswerMetric):
    """The mean F1 of the words of the predicted answers."""

    compare = staticmethod(squad_f1)
