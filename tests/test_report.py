"""report.html and predictions as a table. Each recipe tests its own sections."""

import csv
import json
import math
import re

import pytest
from support import Page, logged, toy_config

from options.statistics import examples
from utils.publish.predictions import write_predictions
from utils.publish.report import write_report
from utils.publish.sections import Confusion, Curves, Table

HOSTILE = '</td></title></svg><script>alert("x")</script><img src=x> & 한글'


def render(tmp_path, *sections, title="run"):
    write_report(path := tmp_path / "report.html", title, title, {title: 0.5}, sections)
    return Page(path.read_text(encoding="utf-8"))


def test_a_report_has_the_scores_and_a_line_for_each_curve(project):
    folder = project.train(toy_config()).folder
    page = project.report(folder)
    for name, value in json.loads((folder / "test/metrics.json").read_text()).items():
        assert f"<b>{value:.4g}</b>{name}" in page.source
    assert list(page.sections) == ["loss", "accuracy", "Examples"]
    lines = [
        [float(point.split(",")[1]) for point in line.split()] for line in re.findall('points="(.*?)"', page.source)
    ]
    for heights, name in zip(lines, ["loss", "val_loss", "val_accuracy"], strict=True):
        values = list(logged(folder, name).values())
        assert len(heights) == len(values) and heights[values.index(max(values))] == min(heights)


def test_users_text_is_only_ever_text(tmp_path):
    sections = [
        Table(HOSTILE, [HOSTILE], [[HOSTILE], [[HOSTILE, "b"]]], HOSTILE),
        Curves(f"{HOSTILE} 2", HOSTILE, {HOSTILE: [(1, 2)]}, HOSTILE),
        Confusion(f"{HOSTILE} 3", ["<script>", '"><img>'], [[1, 2], [0, 3]], HOSTILE),
    ]
    page = render(tmp_path, *sections, title=HOSTILE)
    assert not {"script", "img", "link", "a"} & set(page.tags)
    assert page.sections[HOSTILE] == [[HOSTILE], [HOSTILE], [f"{HOSTILE}\nb"]]
    assert '<script> taken for "><img>: 2' in page.sections[f"{HOSTILE} 3"]


@pytest.mark.parametrize(
    "points",
    [[], [(1, None), (2, math.nan)], [(0, 0)], [(1, 1e-30), (2, 1e30)], [(1, -3), (9, -3)], [(1, 1), (2, math.inf)]],
)
def test_any_curve_can_be_drawn(tmp_path, points):
    assert "nan" not in render(tmp_path, Curves("c", "step", {"a": points})).source


def test_a_report_stays_small_whatever_the_data(tmp_path):
    rows = [
        {"text": f"{number} " + "long " * 400, "prediction": number, "nested": {"a": 1}} for number in range(100_000)
    ]
    page = render(tmp_path, examples(rows), Curves("c", "step", {"a": [(x, x % 7) for x in range(100_000)]}))
    assert len(page.source) < 60_000
    assert page.sections["Examples"][0] == ["text", "prediction"]
    assert [row[1] for row in page.sections["Examples"][1:]] == [str(n) for n in range(0, 100_000, 2000)]


@pytest.mark.parametrize(("name", "delimiter"), [("out.csv", ","), ("out.TSV", "\t")])
def test_no_cell_of_a_table_runs_as_a_formula(tmp_path, name, delimiter):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", "  =1", "＝1"]
    plain = ["a=b", "-1", 'say "hi",\nthen =1', "한글", ""]
    rows = [{"text": text, "prediction": -0.5, "probabilities": {"b": 1, "=a": 0}} for text in formulas + plain]
    write_predictions(tmp_path / name, [*rows, {"=key": ["=x", "y"]}])
    assert (tmp_path / name).read_bytes().startswith(b"\xef\xbb\xbf")
    with (tmp_path / name).open(encoding="utf-8-sig", newline="") as file:
        header, *lines, final = csv.reader(file, delimiter=delimiter)
    assert header == ["text", "prediction", "probabilities.=a", "probabilities.b", "'=key"]
    assert lines == [[text, "-0.5", "0", "1", ""] for text in [*(f"'{text}" for text in formulas), *plain]]
    assert json.loads(final[-1]) == ["=x", "y"]


def test_predict_writes_the_format_that_its_output_names(project):
    folder, row = project.train(toy_config()).folder, "[1, 2, 3, 4]"
    project.run("predict", "-r", folder, row, "-o", project.root / "out.csv")
    with (project.root / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        (written,) = csv.DictReader(file)
    assert json.loads(written["prediction"]) == project.run("predict", "-r", folder, row).rows[0]["prediction"]
