"""A classifier's part of report.html, made from the rows of predictions.jsonl."""

import heapq
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from utils.publish.sections import Confusion, Section, Table

Row = dict[str, Any]
MOST_ROWS, MOST_CLASSES = 50, 100


def _worst(title: str, rows: Sequence[Row], column: str, measure: Callable[[Row], float], note: str = "") -> Table:
    columns = [key for key in ("text", "pair", "label", "prediction") if rows and key in rows[0]]
    lines = [[*(row[key] for key in columns), measure(row)] for row in heapq.nlargest(MOST_ROWS, rows, measure)]
    return Table(title, [*columns, column], lines, note)


def _per_class(names: Sequence[str], pairs: Sequence[tuple[list[str], list[str]]]) -> Table:
    """`pairs` holds each row's true and predicted labels."""
    true, said = (Counter(name for pair in pairs for name in pair[side]) for side in (0, 1))
    hits = Counter(name for labels, predicted in pairs for name in set(labels) & set(predicted))
    lines: list[list[Any]] = [
        [name, hits[name] / (said[name] or 1), hits[name] / (true[name] or 1), 2 * hits[name] / total, true[name]]
        for name in names
        if (total := true[name] + said[name])
    ]
    lines.sort(key=lambda line: line[3])
    note = f"The {MOST_CLASSES} weakest of {len(lines)}." if len(lines) > MOST_CLASSES else "Weakest first."
    return Table("Scores by class", ["class", "precision", "recall", "F1", "rows"], lines[:MOST_CLASSES], note)


def _mistakes(rows: Sequence[Row], wrong: Sequence[Row], confidence: Callable[[Row], float]) -> list[Section]:
    note = f"{len(wrong):,} of {len(rows):,} rows are wrong. Look here for wrong labels too."
    return [_worst("Most confident mistakes", wrong, "confidence", confidence, note)] if wrong else []


def single_label(names: Sequence[str], rows: Sequence[Row]) -> list[Section]:
    counts = Counter((row["label"], row["prediction"]) for row in rows)
    wrong = [row for row in rows if row["label"] != row["prediction"]]
    involved = Counter(row[key] for row in wrong for key in ("label", "prediction"))
    kept = set(sorted(names, key=lambda name: -involved[name])[:MOST_CLASSES])
    shown = [name for name in names if name in kept]
    note = "Rows are true labels, and columns are predictions."
    note += f" These are the {len(shown)} most confused of {len(names)}." if len(shown) < len(names) else ""
    sections: list[Section] = [
        Confusion("Confusion matrix", shown, [[counts[a, b] for b in shown] for a in shown], note)
    ]
    if wrong and len(names) > 10:
        pairs = [[*pair, count] for pair, count in counts.most_common() if pair[0] != pair[1]]
        sections.append(Table("Most confused pairs", ["label", "taken for", "rows"], pairs[:15]))
    sections.append(_per_class(names, [([row["label"]], [row["prediction"]]) for row in rows]))
    return sections + _mistakes(rows, wrong, lambda row: row["probabilities"][row["prediction"]])


def multi_label(names: Sequence[str], rows: Sequence[Row]) -> list[Section]:
    def confidence(row: Row) -> float:  # in its worst decision
        return max(abs((name in row["label"]) - chance) for name, chance in row["probabilities"].items())

    wrong = [row for row in rows if row["label"] != row["prediction"]]
    pairs = [(row["label"], row["prediction"]) for row in rows]
    return [_per_class(names, pairs), *_mistakes(rows, wrong, confidence)]


def regression(rows: Sequence[Row]) -> list[Section]:
    return [_worst("Largest errors", rows, "error", lambda row: abs(row["prediction"] - row["label"]))]
