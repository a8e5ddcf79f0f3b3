"""A tagger's loss and metrics.

`output` is logits [windows, length, outputs], or a dict that has them under "logits". `target` is a dict of:
- "labels" [windows, length]: each word's output at one of its pieces, in one window only, and IGNORE elsewhere;
- "gold": the same, with the entities that the model cannot give too, numbered on from its outputs. Those have a type
  that it lacks, or are not on word boundaries;
- "wordless" [windows]: how many more true entities there are, which have no word of their own;
- "starts_text" [windows]: whether a window is the first of its text.

The outputs are O, B-first, I-first, B-second and so on, unless `scheme` is "plain". That and `output_names` come from
the loader.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from recipes.tagging.schemes import MIDDLE_LAST_SINGLE, OUTSIDE
from utils.tensors import IGNORE, labels_of, logits_of, to_device
from utils.types import Nested
from utils.validation import Fraction

Target = Mapping[str, Tensor]


class TagCrossEntropy:
    """Cross-entropy, averaged over words.

    `recall_bias` is added to the logit of O here and nowhere else. The model learns a logit that is lower by as much,
    so it finds more entities, and so does its export.
    """

    def __init__(
        self, output_names: list[str], recall_bias: float = 0.0, label_smoothing: Fraction | None = 0.0
    ) -> None:
        self.offsets = torch.tensor([recall_bias * (name == OUTSIDE) for name in output_names])
        self.label_smoothing = label_smoothing or 0.0

    def count(self, target: Nested) -> dict[str, Tensor]:
        return {"words": (labels_of(target) != IGNORE).sum()}

    def __call__(self, output: Nested, target: Nested) -> dict[str, Tensor]:
        logits = logits_of(output).float()
        logits = logits + to_device(self.offsets, logits.device)
        labels = labels_of(target).flatten()
        total = F.cross_entropy(logits.flatten(0, 1), labels, reduction="sum", label_smoothing=self.label_smoothing)
        return {"words": total}


class _Words(NamedTuple):
    """The words of a batch in a row. Each is [words]."""

    types: Tensor  # from 1, with 0 outside any entity
    starts: Tensor  # whether an entity starts at this word
    ends: Tensor  # whether one ends with it
    follows_own_type: Tensor  # whether the word before it, in the same text, has its type

    def entities(self) -> set[tuple[int, ...]]:
        """(first word, last word, type)."""
        firsts = self.starts.nonzero()[:, 0]
        lasts = self.ends.nonzero()[:, 0]
        return set(map(tuple, torch.stack([firsts, lasts, self.types[firsts]], dim=1).tolist()))


class _TagMetric:
    """Keeps a few counts, so its memory does not grow with the data."""

    def __init__(self, scheme: str, output_names: list[str]) -> None:
        self.scheme = scheme
        self.output_names = output_names

    def _predicted_and_true(self, output: Nested, target: Target) -> tuple[_Words, _Words]:
        gold = target["gold"]
        is_word = gold != IGNORE
        text_of_window = target["starts_text"].cumsum(0)
        texts = text_of_window[:, None].expand_as(gold)[is_word]
        predicted = logits_of(output)[is_word].argmax(1)
        return self._words(predicted, texts), self._words(gold[is_word], texts)

    def _words(self, outputs: Tensor, texts: Tensor) -> _Words:
        """As conlleval reads them: an I that continues nothing starts an entity, and a plain tag covers one word."""
        if self.scheme == "plain":
            types = outputs + 1
            if OUTSIDE in self.output_names:
                types[outputs == self.output_names.index(OUTSIDE)] = 0
            is_inside = torch.zeros_like(outputs, dtype=torch.bool)
        else:
            types = (outputs + 1) // 2
            is_inside = (outputs > 0) & (outputs % 2 == 0)

        follows_own_type = torch.zeros_like(is_inside)
        follows_own_type[1:] = (types[1:] == types[:-1]) & (texts[1:] == texts[:-1])
        continues = is_inside & follows_own_type
        is_continued = continues.roll(-1)  # the first word continues nothing, so the last one gets False
        in_entity = types > 0
        return _Words(types, in_entity & ~continues, in_entity & ~is_continued, follows_own_type)


class _EntityMetric(_TagMetric):
    def statistics(self, output: Nested, target: Target) -> Sequence[int]:
        """How many entities are right, predicted and true."""
        predicted_words, true_words = self._predicted_and_true(output, target)
        predicted, true = predicted_words.entities(), true_words.entities()
        return len(predicted & true), len(predicted), len(true) + int(target["wordless"].sum())


class entity_precision(_EntityMetric):  # in lower case like the other metrics, as the name is also the logged one
    """The share of predicted entities whose start, end and type are all right."""

    def score(self, totals: np.ndarray) -> float:
        correct, predicted, _ = totals
        return correct / max(predicted, 1)


class entity_recall(_EntityMetric):
    """The share of true entities that are predicted with the right start, end and type."""

    def score(self, totals: np.ndarray) -> float:
        correct, _, true = totals
        return correct / max(true, 1)


class entity_f1(_EntityMetric):
    """The harmonic mean of entity_precision and entity_recall, over all types together."""

    def score(self, totals: np.ndarray) -> float:
        correct, predicted, true = totals
        return 2 * correct / max(predicted + true, 1)


class token_accuracy(_TagMetric):
    """The share of words whose predicted tag, written in the file's scheme, is the true one."""

    def statistics(self, output: Nested, target: Target) -> Sequence[Tensor | int]:
        predicted, true = self._predicted_and_true(output, target)
        correct = predicted.types == true.types
        if self.scheme == "iob1":  # which has a B only after an entity of the same type
            correct &= (predicted.starts & predicted.follows_own_type) == (true.starts & true.follows_own_type)
        elif self.scheme != "io":
            correct &= predicted.starts == true.starts
        if self.scheme in MIDDLE_LAST_SINGLE:
            correct &= predicted.ends == true.ends
        return correct.sum(), len(correct)

    def score(self, totals: np.ndarray) -> float:
        correct, words = totals
        return correct / max(words, 1)
