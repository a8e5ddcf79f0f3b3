"""An ordinary file gives the records of a clean one, or a message that names the cause."""

import codecs
import csv
import functools
import gzip
import io
import json
import random
import re
import sys
import tracemalloc
import unicodedata

import numpy as np
import pyarrow.parquet
import pytest
import torch
from support import write_csv
from torch.nn.utils.rnn import pad_sequence

from data_loader.readers import read_records
from data_loader.text_loader import pad
from utils.errors import DataError, UserError
from utils.text import files as text_files

COLUMNS = ["text", "label"]
ROWS = [["plain", "a"], ["café, 한국어; more", "NA"], ['say "hi"', "007"], ["null", "None"]]
CLEAN = [dict(zip(COLUMNS, row, strict=True)) for row in ROWS]


def table(rows=ROWS, header=COLUMNS, **dialect):
    csv.writer(buffer := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return buffer.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.csv", columns=COLUMNS, **options):
        (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_records(path, columns=columns, **options))

    return read


@pytest.fixture
def refusal(read):
    def refusal(content, name="data.csv", **options):
        with pytest.raises(DataError) as error:
            read(content, name, **options)
        assert name in str(error.value)
        assert len(str(error.value)) < 700
        return str(error.value)

    return refusal


LINES = "".join(json.dumps(row) + "\n" for row in CLEAN)
BY_COLUMN = {name: [row[name] for row in CLEAN] for name in COLUMNS}
SAME = {
    "bom.csv": table().encode("utf-8-sig"),
    "utf16.csv": table().encode("utf-16"),
    "utf16be.csv": "\ufeff".encode("utf-16-be") + table().encode("utf-16-be"),
    "utf16-no-mark.csv": table().encode("utf-16-le"),
    "crlf.csv": table(lineterminator="\r\n"),
    "cr.csv": table(lineterminator="\r"),
    "mixed.csv": table().replace("\n", "\r\n", 1).replace("a\n", "a\r"),
    "no-end.csv": table().rstrip(),
    "semicolon.csv": table(delimiter=";"),
    "tab.csv": table(delimiter="\t"),
    "comma.tsv": table(),
    "excel.txt": table(delimiter="\t").encode("utf-16"),
    "sep.csv": "sep=;\r\n" + table(delimiter=";"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "quoted.tsv": table(delimiter="\t", quoting=csv.QUOTE_ALL),
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '" , "'),
    "padded.csv": table([[f" {text}\xa0", f"  {label} "] for text, label in ROWS], [" text ", "label "]),
    "empty-rows.csv": "\n" + table().replace("\n", "\n\n,\n , \n"),
    "empty-columns.csv": table().replace("\n", ",,,\n"),
    "trailing-comma.csv": "text,label,note\n" + table([[*row, "x", ""] for row in ROWS]).partition("\n")[2],
    "names.csv": table([row[::-1] for row in ROWS], ["LABEL", "Text"]),
    "extra.csv": table([[i, *row, "x"] for i, row in enumerate(ROWS)], ["", *COLUMNS, "note"]),
    "short-rows.csv": table(header=[*COLUMNS, "note"]),
    "title.csv": "Export, 2026; all rows\n\nby area\n" + table(),
    "title-semicolon.csv": "My data, v2;;\n" + table(delimiter=";"),
    "joined.csv": table(ROWS[:2]) + "\ufeff" + table(ROWS[2:]),
    "macos.csv": unicodedata.normalize("NFD", table()),
    "a b [1] 한글.CSV": table(),
    "data.Csv.GZ": gzip.compress(table().encode("utf-16")),
    "lines.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "lines.json": LINES,
    "lines.jsonl.gz": gzip.compress(LINES.encode()),
    "names.jsonl": LINES.replace('"text"', '" Text"'),
    "macos.jsonl": "".join(unicodedata.normalize("NFD", json.dumps(row, ensure_ascii=False)) + "\n" for row in CLEAN),
    "records.json": json.dumps(CLEAN, indent=2).encode("utf-16"),
    "records.jsonl": json.dumps(CLEAN, indent=2),
    "records.json.gz": gzip.compress(json.dumps(CLEAN).encode()),
    "wrapped.json": json.dumps({"version": 1, "data": CLEAN}),
    "columns.json": json.dumps(BY_COLUMN),
    "pandas.json": json.dumps({name: dict(enumerate(values)) for name, values in BY_COLUMN.items()}),
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_as_a_clean_file(read, name):
    assert read(SAME[name], name) == CLEAN


@pytest.mark.parametrize("content", [CLEAN, BY_COLUMN])
def test_a_json_file_of_splits(read, refusal, content):
    text = json.dumps({"name": "x", "train": [{"text": "other", "label": "b"}], "Dev": content})
    assert read(text, "splits.json", split="valid") == CLEAN
    assert "no test split. It has: train, Dev" in refusal(text, "splits.json", split="test")
    assert "several splits" in refusal(text, "splits.json")


def test_plain_text_has_a_row_a_line(read):
    text = "one\u2028two\x0cthree\x85four\r\n \n\n\t caf\u0065\u0301 "
    assert read(text, "a.nltktok", columns=None) == [{"text": "one\u2028two\x0cthree\x85four"}, {"text": "café"}]
    assert [row.line for row in read(text, "a.txt", columns=["body"])] == [1, 4]
    assert [row["body"] for row in read("a\n\nb\n", "a.txt", columns=["body"], keep_blank=True)] == ["a", "", "b"]


@pytest.mark.parametrize("name", ["big.csv", "big.tsv", "big.jsonl", "big.json"])
@pytest.mark.quick_cases(1)
def test_a_text_of_several_megabytes(read, name):
    text = ('a "line"\u2028\x0c, ' * 100 + "\n") * 4000 + "end"
    row = {"text": text, "label": "x"}
    content = json.dumps(row) if "json" in name else table([row.values()], delimiter="\t" if "tsv" in name else ",")
    assert read(f"[{content}]" if name == "big.json" else content, name) == [row]


def test_rows_know_their_lines(read):
    assert [row.line for row in read('text,label\n"a\nb",x\n\nc,y\n')] == [2, 5]
    assert [row.place[-5:] for row in read(json.dumps(CLEAN, indent=1), "a.json")] == [f"row {n}" for n in "1234"]


BARE = [
    [['"Opens and never closes', "1"], ["next", "0"], ["last", "1"]],
    [['"Opens here', "1"], ["swallowed?", "0"], ['and closes here"', "1"]],
    [['"Yes," she said.', "1"], ['"Whole"', "0"]],
    [['he is 6" tall', "1"], ['"Whole"', "0"]],
    [['"', "1"], ['""', "0"], ['a "" b', "1"]],
]


@pytest.mark.parametrize("rows", BARE)
def test_bare_quotes_in_a_tsv_are_text(read, rows):
    for order in (1, -1):
        content = "".join("\t".join(row[::order]) + "\n" for row in [COLUMNS, *rows])
        assert [list(row.values()) for row in read(content, "glue.tsv")] == rows


def test_bare_quotes_with_short_rows(read):
    rows = read('label\ttext\tnote\npos\t"Great\nneg\tawful\npos\tit is 15"\n', "a.tsv")
    assert [row["text"] for row in rows] == ['"Great', "awful", 'it is 15"']


def test_quoting_can_be_set(read):
    content = 'text\tlabel\n"a\t1\nb"\t0\n'
    assert read(content, "a.tsv", quoting="csv") == [{"text": "a\t1\nb", "label": "0"}]
    assert read(content.replace("\t", ","), quoting="none") == read(content, "a.tsv")


def random_table(rng, alphabet):
    def value():
        return "".join(rng.choices(alphabet, k=rng.randint(1, 7))).strip() or "x"

    header = [f"c{index}" for index in range(rng.randint(2, 4))]
    return header, [[value() if rng.random() < 0.9 or not i else "" for i, _ in enumerate(header)] for _ in range(25)]


@pytest.mark.parametrize("seed", range(150))
def test_any_table_in_any_dialect_reads_back(read, seed):
    rng = random.Random(seed)
    header, rows = random_table(rng, [*"ab 1,;\t\"'|\\é한😀\n\u2028", "\r\n"])
    expected = [dict(zip(header, row, strict=True)) for row in rows]
    delimiter, end = rng.choice(",;\t"), rng.choice(["\n", "\r\n", "\r"])
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    lines = [
        table([], row, delimiter=delimiter, quoting=quoting, lineterminator="\r\n")[:-2] for row in [header, *rows]
    ]
    as_json = {"ensure_ascii": rng.random() < 0.5}
    for name, text in {
        rng.choice(["t.csv", "t.tsv"]): end.join(lines) + rng.choice([end, ""]),
        "t.jsonl": end.join(json.dumps(row, **as_json) for row in expected),
        "t.json": json.dumps(expected, indent=rng.choice([None, 2]), **as_json).replace("\n", end),
        "c.json": json.dumps({key: [row[key] for row in expected] for key in header}, **as_json),
    }.items():
        content = text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
        if rng.random() < 0.3:
            name, content = f"{name}.gz", gzip.compress(content)
        assert read(content, name, columns=rng.choice([None, header])) == expected


@pytest.mark.parametrize("seed", range(40))
def test_any_tsv_with_bare_quotes_reads_back(read, seed):
    header, rows = random_table(random.Random(seed), 'ab ,"')
    content = "".join("\t".join(row) + "\n" for row in [header, *rows])
    assert [list(row.values()) for row in read(content, "t.tsv", columns=None)] == rows


def test_csv_spectrum(public_data):
    files = sorted((public_data / "csv-spectrum/csvs").glob("*.csv"))
    assert len(files) == 11
    for file in files:
        assert list(read_records(file)) == json.loads((file.parents[1] / f"json/{file.stem}.json").read_bytes())


@pytest.mark.parametrize(
    "name",
    [
        "korean-hate-speech/labeled/train.tsv",
        "korean-hate-speech/labeled/dev.tsv",
        "korean-hate-speech/test.no_label.tsv",
        "banking77/train.csv",
        "e2e-nlg/testset_w_refs.csv",
    ],
)
def test_public_tables_agree_with_the_csv_module(public_data, name):
    with (public_data / name).open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t" if name.endswith("tsv") else ","))
    tidy = [{key: unicodedata.normalize("NFC", value.strip()) for key, value in row.items()} for row in rows]
    assert list(read_records(public_data / name)) == tidy


@pytest.mark.parametrize("encoding, word", [("cp1252", "café"), ("cp949", "한국어")])
def test_another_encoding(read, refusal, encoding, word):
    rows = [["plain", "a"]] * 20_000 + [[word, "b"]]
    message = refusal(table(rows).encode(encoding))
    assert "line 20002" in message
    assert "data_loader.args.encoding" in message
    assert read(table(rows).encode(encoding), encoding=encoding)[-1]["text"] == word
    assert read(table(rows), encoding=encoding)[-1]["text"] == word  # UTF-8 after all
    assert "line 3" in refusal(f'[\n"a",\n"{word}"]'.encode(encoding), "a.json")


@pytest.mark.parametrize("name", ["a.txt", "a.json"])
@pytest.mark.parametrize(
    "encoding, damage",
    [("utf-8", b"\xc3("), ("utf-16-le", b"\x00\xd8"), ("utf-16-be", b"\xdc\x00"), ("utf-32-le", b"\x00\x00\x11\x00")],
)
def test_damaged_text_is_named_by_its_line(refusal, name, encoding, damage):
    content = ("\ufeff" + '"a"\r\n' * 30_000).encode(encoding) + damage + '"b"\n'.encode(encoding)
    for saved, suffix in ((content, ""), (gzip.compress(content), ".gz")):
        line = int(
            re.search(r"line (\d+) or soon after: not valid UTF-", refusal(saved, name + suffix, columns=None))[1]
        )
        assert line == 30_001 or (encoding != "utf-8" and 29_000 < line < 30_001)  # those are decoded a block at a time


def test_reading_registers_no_error_handler_with_python(read):
    read(table())
    with pytest.raises(LookupError):
        codecs.lookup_error("mark")


LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.mark.parametrize(
    "name, content, words",
    [
        (
            "a.csv",
            "sentence,label\na,b\n",
            "line 1: there is no column 'text'. The columns found are: 'sentence', 'lab",
        ),
        ("a.csv", "Title\nsentence;label\n" + "a;b\n" * 50, "line 2: there is no column 'text'"),
        ("a.jsonl", '{"sentence": 1, "label": 1}', "line 1: there is no column 'text'"),
        ("a.csv", "text,label\na,b\nc, and d,e\n", "line 3: too many fields"),
        ("a.tsv", 'text\tlabel\n"a\tb\nc\td\te\n', "line 3: too many fields"),
        ("a.csv", "label,text,notes\na,nice, but awful,\nb,fine,\n", "line 2: too many fields"),
        ("a.csv", "text,label,text\na,b,c\n", "two columns"),
        ("a.csv", "Text,label,TEXT\na,b,c\n", "could each be"),
        ("a.csv", 'text,label\na,b\n"c,d\ne,f\n', "line 3: a quote is never closed"),
        ("a.csv", 'text,label\n"c" she said,d\n', "line 2: a quote is never closed, or text follows a closing quote"),
        ("a.csv", "", "empty"),
        ("a.csv", "text,label\n\n", "empty"),
        ("a.json", " ", "empty"),
        ("a.json", "[]", "empty"),
        ("a.jsonl", "\n", "empty"),
        ("a.csv", LFS, "git lfs pull"),
        ("a.parquet", LFS, "git lfs pull"),
        ("a.json", "\n<!DOCTYPE html>\n<html>", "HTML page"),
        ("a.txt", "<html><body>", "HTML page"),
        ("a.jsonl", LINES + '{"text": "a", }', "line 5, column 15: broken JSON"),
        ("a.jsonl", LINES + "1", "line 5: expected a JSON object"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "'text' is repeated"),
        ("a.jsonl", '{"text": "\\ud83d", "label": 1}', "half of an emoji"),
        ("a.json", json.dumps(CLEAN, indent=1)[:-20], "line 15, column 18: broken JSON"),
        ("a.json", json.dumps(CLEAN, indent=1).replace('"NA"', "NA"), "line 8, column 12: broken JSON"),
        ("a.json", json.dumps(CLEAN)[:-1] + ",]", "trailing comma"),
        ("a.json", '{"text": ["a", "b"], "label": [1]}', "columns differ in length"),
        ("a.json", "[" * 100_000, "nested more than 100"),
        ("a.json", '{"a":' * 100_000, "nested more than 100"),
        ("a.jsonl", '{"text":' + "[" * 150 + "]" * 150 + "}", "nested more than 100"),
        ("a.csv.gz", gzip.compress(table(ROWS * 9).encode())[:-12], "cut off"),
        ("a.parquet", "PAR1 no", "not a Parquet file"),
        ("a.xlsx", "text,label", "not a zip file"),
        ("a.xls", "x", "save it as CSV"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_a_message_names_the_cause(refusal, name, content, words):
    assert words in refusal(content, name)


def test_a_title_with_no_known_columns_names_the_setting(read, refusal):
    assert "skip_rows" in refusal("Title\n" + table(), columns=None)
    assert read("Title\n" + table(), columns=None, skip_rows=1) == CLEAN


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "name, start, filler",
    [
        ("a.csv.gz", "text,label\n", "x"),
        ("a.csv.gz", 'text,label\n"', "x" * 63 + "\n"),
        ("a.jsonl.gz", '{"text": "', "x"),
        ("a.json.gz", '[{"text": "', "x"),
        ("a.json.gz", '[{"text": [', "0,"),
    ],
)
def test_a_record_past_the_limit_is_refused_in_bounded_memory(refusal, monkeypatch, request, name, start, filler):
    monkeypatch.setattr(text_files.read_lines, "__defaults__", (None, "", 2**17))
    monkeypatch.setattr("utils.text.json_files.MAX_DOCUMENT", 2**17)
    request.addfinalizer(functools.partial(csv.field_size_limit, csv.field_size_limit(2**17)))
    content, messages = (
        gzip.compress(start.encode()) + gzip.compress(filler.encode() * (2**20 // len(filler))) * 200,
        [],
    )
    assert peak_bytes(lambda: messages.append(refusal(content, name))) < 2**22
    assert "limit" in messages[0]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl"])
@pytest.mark.quick_cases(2)
def test_text_formats_are_streamed(tmp_path, name):
    row, count = {"text": '"word" ' * 1000, "label": "a"}, 1000
    content = {
        "a.csv": lambda: table([row.values()] * count),
        "a.tsv": lambda: table([row.values()] * count, delimiter="\t"),
        "a.jsonl": lambda: f"{json.dumps(row)}\n" * count,
    }[name]()
    (path := tmp_path / name).write_text(content)
    seen = []
    assert peak_bytes(lambda: seen.append(sum(1 for _ in read_records(path, split="test")))) < len(content) / 4
    assert seen == [count]


def test_parquet_xlsx_and_datasets_folders(tmp_path):
    datasets, openpyxl = pytest.importorskip("datasets"), pytest.importorskip("openpyxl")
    data = datasets.Dataset.from_list(CLEAN)
    data.to_parquet(tmp_path / "a.PARQUET")
    data.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=data.select([0]), val=data.class_encode_column("label")).save_to_disk(tmp_path / "all")
    book = openpyxl.Workbook()
    for row in [["A title"], [], ["Text", "Label", None], *ROWS]:
        book.active.append(row)
    for row in [COLUMNS, [12, 1.0], [None, None], ["x", 2.5]]:
        (book["Numbers"] if "Numbers" in book else book.create_sheet("Numbers")).append(row)
    book.save(tmp_path / "a.xlsx")
    assert list(read_records(tmp_path / "a.xlsx", columns=COLUMNS, sheet="Sheet")) == CLEAN
    for name in ("a.PARQUET", "one", "all"):
        assert list(read_records(tmp_path / name, columns=COLUMNS, split="valid")) == CLEAN
    numbers = read_records(tmp_path / "a.xlsx", sheet="numbers")
    assert [(row.line, *row.values()) for row in numbers] == [(2, "12", "1"), (4, "x", "2.5")]
    with pytest.raises(DataError, match="It has: Sheet, Numbers"):
        list(read_records(tmp_path / "a.xlsx", sheet="none"))


@pytest.mark.parametrize("name, module", [("a.parquet", "pyarrow.parquet"), ("a.xlsx", "openpyxl")])
def test_a_missing_extra_gives_the_install_command(read, monkeypatch, name, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=r'pip install "\.\[data\]"'):
        read("x", name)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("make_row", [list, np.array, torch.tensor])
@pytest.mark.parametrize(
    "rows, dtype",
    [
        ([[0.25, 0.9, 1.7], [], [2.5]], torch.float32),
        ([[1], [2, 0.5]], torch.float32),
        ([[], [2**40 + 1, 5], [7]], torch.int64),
        ([[True, False], [True]], torch.int64),
        ([[], []], torch.int64),
    ],
)
def test_padding_keeps_floats_and_ids(rows, dtype, make_row, side):
    tensors = [torch.tensor(row, dtype=dtype) for row in rows]
    expected = pad_sequence(tensors, batch_first=True, padding_value=-1, padding_side=side)
    padded = pad([make_row(row) for row in rows], -1, left=side == "left")
    torch.testing.assert_close(padded, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["rows.csv", "rows.tsv", "rows.jsonl", "rows.json", "rows.parquet", "rows.txt"])
def test_a_verbatim_column_is_neither_trimmed_nor_normalised(tmp_path, name):
    texts = ["  cafe\u0301 ", " x"]
    rows = [{"label": " a ", "text": text} for text in texts]
    path = tmp_path / name
    columns = ["label", "text"]
    if name.endswith("sv"):
        write_csv(path, [row.values() for row in rows], columns, delimiter={"c": ",", "t": "\t"}[name[-3]])
    elif name.endswith("jsonl"):
        path.write_text("\n".join(map(json.dumps, rows)))
    elif name.endswith("json"):
        path.write_text(json.dumps(rows))
    elif name.endswith("parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        path.write_bytes("\r\n".join(texts).encode())
        columns = ["text"]
    records = list(read_records(path, columns=columns, verbatim=["text"]))
    assert [record["text"] for record in records] == texts
    assert all(record.get("label", "a") == "a" for record in records)
    assert [record["text"] for record in read_records(path, columns=columns)] == ["caf\xe9", "x"]


@pytest.mark.parametrize("content", ["text, label\na,  b\n", "```csv\ntext,label\na, b\n```\n"])
def test_padded_separators_and_a_markdown_fence_change_no_verbatim_text(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    rows = read_records(tmp_path / "a.csv", columns=["text", "label"], verbatim=["label"])
    assert list(rows) == [{"text": "a", "label": " b"}]
