"""Rarer layouts give the rows of a plain CSV file, and a missing column gets the settings that read it."""

import json
import re
import shlex

import pytest
from support import write_csv

from data_loader.data_files import DataFiles
from data_loader.readers import holds_splits, read_records
from data_loader.sources import find_files
from utils.config.read import parse_override
from utils.errors import DataError
from utils.log import start_logging

COLUMNS = ["text", "label"]
ROWS = [["the ferry left on time", "calm"], ["it's rough; we turned back", "rough"], ["a flat grey sea", "calm"]]
CLEAN = [dict(zip(COLUMNS, row, strict=True)) for row in ROWS]
CSV = "text,label\n" + "".join(f"{text},{label}\n" for text, label in ROWS)


@pytest.fixture
def write(tmp_path):
    start_logging(main_process=True)

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def read(path, columns=COLUMNS, **options):
    return list(read_records(path, columns=columns, **options))


def advised(path, **settings):
    """The settings that the error's last line tells the user to paste."""
    files = DataFiles({"train": str(path)}, None, None, False)
    files.name_columns(**settings)
    with pytest.raises(DataError) as error:
        list(files.read("train", list(settings.values())))
    words = shlex.split(" ".join(re.findall(r"--set .*", str(error.value).splitlines()[-1])))
    changes = dict(parse_override(word) for word in words[1::2])
    return {key.removeprefix("data_loader.args."): value for key, value in changes.items()}, str(error.value)


HEADLESS = {
    "a.tsv": "".join(f"{number}\t{label}\t{text}\n" for number, (text, label) in enumerate(ROWS)),
    "a.csv": "".join(f'{number},{label},"{text}"\n' for number, (text, label) in enumerate(ROWS)),
    "a": "".join(f"{number}|{label}|{text}\n" for number, (text, label) in enumerate(ROWS)),
    "a.json": json.dumps([[number, label, text] for number, (text, label) in enumerate(ROWS)]),
    "a.jsonl": "".join(json.dumps([number, label, text]) + "\n" for number, (text, label) in enumerate(ROWS)),
}


@pytest.mark.parametrize("name", HEADLESS)
def test_with_no_header_the_error_shows_the_rows_and_the_setting_that_reads_them(write, name):
    path = write(name, HEADLESS[name])
    settings, message = advised(path, text_column="text", label_column="label")
    assert ROWS[0][0] in message
    if "json" in name:  # whose values are known by their places
        rows = read(path, [settings["text_column"], settings["label_column"]])
        assert [list(row.values()) for row in rows] == ROWS
    else:
        assert read(path, header=settings["columns"]) == CLEAN


def test_other_names_get_the_likely_settings(write):
    path = write_csv(write("a.csv", ""), [[7, *row] for row in ROWS], ["trip_id", "remark", "state"])
    settings, message = advised(path, text_column="text", label_column="label")
    assert settings == {"text_column": "remark", "label_column": "state"}
    assert "'trip_id', 'remark', 'state'" in message


def test_columns_that_come_in_sets_are_suggested_together(write):
    path = write("a.csv", "text,wet,cold\nrain all day,1,0\nfrost,0,1\n")
    assert advised(path, text_column="text", label_column="label")[0] == {"label_column": ["wet", "cold"]}
    path = write("b.csv", "instruction,input,output\nName the weather.,rain all day,wet\n")
    expected = {"input_column": ["instruction", "input"], "target_column": "output"}
    assert advised(path, input_column="text", target_column="target")[0] == expected


def test_a_nested_field_is_suggested_by_its_dotted_path(write):
    rows = [{"task": {"body": text}, "marks": [{"picked": [label]}], "a.b": 1} for text, label in ROWS]
    path = write("a.json", json.dumps([*rows, {"task": {"body": "new"}, "marks": []}]))
    assert advised(path, text_column="text", label_column="label")[0]["text_column"] == "task.body"


def test_fasttext_lines(write):
    lines = "".join(f"__label__{label} {text}\n" for text, label in ROWS)
    assert read(write("a.txt", lines)) == CLEAN
    assert read(write("a.txt", lines), ["text"]) == [{"text": text} for text, _ in ROWS]
    assert read(write("b.train", "__label__a __label__b wet\n")) == [{"text": "wet", "label": ["a", "b"]}]


def test_a_folder_for_each_class(write, tmp_path):
    for number, (text, label) in enumerate(ROWS):
        write(f"sea/train/{label}/{number}.txt", f"{text}\nmore")
    write("sea/train/calm/.DS_Store", b"\0\0")
    write("sea/test/rough/9", "waves")
    (folder,) = find_files(None, str(tmp_path / "sea"))
    assert holds_splits(folder) == ["test", "train"]
    assert [[row["text"], row["label"]] for row in read(folder, split="train")] == [
        [f"{text}\nmore", label] for text, label in (ROWS[0], ROWS[2], ROWS[1])
    ]
    write("sea/train/urls.txt", "not data")
    with pytest.raises(DataError, match='format to "folders"'):
        find_files(None, str(folder / "train"))
    assert find_files(None, str(folder / "train"), class_folders=True) == [folder / "train"]
    write("tables/2020/a.csv", CSV)
    with pytest.raises(DataError, match="name the glob"):
        read(tmp_path / "tables")


def test_a_column_assigns_rows_to_splits(write, capsys):
    path = write_csv(
        write("a.csv", ""),
        [[*row, s] for row, s in zip(ROWS, ["Train", "dev", "test"], strict=True)],
        [*COLUMNS, "split"],
    )
    with pytest.raises(DataError, match=r"--set data_loader\.args\.split_column=split"):
        read(path, split="train")
    assert holds_splits(path, split_column="split") == ["train", "valid", "test"]
    for row, split in zip(CLEAN, ("train", "valid", "test"), strict=True):
        assert read(path, split=split, split_column="split") == [row]
    assert read(write("b.csv", CSV), split="test", split_column="split") == CLEAN
    with pytest.raises(DataError, match="no column 'split'"):
        read(write("b.csv", CSV), split="train", split_column="split")

    path = write_csv(path, [[*row, number] for number, row in enumerate(ROWS, 1)], [*COLUMNS, "part"])
    with pytest.raises(DataError, match=r"line 2: 'part' is '1'.*split_values"):
        read(path, split="train", split_column="part")
    assert read(path, split="train", split_column="part", split_values={"train": [1, 3]}) == CLEAN[::2]
    assert "'2' are in no split" in capsys.readouterr().err


def test_shards_may_each_hold_some_of_the_splits(write, tmp_path):
    write_csv(tmp_path / "a.csv", [[*ROWS[0], "train"]], [*COLUMNS, "split"])
    write_csv(tmp_path / "b.csv", [[*ROWS[1], "test"]], [*COLUMNS, "split"])
    files = DataFiles({"train": "*.csv"}, str(tmp_path), None, False, split_column="split")
    files.add_inner_splits()
    assert [list(files.read(split, COLUMNS)) for split in files.patterns] == [CLEAN[:1], CLEAN[1:2]]
