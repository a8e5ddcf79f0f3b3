"""A classifier's report, against scikit-learn."""

import random

import pytest
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support
from support import records
from tiny_classifier import tiny

from options.statistics import label_report


def test_the_report_agrees_with_scikit_learn(project, topics):
    run = project.train(tiny(topics), "--lr", 1e-3).folder
    sections, rows = project.report(run).sections, records(run / "test/predictions.jsonl")
    true, said, names = [row["label"] for row in rows], [row["prediction"] for row in rows], ["cats", "dogs", "fish"]
    matrix = confusion_matrix(true, said)
    cells = [
        f"{names[row]} taken for {names[column]}: {matrix[row, column]}"
        for row, column in zip(*matrix.nonzero(), strict=True)
    ]
    assert sections["Confusion matrix"] == cells
    expected = zip(*precision_recall_fscore_support(true, said, zero_division=0), strict=True)
    shown = [[float(cell) for cell in row[1:]] for row in sorted(sections["Scores by class"][1:])]
    assert shown == [pytest.approx(row, abs=1e-3) for row in expected]
    wrong = sorted(
        (row for row in rows if row["label"] != row["prediction"]), key=lambda row: -max(row["probabilities"].values())
    )
    assert wrong and [row[0] for row in sections["Most confident mistakes"][1:]] == [row["text"] for row in wrong]


def test_a_thousand_classes_show_the_most_confused():
    rng, names = random.Random(0), [f"class {number}" for number in range(1000)]
    pairs = [(name, name) for name in names] + [(rng.choice(names[-20:]), names[500]) for _ in range(300)]
    rows = [{"text": "", "label": label, "prediction": said, "probabilities": {said: 1.0}} for label, said in pairs]
    matrix, *tables = label_report.single_label(names, rows)
    assert len(matrix.labels) == 100 and {names[500], *names[-20:]} <= set(matrix.labels)
    assert max(len(table.rows) for table in tables) == 100
