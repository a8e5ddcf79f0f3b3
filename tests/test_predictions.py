"""Predictions that join back to their inputs, from a file of any size, in any format."""

import bz2
import csv
import gzip
import io
import json
import lzma
import sys
import zipfile

import pytest
from marked_rows import BUILT_IN, COLUMNS, Marked, row
from support import records, write_csv

from options.fast_paths import parts as predicting
from utils.errors import UserError
from utils.publish.predictions import check_can_write, with_other_columns, write_predictions

ROWS = [
    {"id": "007", "note": "=1+1", "n": 1, "big": 2**60, "mixed": 1, "prediction": ["a", "b"], "p": {"a": 0.25}},
    {"id": " 1e5", "note": "#N/A\x01", "n": 2, "big": 1, "mixed": "x", "prediction": [], "p": {"a": 0.5}, "late": True},
]


@pytest.mark.parametrize("recipe", BUILT_IN)
def test_a_file_is_predicted_in_parts_with_its_other_columns_as_they_are(project, monkeypatch, recipe):
    data = Marked(project.root, recipe)
    extra = {"ID": lambda mark: f"00{mark}", "prediction": lambda mark: f" old {mark}", "row": lambda mark: "7"}
    # The rows of one query are scattered, for a ranker to gather.
    rows = [
        row(mark % 9) | {"query_id": mark % 9} | {k: value(mark) for k, value in extra.items()} for mark in range(14)
    ]
    if recipe in ("masked_lm", "infilling"):
        rows = [entry | {"text": entry["text"] + {"masked_lm": " [MASK]"}.get(recipe, " ___")} for entry in rows]
    data.write([row(mark) for mark in range(16)])
    folder = project.train(data.config, "--set", "trainer.max_steps=1").folder
    file = data.write(rows, [*COLUMNS, *extra], project.root / "new.csv")

    whole = project.run("predict", "-r", folder, "--data", file).rows
    assert [entry["ID"] for entry in whole] == [entry["ID"] for entry in rows]
    assert [entry["input_prediction"] for entry in whole] == [entry["prediction"] for entry in rows]
    assert {entry.get("input_row", entry["row"]) for entry in whole} == {"7"}
    assert [entry["other"] for entry in whole] == [entry["other"] for entry in rows]
    monkeypatch.setattr(predicting, "PART_ROWS", 4)
    in_parts = project.run("predict", "-r", folder, "--data", file).rows
    assert [entry["ID"] for entry in in_parts] == [entry["ID"] for entry in rows]
    expected = [entry["prediction"] for entry in whole]
    if recipe == "ranking":
        expected = pytest.approx(expected, 1e-4)
    assert [entry["prediction"] for entry in in_parts] == expected

    if recipe != "masked_lm":  # whose test examples are blocks of tokens, and not rows
        rows = [row(mark) | {"ID": f"00{mark}"} for mark in range(20, 26)]
        project.run("test", "-r", folder, "--data", data.write(rows, [*COLUMNS, "ID"], project.root / "new.csv"))
        tested = records(folder / "test/predictions.jsonl")
        assert [(entry["ID"], entry["other"]) for entry in tested] == [(entry["ID"], entry["other"]) for entry in rows]


def test_a_clashing_name_is_kept_under_another():
    ours = {"prediction": "a", "probabilities": {"a": 1.0}}
    others = {"prediction": 1, "input_prediction": 2, "probabilities.a": 3}
    renamed = {"input_input_prediction": 1, "input_prediction": 2, "input_probabilities.a": 3}
    assert with_other_columns(ours, others) == renamed | ours


@pytest.mark.parametrize("packed", [".gz", ".bz2", ".xz", ".zip"])
def test_a_compressed_name_gets_what_it_says(tmp_path, packed):
    def unpack(name):
        write_predictions(path := tmp_path / f"{name}{packed}", iter(ROWS))
        if packed == ".zip":
            return zipfile.ZipFile(path).read(name).decode("utf-8-sig")
        return {".gz": gzip, ".bz2": bz2, ".xz": lzma}[packed].decompress(path.read_bytes()).decode("utf-8-sig")

    assert [entry["id"] for entry in csv.DictReader(io.StringIO(unpack("a.csv")))] == ["007", " 1e5"]
    assert list(map(json.loads, unpack("a.jsonl").splitlines())) == ROWS
    for name in (f"a.parquet{packed}", "a.csv.zst", "a.xls"):
        with pytest.raises(UserError, match="-o writes"):
            check_can_write(tmp_path / name)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_failure_leaves_the_earlier_file(tmp_path, name):
    def failing():
        yield from ROWS
        raise UserError("a bad row")

    (tmp_path / name).write_text("earlier")
    with pytest.raises(UserError):
        write_predictions(tmp_path / name, failing())
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "earlier")]


@pytest.mark.parametrize("recipe", set(BUILT_IN) & {"classification"})
def test_standard_input_top_k_and_a_warning_that_every_part_gives(project, monkeypatch, recipe):
    data = Marked(project.root, recipe)
    data.write([row(mark) for mark in range(16)])
    folder = project.train(data.config, "--set", "trainer.max_steps=1").folder
    expected = project.run("predict", "-r", folder, "m001 x", "m002, y").rows
    streams = ["m001 x\nm002, y\n", 'text\nm001 x\n"m002, y"\n', '{"text": "m001 x"}\n{"text": "m002, y"}\n']
    for stream in [*streams, 'id,text\n01,m001 x\n02,"m002, y"\n']:
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stream.encode())))
        rows = project.run("predict", "-r", folder, "--data", "-", "--top-k", 2).rows
        assert [entry["text"] for entry in rows] == [entry["text"] for entry in expected]
        assert [entry["probabilities"] for entry in rows] == [dict([*e["probabilities"].items()][:2]) for e in expected]
    assert rows[0]["id"] == "01"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"{laughs} m001, x\nm002")))
    assert len(project.run("predict", "-r", folder, "--data", "-").rows) == 2
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"id,review\n1,m001")))
    assert "review" in project.run("predict", "-r", folder, "--data", "-", status=2).err

    monkeypatch.setattr(predicting, "PART_ROWS", 2)
    file = write_csv(project.root / "long.csv", [["x " * 99]] * 6, ["text"])
    warnings = project.run("predict", "-r", folder, "--data", file).err
    assert "inputs 1 to 2, and perhaps later ones: input: 2 of 2 texts are truncated" in warnings
    assert warnings.count("texts are truncated") == 1


@pytest.mark.parametrize("recipe", set(BUILT_IN) & {"classification"})
def test_the_training_file_is_read_as_training_read_it(project, recipe):
    data = Marked(project.root, recipe)
    rows = [[f"0{mark}", row(mark)["label"], row(mark)["text"]] for mark in range(12)]
    file = write_csv(project.root / "rows.txt", rows, ["no", "kind", "body"], delimiter="\t")
    for args in ({"text_column": "body", "label_column": "kind"}, {"columns": ["no", "label", "text"], "skip_rows": 1}):
        folder = project.train(data.config_with(**args), "--data", file, "--set", "trainer.max_steps=1").folder
        predicted = project.run("predict", "-r", folder, "--data", file).rows
        assert [(entry["no"], entry["text"]) for entry in predicted] == [(number, text) for number, _, text in rows]
