"""Files as they are published: each layout gives the rows of a plain CSV file, or an error with the setting for it."""

import bz2
import gzip
import json
import lzma
import re
import shlex
import zipfile

import pytest
from support import write_csv

from data_loader.data_files import DataFiles
from data_loader.readers import holds_splits, read_records
from data_loader.sources import find_files
from utils.config.read import parse_override
from utils.errors import DataError
from utils.files import sha256_of
from utils.log import start_logging
from utils.text import files as text_files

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


def zipped(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def advised(path, **settings):
    """The settings that the error tells the user to paste."""
    files = DataFiles({"train": str(path)}, None, None, False)
    files.name_columns(**settings)
    with pytest.raises(DataError) as error:
        list(files.read("train", list(settings.values())))
    words = shlex.split(" ".join(re.findall(r"--set .*", str(error.value))))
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
    assert read(path, header=settings["columns"]) == CLEAN


def test_given_names_suit_a_file_with_a_header_or_with_texts_alone_and_no_other(write):
    header = ["id", "label", "text"]
    assert read(write("a.csv", CSV), header=header) == CLEAN
    assert read(write("a.txt", "one, two\nthree\n"), ["text"], header=header) == [
        {"text": "one, two"},
        {"text": "three"},
    ]
    assert read(write("b.txt", HEADLESS["a.tsv"]), ["text"], header=header) == [{"text": text} for text, _ in ROWS]
    with pytest.raises(DataError, match="has 3 names, but the rows have 2"):
        read(write("b.tsv", "calm\tflat\nrough\twet\n"), header=header)
    with pytest.raises(DataError, match="does not list 'text'"):
        read(write("c.tsv", HEADLESS["a.tsv"]), header=["id", "label", "body"])
    with pytest.raises(DataError, match="line 2: this row has 1 values"):
        read(write("a.jsonl", '[1, "a", "b"]\n[2]\n'), header=header)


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


def test_nested_fields_go_by_dotted_path(write):
    rows = [{"task": {"body": text}, "marks": [{"picked": [label]}], "a.b": 1} for text, label in ROWS]
    path = write("a.json", json.dumps([*rows, {"task": {"body": "new"}, "marks": []}]))
    records = read(path, ["task.body", "marks.0.picked.-1", "a.b"])
    assert [list(record.values()) for record in records] == [*([*row, 1] for row in ROWS), ["new", None, None]]
    assert advised(path, text_column="text", label_column="label")[0]["text_column"] == "task.body"
    with pytest.raises(DataError, match=r"no column 'task\.bodi'"):
        read(path, ["task.bodi"])


@pytest.mark.parametrize("count", [3, 12_000])
def test_records_keyed_by_id_are_rows_and_pandas_columns_are_not(write, count):
    by_id = {f"0{number}": CLEAN[number % 3] for number in range(count)}
    assert read(write("a.json", json.dumps(by_id)), ["id", *COLUMNS]) == [{"id": k, **row} for k, row in by_id.items()]
    assert len(read(write("b.json", json.dumps({"train": by_id, "test": {}})), split="train")) == count
    by_column = {name: {str(number): row[name] for number, row in enumerate(CLEAN)} for name in COLUMNS}
    assert read(write("c.json", json.dumps(by_column))) == read(write("c.json", json.dumps(by_column)), None) == CLEAN


def test_another_quote_character(write):
    path = write(
        "a.csv", "text;label\nthe ferry left on time;calm\n'it''s rough; we turned back';rough\na flat grey sea;calm"
    )
    assert read(path, **advised(path, text_column="text", label_column="label")[0]) == CLEAN
    assert read(write("b.csv", "text,label\n'a \"b\",\nc',x\n"), quote="'") == [{"text": 'a "b",\nc', "label": "x"}]


def test_fasttext_lines(write):
    lines = "".join(f"__label__{label} {text}\n" for text, label in ROWS)
    assert read(write("a.txt", lines)) == CLEAN
    assert read(write("a.txt", lines), ["text"]) == [{"text": text} for text, _ in ROWS]
    assert read(write("b.train", "__label__a __label__b wet\n")) == [{"text": "wet", "label": ["a", "b"]}]


def test_a_folder_for_each_class(write, tmp_path, capsys):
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
    assert find_files(None, str(folder / "train")) == [folder / "train/urls.txt"]
    assert 'format to "folders"' in capsys.readouterr().err
    assert find_files(None, str(folder / "train"), class_folders=True) == [folder / "train"]
    write("tables/2020/a.csv", CSV)
    with pytest.raises(DataError, match="name the glob"):
        read(tmp_path / "tables")


PACKERS = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, ".zip": None}


