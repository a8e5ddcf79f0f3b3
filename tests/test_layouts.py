"""Files as they are published: each layout gives the rows of a plain CSV file, or an error with the setting for it."""

import bz2
import gzip
import json
import lzma
import shlex
import zipfile

import pytest

from data_loader.readers import read_records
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


HEADLESS = {
    "a.tsv": "".join(f"{number}\t{label}\t{text}\n" for number, (text, label) in enumerate(ROWS)),
    "a.csv": "".join(f'{number},{label},"{text}"\n' for number, (text, label) in enumerate(ROWS)),
    "a": "".join(f"{number}|{label}|{text}\n" for number, (text, label) in enumerate(ROWS)),
    "a.json": json.dumps([[number, label, text] for number, (text, label) in enumerate(ROWS)]),
    "a.jsonl": "".join(json.dumps([number, label, text]) + "\n" for number, (text, label) in enumerate(ROWS)),
}


def test_given_names_suit_a_file_with_a_header_or_with_texts_alone_and_no_other(write):
    header = ["id", "label", "text"]
    assert read(write("a.csv", CSV), header=header) == CLEAN
    assert read(write("a.txt", "one, two\nthree\n"), ["text"], header=header) == [
        {"text": "one, two"},
        {"text": "three"},
    ]
    assert read(write("b.txt", HEADLESS["a.tsv"]), ["text"], header=header) == [{"text": text} for text, _ in ROWS]
    with pytest.raises(DataError, match=r"(?s)line 1: data_loader.args.columns .*calm \| flat"):
        read(write("b.tsv", "calm\tflat\nrough\twet\n"), header=header)
    with pytest.raises(DataError, match=r"data_loader.args.columns .* list text"):
        read(write("c.tsv", HEADLESS["a.tsv"]), header=["id", "label", "body"])
    with pytest.raises(DataError, match=r"row 2: .*found \[2\].*data_loader.args.columns"):
        read(write("a.jsonl", '[1, "a", "b"]\n[2]\n'), header=header)


def test_nested_fields_go_by_dotted_path(write):
    rows = [{"task": {"body": text}, "marks": [{"picked": [label]}], "a.b": 1} for text, label in ROWS]
    path = write("a.json", json.dumps([*rows, {"task": {"body": "new"}, "marks": []}]))
    records = read(path, ["task.body", "marks.0.picked.-1", "a.b"])
    assert [list(record.values()) for record in records] == [*([*row, 1] for row in ROWS), ["new", None, None]]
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
    with pytest.raises(DataError) as error:
        read(path)
    key, quote = parse_override(shlex.split(str(error.value).rpartition("--set ")[2])[0])
    assert key == "data_loader.args.quote" and read(path, quote=quote) == CLEAN
    assert read(write("b.csv", "text,label\n'a \"b\",\nc',x\n"), quote="'") == [{"text": 'a "b",\nc', "label": "x"}]


PACKERS = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, ".zip": None}


def packed(write, suffix, content):
    if suffix == ".zip":
        return zipped(write("a.zip", ""), {"set/a.csv": content, "README.txt": "hello", "__MACOSX/set/._a.csv": "x"})
    return write(f"a.csv{suffix}", PACKERS[suffix](content.encode()))


@pytest.mark.parametrize("suffix", PACKERS)
def test_compressed_files_are_streamed_under_the_same_limits(write, suffix):
    path = packed(write, suffix, CSV)
    assert read(path) == CLEAN
    for size in (1, len(path.read_bytes()) // 2):
        cut_off = write(f"cut/{path.name}", path.read_bytes()[: size + 2])
        with pytest.raises(DataError, match="cut off"):
            read(cut_off)
    with pytest.raises(DataError, match="line 5: one record is over the limit"):
        read(packed(write, suffix, CSV + "a" * (text_files.MAX_RECORD + 1)))


def test_a_file_in_an_archive_is_named_as_a_path(write):
    members = {
        "train-10.csv": CSV,
        "train-2.csv": CSV + "last,calm\n",
        "test.jsonl.gz": gzip.compress(b'{"text": "a"}'),
    }
    archive = zipped(write("all.zip", ""), members)
    with pytest.raises(DataError, match=r"3 data files: train-10\.csv.*Name one, as in .*all\.zip/"):
        read(archive)
    shards = find_files(str(archive), "train-*.csv", {"all.zip": sha256_of(archive)})
    assert [len(read(path)) for path in shards] == [4, 3]
    assert sha256_of(shards[1]) == sha256_of(write("plain.csv", CSV))
    assert read(archive / "test.jsonl.gz", ["text"]) == [{"text": "a"}]
    with pytest.raises(DataError, match=r"holds no file tset\.jsonl\.gz\. Did you mean"):
        find_files(None, f"{archive}/tset.jsonl.gz")
    with pytest.raises(DataError, match="sha256"):
        find_files(str(archive), "train-2.csv", {"all.zip": "0" * 64})


def test_rows_above_the_header_are_never_dropped_in_silence(write):
    with pytest.raises(DataError, match=r"(?s)line 2: .*above the header.*wet \| calm.*skip_rows=1"):
        read(write("a.csv", "wet,calm\n" + CSV))
    assert read(write("a.csv", "wet,calm\n" + CSV), skip_rows=1) == CLEAN
    assert read(write("b.csv", "Exported,Monday\n\n" + CSV)) == CLEAN
    for above in ("Exported,Monday\n", "1,cold pie\n2,awful wait\n\n"):
        with pytest.raises(DataError, match="skip_rows"):
            read(write("c.csv", above + CSV))


def test_values_under_empty_names_are_refused(write):
    lines = ["text,label,,", f"{ROWS[0][0]},calm,,", f"{ROWS[1][0]},rough,more,", f"{ROWS[2][0]},calm,,"]
    with pytest.raises(DataError, match="line 3: too many fields"):
        read(write("a.csv", "\n".join(lines)))


def test_a_stray_return_or_nul_is_part_of_its_line(write, capsys):
    assert read(write("a.txt", "one\r two\nthree\0four\r\nfive\n"), ["text"]) == [
        {"text": text} for text in ("one  two", "three\0four", "five")
    ]
    assert not capsys.readouterr().err
    assert len(read(write("old_mac.txt", "one\rtwo\rthree\r\n"), ["text"])) == 3
    with pytest.raises(DataError, match=r"line 2 .*NUL bytes"):
        read(write("b.txt", "one\ntw\0\0\0\0"), ["text"])


def test_a_txt_table_is_one_even_for_a_single_column(write):
    table = "id\tbody\n" + "".join(f"{number}\t{text}\n" for number, (text, _) in enumerate(ROWS))
    assert read(write("a.txt", table), ["body"]) == [{"body": text} for text, _ in ROWS]
    assert len(read(write("a.txt", table), ["body"], format="text")) == 4
    assert len(read(write("b.txt", "text, and more\nplain words\n"), ["text"])) == 2
