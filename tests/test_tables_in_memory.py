"""train(data=...) and predict() with tables, which must give what the same rows in a file give."""

import datasets
import pandas as pd
import pytest
from support import assert_same_run, last, topic_rows, write_csv
from tiny_classifier import tiny

from predict import load
from train import train
from utils.errors import UserError

NAMES = ["fish", "cats", "dogs"]
ROWS = [{"id": number, "text": text, "label": label} for number, (text, label) in enumerate(topic_rows(40, 0))]
TABLES = {
    "list": lambda rows: rows,
    "columns": lambda rows: pd.DataFrame(rows).to_dict("list"),
    "frame": lambda rows: pd.DataFrame(rows, index=range(len(rows), 0, -1)).astype({"label": "category"}),
    "dataset": lambda rows: datasets.Dataset.from_list(rows).cast_column("label", datasets.ClassLabel(names=NAMES)),
}


@pytest.fixture
def config(project, topics):
    return tiny(topics, trainer={"save_dir": str(project.saved)})


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_trains_and_predicts_as_its_file_does(project, config, kind):
    file = write_csv(project.root / "rows.csv", [row.values() for row in ROWS], ROWS[0])
    reference = project.train(config, "--data", file).folder
    assert_same_run(train(config, data=TABLES[kind](ROWS)).folder, reference)

    predictor = load(reference)
    rows = predictor.predict(TABLES[kind](ROWS))
    alone = predictor.predict([row["text"] for row in ROWS])
    assert rows == [row | prediction for row, prediction in zip(ROWS, alone, strict=True)]


def test_splits_come_as_a_dict_and_a_run_goes_on_with_the_same_tables(project, config):
    def splits():
        parts = {"train": ROWS[:25], "validation": ROWS[25:34], "test": ROWS[34:]}
        return datasets.DatasetDict({name: TABLES["dataset"](rows) for name, rows in parts.items()})

    reference = train(config, {"trainer.epochs": 2}, data=splits()).folder
    assert (last(reference)["training_size"], last(reference)["validation_size"]) == (25, 9)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("base.BaseTrainer.checkpoint_is_due", lambda self: 1 / (self.state.step - 3))
        with pytest.raises(ZeroDivisionError):
            train(config, {"trainer.epochs": 2}, data=splits(), run_id="a")
    assert_same_run(train(config, {"trainer.epochs": 2}, data=splits(), run_id="a").folder, reference)
    with pytest.raises(UserError, match="data_files"):
        train(config, {"trainer.epochs": 2}, data=ROWS, run_id="a")


@pytest.mark.parametrize("missing", [None, float("nan"), pd.NA])
def test_a_missing_label_is_refused_by_its_row(config, missing):
    frame = pd.DataFrame(ROWS, dtype=object)
    frame.loc[6, "label"] = missing
    with pytest.raises(UserError, match="line 7: 'label' is empty"):
        train(config, data=frame)


@pytest.mark.parametrize("data", [[], ["a text"], 5, {"text": ["a"], "label": []}, {"train": ROWS, "extra": ROWS}])
def test_what_is_no_table_is_refused(config, data):
    with pytest.raises(UserError, match=r"DataFrame|extra"):
        train(config, data=data)


def test_one_row_and_one_column_are_not_tables(project, config):
    predictor = load(train(config).folder)
    assert predictor.predict({"text": "purr"}) == predictor.predict("purr")
    assert predictor.predict(TABLES["dataset"](ROWS)["text"]) == predictor.predict([row["text"] for row in ROWS])