def packed(write, suffix, content):
    if suffix == ".zip":
        return zipped(write("a.zip", ""), {"set/a.csv": content, "README.txt": "hello", "__MACOSX/set/._a.csv": "x"})
    return write(f"a.csv{suffix}", PACKERS[suffix](content.encode()))


@pytest.mark.parametrize("suffix", PACKERS)
def test_compressed_files_are_streamed_under_the_same_limits(write, suffix, monkeypatch):
    path = packed(write, suffix, CSV)
    assert read(path) == CLEAN
    for size in (1, len(path.read_bytes()) // 2):
        cut_off = write(f"cut/{path.name}", path.read_bytes()[: size + 2])
        with pytest.raises(DataError, match="cut off"):
            read(cut_off)
    monkeypatch.setattr(text_files, "MAX_RECORD", 1000)
    with pytest.raises(DataError, match="line 5: one record is over the limit"):
        read(packed(write, suffix, CSV + "a" * 10**6))


def test_a_file_in_an_archive_is_named_as_a_path(write):
    members = {
        "train-10.csv": CSV,
        "train-2.csv": CSV + "last,calm\n",
        "test.jsonl.gz": gzip.compress(b'{"text": "a"}'),
    }
    archive = zipped(write("all.zip", ""), members)
    with pytest.raises(DataError, match=r"several files.*Name one, as in .*all\.zip/train-10\.csv"):
        read(archive)
    shards = find_files(str(archive), "train-*.csv", {"all.zip": sha256_of(archive)})
    assert [len(read(path)) for path in shards] == [4, 3]
    assert sha256_of(shards[1]) == sha256_of(write("plain.csv", CSV))
    assert read(archive / "test.jsonl.gz", ["text"]) == [{"text": "a"}]
    with pytest.raises(DataError, match=r"holds no file tset\.jsonl\.gz\. Did you mean"):
        find_files(None, f"{archive}/tset.jsonl.gz")
    with pytest.raises(DataError, match="sha256"):
        find_files(str(archive), "train-2.csv", {"all.zip": "0" * 64})


def test_a_column_assigns_rows_to_splits(write, capsys):
    path = write_csv(
        write("a.csv", ""),
        [[*row, s] for row, s in zip(ROWS, ["Train", "dev", "test"], strict=True)],
        [*COLUMNS, "split"],
    )
    assert read(path, split="train") == read(path, split="train") == CLEAN
    assert capsys.readouterr().err.count("--set data_loader.args.split_column=split") == 1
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


def test_rows_above_the_header_are_never_dropped_in_silence(write, capsys):
    with pytest.raises(DataError, match=r"(?s)header is on line 2.*wet \| calm.*skip_rows=1"):
        read(write("a.csv", "wet,calm\n" + CSV))
    assert read(write("a.csv", "wet,calm\n" + CSV), skip_rows=1) == CLEAN
    assert read(write("b.csv", "Exported,Monday\n" + CSV)) == CLEAN
    assert "Exported | Monday" in capsys.readouterr().err


def test_values_under_empty_names_are_counted(write, capsys):
    lines = ["text,label,,", f"{ROWS[0][0]},calm,,", f"{ROWS[1][0]},rough,more,", f"{ROWS[2][0]},calm,,"]
    assert read(write("a.csv", "\n".join(lines))) == CLEAN
    assert "1 rows have values in columns with no name" in capsys.readouterr().err


def test_a_stray_return_or_nul_is_part_of_its_line(write, capsys):
    assert read(write("a.txt", "one\r two\nthree\0four\r\nfive\n"), ["text"]) == [
        {"text": text} for text in ("one  two", "three\0four", "five")
    ]
    assert "1 lines hold a carriage return" in capsys.readouterr().err
    assert len(read(write("old_mac.txt", "one\rtwo\rthree\r\n"), ["text"])) == 3
    with pytest.raises(DataError, match="line 2: NUL bytes"):
        read(write("b.txt", "one\ntw\0\0\0\0"), ["text"])


def test_a_txt_table_is_one_even_for_a_single_column(write):
    table = "id\tbody\n" + "".join(f"{number}\t{text}\n" for number, (text, _) in enumerate(ROWS))
    assert read(write("a.txt", table), ["body"]) == [{"body": text} for text, _ in ROWS]
    assert len(read(write("a.txt", table), ["body"], format="text")) == 4
    assert len(read(write("b.txt", "text, and more\nplain words\n"), ["text"])) == 2
