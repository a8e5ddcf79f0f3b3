"""Labels as vectors, as a column each, and as numbers in a file of their own."""

import json

import pytest
from support import write_csv

from data_loader.data_loaders import MultiLabelLoader, TextClassificationLoader, TextRegressionLoader
from utils.errors import ConfigError, DataError
from utils.log import start_logging
from utils.pretrained import UntrainedTokenizer

TEXTS = ["late and dented", "late", "dented", "fine"]
FLAGS = [[1, 1, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]]


@pytest.fixture
def load(tmp_path):
    def load(kind, rows=None, header=("text", "label"), files="a.csv", **args):
        start_logging(main_process=True)
        if rows:
            write_csv(tmp_path / "a.csv", rows, header)
        tokenizer = UntrainedTokenizer("word", {})
        return kind(tokenizer=tokenizer, data_files={"train": files}, data_dir=str(tmp_path), batch_size=2, **args)

    return load


@pytest.mark.parametrize(
    "spelling", [json.dumps, lambda row: ",".join(map(str, row)), lambda row: f"[{' '.join(map(str, row))}]"]
)
def test_vectors_are_one_label_for_each_place(load, spelling):
    rows = list(zip(TEXTS, map(spelling, FLAGS), strict=True))
    loader = load(MultiLabelLoader, rows)
    assert (loader.label_names, loader.dataset.targets.tolist()) == (["0", "1", "2"], FLAGS)
    loader = load(MultiLabelLoader, rows, label_names=["late", "dented", "fine"])
    assert loader.dataset.targets.tolist() == FLAGS
    with pytest.raises(DataError, match="3 values, for 2 labels"):
        load(MultiLabelLoader, rows, label_names=["late", "dented"])


def test_lists_of_the_labels_0_and_1_are_not_vectors(load):
    loader = load(MultiLabelLoader, list(zip(TEXTS, ["[0, 1]", "[1]", "[0]", "[1, 0]"], strict=True)))
    assert loader.dataset.targets.tolist() == [[1, 1], [0, 1], [1, 0], [1, 1]]


def test_a_column_for_each_label(load):
    names = ["late", "dented", "fine"]
    rows = [[text, *flags] for text, flags in zip(TEXTS, FLAGS, strict=True)]
    loader = load(
        MultiLabelLoader, [*rows, ["unseen", -1, -1, -1]], ["text", *names], label_column=names, ignore_labels=[-1]
    )
    assert (loader.label_names, loader.dataset.targets.tolist()) == (names, FLAGS)
    with pytest.raises(DataError, match=r"line 6: 'late' should be 0 or 1.*ignore_labels"):
        load(MultiLabelLoader, label_column=names)
    with pytest.raises(DataError, match=r"line 2: 2 labels are marked.*MultiLabelLoader"):
        load(TextClassificationLoader, label_column=names, ignore_labels=[-1])
    one_hot = load(TextClassificationLoader, rows[1:], ["text", *names], label_column=names)
    assert one_hot.dataset.targets.tolist() == [0, 1, 2]
    with pytest.raises(ConfigError, match="one label_column"):
        load(TextRegressionLoader, label_column=names)


def test_a_file_of_labels_beside_a_file_of_texts(load, tmp_path):
    (tmp_path / "texts.txt").write_text("late, again\nfine\nlate\n")
    (tmp_path / "labels.txt").write_text("1\n0\n1\n\n")
    (tmp_path / "names.txt").write_text("good\nbad\n")
    loader = load(TextClassificationLoader, files=["texts.txt", "labels.txt"], label_names_file="names.txt")
    assert (loader.label_names, loader.dataset.targets.tolist()) == (["good", "bad"], [1, 0, 1])
    (tmp_path / "labels.txt").write_text("1\n2\n1\n")
    with pytest.raises(DataError, match="line 2: the label '2' is not a number from 0 to 1"):
        load(TextClassificationLoader, files=["texts.txt", "labels.txt"], label_names_file="names.txt")
    (tmp_path / "labels.txt").write_text("1\n0\n")
    with pytest.raises(DataError, match=r"has 3 lines but .* has 2"):
        load(TextClassificationLoader, files=["texts.txt", "labels.txt"])

    for name in ("one.txt", "two.txt"):  # two tables are shards
        (tmp_path / name).write_text("text\tlabel\nlate\tbad\nfine\tgood\n")
    assert len(load(TextClassificationLoader, files=["one.txt", "two.txt"]).dataset) == 4


@pytest.mark.parametrize("spelling", ["jsonl", json.dumps, repr])
def test_an_object_of_scores_gives_its_labels(load, tmp_path, spelling):
    objects = [{"late": 1.0, "dented": True}, {"late": 0.9, "dented": 0.0}, {"dented": 1, "late": None}, {"lost": 0}]
    rows = list(zip(TEXTS, objects, strict=True))
    if spelling == "jsonl":
        (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": text, "cats": cats}) for text, cats in rows))
        loader = load(MultiLabelLoader, files="a.jsonl", label_column="cats")
    else:
        loader = load(MultiLabelLoader, [(text, spelling(cats)) for text, cats in rows])
    assert loader.label_names == ["dented", "late", "lost"]
    assert loader.dataset.targets.tolist() == [[1, 1, 0], [0, 1, 0], [1, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize("value", ['{"late": 3}', '{"late": "yes"}', "late"])
def test_an_object_of_other_things_is_refused(load, value):
    with pytest.raises(DataError, match=r"line 3: .*label_column"):
        load(MultiLabelLoader, [("a", '{"late": 1, "lost": 0}'), ("b", value)])
