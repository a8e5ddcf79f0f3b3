"""A tagger's part of report.html: scores by type, and its mistakes marked in their sentences."""

import bisect
from collections import Counter
from dataclasses import dataclass, field

from utils.errors import shorten
from utils.publish.sections import Confusion, Section, Table
from utils.types import JsonObject

MOST_EXAMPLES = 40  # of each kind of mistake
MOST_TYPES = 60  # for a confusion matrix that can still be read
CONTEXT = 90  # characters shown on each side of an entity
NO_ENTITY = "(none)"

_Place = tuple[int, int]  # start and end, by character


@dataclass
class _Tally:
    """`pairs` counts (true type, predicted type) by place. The lists are rows for the tables of mistakes."""

    pairs: Counter[tuple[str | None, str | None]] = field(default_factory=Counter)
    missed: list[list[object]] = field(default_factory=list)
    spurious: list[list[object]] = field(default_factory=list)
    mistyped: list[list[object]] = field(default_factory=list)

    def add(self, number: int, row: JsonObject) -> None:
        text = row["text"]
        true = _by_place(row["label"])
        predicted = _by_place(row["prediction"])
        true_places, predicted_places = list(true), list(predicted)
        for place in sorted(true.keys() | predicted.keys()):
            true_type, predicted_type = true.get(place), predicted.get(place)
            self.pairs[true_type, predicted_type] += 1
            if predicted_type is None:
                instead = _overlapping(text, place, predicted_places, predicted)
                self.missed.append([number, _marked(text, place), true_type, instead])
            elif true_type is None:
                instead = _overlapping(text, place, true_places, true)
                self.spurious.append([number, _marked(text, place), predicted_type, instead])
            elif true_type != predicted_type:
                self.mistyped.append([number, _marked(text, place), true_type, predicted_type])


def sections(predictions: list[JsonObject]) -> list[Section]:
    tally = _Tally()
    for number, row in enumerate(predictions, 1):
        tally.add(number, row)
    types = sorted({kind for pair in tally.pairs for kind in pair if kind is not None})

    found: list[Section] = [_scores_by_type(types, tally)]
    if 0 < len(types) <= MOST_TYPES:
        found.append(_confusion(types, tally))
    meaning = "True entities with no prediction in just that place"
    found.append(_mistakes("Missed", ["type", "predicted there"], tally.missed, meaning))
    meaning = "Predictions with no true entity in just that place"
    found.append(_mistakes("Spurious", ["predicted", "true there"], tally.spurious, meaning))
    meaning = "The right words with the wrong type"
    found.append(_mistakes("Mistyped", ["type", "predicted"], tally.mistyped, meaning))
    return found


def _scores_by_type(types: list[str], tally: _Tally) -> Table:
    true_counts = Counter[str | None]()
    predicted_counts = Counter[str | None]()
    for (true_type, predicted_type), count in tally.pairs.items():
        true_counts[true_type] += count
        predicted_counts[predicted_type] += count

    rows = []
    for kind in sorted(types, key=lambda kind: -true_counts[kind]):
        correct, true, predicted = tally.pairs[kind, kind], true_counts[kind], predicted_counts[kind]
        precision = correct / max(predicted, 1)
        recall = correct / max(true, 1)
        rows.append([kind, precision, recall, 2 * correct / (true + predicted), true, predicted])
    columns = ["type", "precision", "recall", "F1", "true", "predicted"]
    return Table("Scores by type", columns, rows, "An entity is right if its start, its end and its type all are.")


def _confusion(types: list[str], tally: _Tally) -> Confusion:
    kinds = [*types, None]
    counts = [[tally.pairs[true_type, predicted_type] for predicted_type in kinds] for true_type in kinds]
    return Confusion("Confusion", [*types, NO_ENTITY], counts, "True types are rows, and predicted ones columns.")


def _mistakes(title: str, columns: list[str], rows: list[list[object]], meaning: str) -> Table:
    """Examples spread evenly through the data."""
    count = min(MOST_EXAMPLES, len(rows))
    shown = [rows[index * len(rows) // count] for index in range(count)]
    note = f"{meaning}: {count} of {len(rows):,}. The row is the line of predictions.jsonl."
    return Table(title, ["row", "sentence", *columns], shown, note)


def _by_place(spans: list[JsonObject]) -> dict[_Place, str]:
    return {(span["start"], span["end"]): span["label"] for span in spans}


def _marked(text: str, place: _Place) -> str:
    """The entity in brackets, with the text around it."""
    start, end = place
    before = text[max(0, start - CONTEXT) : start]
    after = text[end : end + CONTEXT]
    if start > CONTEXT:
        before = f"…{before}"
    if end + CONTEXT < len(text):
        after = f"{after}…"
    return f"{before}【{shorten(text[start:end], 200)}】{after}"


def _overlapping(text: str, place: _Place, others: list[_Place], types: dict[_Place, str]) -> list[str]:
    """Those of `others`, which are in order, that share a character with `place`. They show a wrong boundary."""
    first = bisect.bisect_right(others, place[0], key=lambda other: other[1])
    last = bisect.bisect_left(others, place[1], key=lambda other: other[0])
    return [f"{shorten(text[start:end])} ({types[start, end]})" for start, end in others[first:last]]
