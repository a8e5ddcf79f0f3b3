"""A classifier's part of report.html, made from the rows of predictions.jsonl."""

import heapq
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from options.statistics import label_curves
from utils.errors import format_names, shorten
from utils.log import log
from utils.publish.sections import Confusion, Section, Table
from utils.types import JsonObject

Row = JsonObject
# The most that a table shows.
MAX_ROWS = 50
MAX_CLASSES = 100
MAX_PAIRS = 15
_ID = re.compile(r"(?i:(.*[\W_])?(id|idx|index|uid|uuid|guid|key))|.*[a-z]I[dD]")


def classifier_report(problem_type: str, names: Sequence[str], rows: Sequence[Row]) -> list[Section]:
    if not rows:
        return []
    if problem_type == "regression":
        return regression(rows)
    if problem_type == "multi_label_classification":
        return [*label_curves.multi_label(names, rows), *multi_label(names, rows)]
    return [*label_curves.single_label(names, rows), *single_label(names, rows)]


def single_label(names: Sequence[str], rows: Sequence[Row]) -> list[Section]:
    counts = Counter((row["label"], row["prediction"]) for row in rows)
    wrong = _wrong_rows(rows)
    sections: list[Section] = [_confusion_matrix(names, counts, wrong)]
    if wrong and len(names) > 10:  # too many to pick out from the matrix by eye
        sections.append(_confused_pairs(counts))

    labels = [[row["label"]] for row in rows]
    predictions = [[row["prediction"]] for row in rows]
    sections.append(_scores_by_class(names, labels, predictions))
    if wrong:
        sections.append(_confident_mistakes(rows, wrong, _probability_of_prediction))
    return sections


def multi_label(names: Sequence[str], rows: Sequence[Row]) -> list[Section]:
    labels = [row["label"] for row in rows]
    predictions = [row["prediction"] for row in rows]
    sections: list[Section] = [_scores_by_class(names, labels, predictions)]
    wrong = _wrong_rows(rows)
    if wrong:
        sections.append(_confident_mistakes(rows, wrong, _confidence_in_worst_decision))
    return sections


def regression(rows: Sequence[Row]) -> list[Section]:
    def absolute_error(row: Row) -> float:
        return abs(row["prediction"] - row["label"])

    return [_worst_rows("Largest errors", rows, "error", absolute_error)]


def _wrong_rows(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row["label"] != row["prediction"]]


def _confusion_matrix(names: Sequence[str], counts: Counter[tuple[str, str]], wrong: Sequence[Row]) -> Confusion:
    """With too many classes, it shows those that take part in the most mistakes."""
    mistakes = Counter(row["label"] for row in wrong)
    mistakes.update(row["prediction"] for row in wrong)
    most_confused_first = sorted(names, key=lambda name: -mistakes[name])
    kept = set(most_confused_first[:MAX_CLASSES])
    shown = [name for name in names if name in kept]

    matrix = []
    for label in shown:
        matrix.append([counts[label, prediction] for prediction in shown])
    note = "Rows are true labels, and columns are predictions."
    if len(shown) < len(names):
        note += f" These are the {len(shown)} most confused of {len(names)}."
    return Confusion("Confusion matrix", shown, matrix, note)


def _confused_pairs(counts: Counter[tuple[str, str]]) -> Table:
    lines = []
    for (label, prediction), count in counts.most_common():
        if label != prediction:
            lines.append([label, prediction, count])
    return Table("Most confused pairs", ["label", "taken for", "rows"], lines[:MAX_PAIRS])


class _ClassScores(NamedTuple):
    name: str
    precision: float
    recall: float
    f1: float
    rows: int


def _scores_by_class(names: Sequence[str], labels: Sequence[list[str]], predictions: Sequence[list[str]]) -> Table:
    """`labels` and `predictions` hold a list of names for each row."""
    actual = Counter[str]()
    predicted = Counter[str]()
    correct = Counter[str]()
    for row_labels, row_predictions in zip(labels, predictions, strict=True):
        for name in row_labels:
            actual[name] += 1
        for name in row_predictions:
            predicted[name] += 1
            if name in row_labels:
                correct[name] += 1

    scores = []
    for name in names:
        total = actual[name] + predicted[name]
        if total == 0:
            continue
        precision = correct[name] / max(predicted[name], 1)
        recall = correct[name] / max(actual[name], 1)
        f1 = 2 * correct[name] / total
        scores.append(_ClassScores(name, precision, recall, f1, actual[name]))
    scores.sort(key=lambda line: line.f1)

    note = "Weakest first."
    if len(scores) > MAX_CLASSES:
        note = f"The {MAX_CLASSES} weakest of {len(scores)}."
    if missing := [name for name in names if actual[name] and not predicted[name]]:
        sentence = f"Never predicted, though rows have them: {format_names(map(shorten, missing), 10)}."
        log.info("%s", sentence)
        note += f" {sentence}"
    lines = [list(line) for line in scores[:MAX_CLASSES]]
    return Table("Scores by class", ["class", "precision", "recall", "F1", "rows"], lines, note)


def _probability_of_prediction(row: Row) -> float:
    return row["probabilities"][row["prediction"]]


def _confidence_in_worst_decision(row: Row) -> float:
    """Each label is a decision of its own. This is the largest gap between a probability and the truth."""
    gaps = []
    for name, probability in row["probabilities"].items():
        truth = int(name in row["label"])
        gaps.append(abs(truth - probability))
    return max(gaps)


def _confident_mistakes(rows: Sequence[Row], wrong: Sequence[Row], confidence: Callable[[Row], float]) -> Table:
    note = f"{len(wrong):,} of {len(rows):,} rows are wrong. Look here for wrong labels too."
    return _worst_rows("Most confident mistakes", wrong, "confidence", confidence, note)


def _worst_rows(title: str, rows: Sequence[Row], column: str, measure: Callable[[Row], float], note: str = "") -> Table:
    """The rows with the highest `measure`, which is shown last, under `column`."""
    keys = [*shown_columns(rows[0]), "prediction"]
    lines = []
    for row in heapq.nlargest(MAX_ROWS, rows, key=measure):
        cells = [row.get(key) for key in keys]
        lines.append([*cells, measure(row)])
    return Table(title, [*keys, column], lines, note)


def shown_columns(row: Row) -> list[str]:
    """Return the keys by which a reader finds the row in the file: its ids, its texts and its label."""
    ids = [key for key in row if _ID.fullmatch(key)]
    return [*ids[:2], *(key for key in ("text", "pair", "label") if key in row)]
