"""Every layout of tagged text gives the same sentences, and bad input names its line."""

import csv
import gzip
import json
import unicodedata

import pytest
from support import write_csv

from recipes.tagging.loader import TaggingLoader
from recipes.tagging.schemes import entities_of
from utils.errors import UserError
from utils.pretrained import UntrainedTokenizer

WORDS = [["#", '"', "New", "York", "#news"], ['"Linux', "is", "1.0"]]
TAGS = [["O", "O", "B-place", "I-place", "O"], ["B-product", "O", "O"]]
NAMES = ["O", "B-product", "I-product", "B-place", "I-place"]
NUMBERS = [[NAMES.index(tag) for tag in tags] for tags in TAGS]
EXPECTED = list(zip(WORDS, TAGS, strict=True))


def loader_of(path, **args):
    files = {"train": str(path), "valid": str(path)}
    return TaggingLoader(UntrainedTokenizer("word", {}), data_files=files, batch_size=2, **args)


def sentences_of(path, **args):
    return loader_of(path, **args).valid_dataset.sentences


def read(path, **args):
    return [(sentence.words, sentence.tags) for sentence in sentences_of(path, **args)]


def write(path, text):
    path.write_bytes(text.encode())
    return path


def write_json_lines(path, rows):
    return write(path, "".join(json.dumps(row) + "\n" for row in rows))


def conll(line="{word}\t{tag}", separator="\n", start="", tags=TAGS):
    blocks = []
    for words, row in zip(WORDS, tags, strict=True):
        pairs = enumerate(zip(words, row, strict=True), 1)
        blocks.append(start + "".join(line.format(n=n, word=word, tag=tag) + "\n" for n, (word, tag) in pairs))
    return separator.join(blocks)


@pytest.mark.parametrize(
    ("name", "text", "args"),
    [
        ("a.conll", conll(), {}),
        ("a.txt", conll("{word} {tag}"), {}),
        ("eng.train", conll("{word} NN I-NP {tag}", start="-DOCSTART- -X- -X- O\n\n"), {}),
        ("a.conll", conll(separator="-DOCSTART-\n"), {}),
        ("a.conll", "\ufeff\n" + conll(separator="\t \n\xa0\n\n").replace("\n", "\r\n").rstrip(), {}),
        ("a.conll", conll("  {word:10}   {tag} \t"), {}),
        ("a.conll", conll("{word}\t{tag}\tNN"), {"tag_column": 2}),
        ("a.conll", conll("{tag} {word}"), {"token_column": -1, "tag_column": 1}),
        ("a.iob2", conll("{n}\t{word}\t{tag}\t-", start="# sent_id = 7\n"), {"token_column": 2, "tag_column": 3}),
        ("a.conll", conll("{word} _ _ {tag}", start="# id 5e1f\tdomain=en\n"), {}),
        ("a.conll", conll(tags=NUMBERS), {"label_names": NAMES}),
        ("a.tsv", conll(), {"format": "conll"}),
    ],
)
def test_conll_as_published(tmp_path, name, text, args):
    assert read(write(tmp_path / name, text), **args) == EXPECTED


def test_a_token_may_be_blank_or_hold_a_space(tmp_path):
    path = tmp_path / "a.conll.gz"
    path.write_bytes(gzip.compress("New York\tB-place\n\xa0\tO\n\tO\n\u200b\tO\n".encode()))
    assert read(path) == [(["New York", "\xa0", "", "\u200b"], ["B-place", "O", "O", "O"])]


CONLLU = """# newdoc id = a
# text = Vámonos al mar
1-2\tVámonos\t_\t_\t_\t_\t_\t_\t_\t_
1\tVamos\tir\tVERB\tv\t_\t0\troot\t_\t_
2\tnos\tyo\tPRON\tp\t_\t1\tobj\t_\t_
2.1\tir\tir\tVERB\tv\t_\t_\t_\t_\t_
3\t#\t#\tSYM\ts\t_\t1\tdep\t_\t_
4\t10 000\t10 000\tNUM\tn\t_\t1\tobl\t_\tSpaceAfter=No

"""


def test_conllu_gives_its_words_and_any_column(tmp_path):
    path = write(tmp_path / "a.conllu", CONLLU)
    assert read(path) == [(["Vamos", "nos", "#", "10 000"], ["VERB", "PRON", "SYM", "NUM"])]
    assert loader_of(path).scheme == "plain"
    assert read(path, tag_column="XPOS")[0][1] == ["v", "p", "s", "n"]


def test_lists_as_names_or_numbers(tmp_path):
    named = [{"id": 1, "tokens": words, "tags": tags} for words, tags in EXPECTED]
    numbered = [{"tokens": words, "ner_tags": tags} for words, tags in zip(WORDS, NUMBERS, strict=True)]
    assert read(write_json_lines(tmp_path / "a.jsonl", named)) == EXPECTED
    assert read(write_json_lines(tmp_path / "b.jsonl", numbered), label_names=NAMES) == EXPECTED
    assert read(write_csv(tmp_path / "pandas.csv", EXPECTED, ["Words", "pos"]), tag_column="pos") == EXPECTED


def test_numbers_take_the_names_that_datasets_stored(tmp_path):
    datasets = pytest.importorskip("datasets")
    tags = datasets.List(datasets.ClassLabel(names=NAMES))
    features = datasets.Features({"tokens": datasets.List(datasets.Value("string")), "ner_tags": tags})
    table = datasets.Dataset.from_dict({"tokens": WORDS, "ner_tags": NUMBERS}, features)
    table.to_parquet(tmp_path / "a.parquet")
    datasets.DatasetDict({"train": table, "validation": table}).save_to_disk(tmp_path / "folder")
    assert read(tmp_path / "a.parquet") == read(tmp_path / "folder") == EXPECTED


@pytest.mark.parametrize("id_on_every_row", [True, False])
def test_a_table_with_a_token_a_row(tmp_path, id_on_every_row):
    rows = []
    for number, (words, tags) in enumerate(EXPECTED):
        for index, (word, tag) in enumerate(zip(words, tags, strict=True)):
            rows.append([f"Sentence: {number}" if id_on_every_row or index == 0 else "", word, "NN", tag])
    header = ["Sentence #", "Word", "POS", "Tag"]
    assert read(write_csv(tmp_path / "a.csv", rows, header)) == EXPECTED
    assert read(write_csv(tmp_path / "title.csv", [header, *rows], ["Our corpus"], delimiter=";")) == EXPECTED
    assert read(write_csv(tmp_path / "typed.csv", rows, ["Sentence ID", "token", "pos", "NER tag"])) == EXPECTED
    unquoted = {"delimiter": "\t", "quoting": csv.QUOTE_NONE, "quotechar": None}
    assert read(write_csv(tmp_path / "a.tsv", rows, header, **unquoted)) == EXPECTED


TEXT = unicodedata.normalize("NFD", "  👩‍👩‍👧 Café Müller,\r\nin São Paulo. ")
CAFE, CITY = (unicodedata.normalize("NFD", name) for name in ("Café Müller", "São Paulo"))
SPANS = [(TEXT.index(name), TEXT.index(name) + len(name), kind) for name, kind in [(CITY, "place"), (CAFE, "shop")]]
AS_LABEL_STUDIO = [{"start": a, "end": b, "text": TEXT[a:b], "labels": [kind]} for a, b, kind in SPANS]


def entities_in(sentence):
    found = entities_of(sentence.tags, "bio")
    return [(sentence.text[sentence.offsets[a, 0] : sentence.offsets[b - 1, 1]], kind) for a, b, kind in found]


@pytest.mark.parametrize(
    "row",
    [
        {"text": TEXT, "label": SPANS},
        {"text": TEXT, "entities": [{"start_offset": a, "end_offset": b, "label": kind} for a, b, kind in SPANS]},
        {
            "text": TEXT,
            "tokens": [{"text": "Café", "id": 0}],
            "spans": [{"start": a, "end": b, "label": kind} for a, b, kind in SPANS],
        },
        {"text": TEXT, "label": AS_LABEL_STUDIO},
        {
            "data": {"text": TEXT},
            "annotations": [{"result": [{"type": "labels", "value": span} for span in AS_LABEL_STUDIO]}],
        },
    ],
)
def test_spans_count_characters_of_the_text_as_it_is(tmp_path, row):
    (sentence,) = sentences_of(write(tmp_path / "a.json", json.dumps([row])))
    assert sentence.text == TEXT
    assert entities_in(sentence) == [(CAFE, "shop"), (CITY, "place")]
    assert not sentence.inexact


def test_spans_in_a_table_and_rows_without_any(tmp_path, messages):
    table = write_csv(tmp_path / "a.csv", [["no names", ""], [TEXT, json.dumps(SPANS)]], ["text", "spans"])
    rows = [{"text": "no names"}, {"text": TEXT, "spans": SPANS}, {"text": "Paris", "answer": "reject"}]
    for path in (table, write_json_lines(tmp_path / "a.jsonl", rows)):
        assert list(map(entities_in, sentences_of(path))) == [[], [(CAFE, "shop"), (CITY, "place")]]
    assert any("1 rows are left out" in message and "line 3" in message for message in messages)


def test_spans_off_token_boundaries_are_counted(tmp_path, messages):
    rows = [
        {"text": "in Seoul", "spans": [[3, 8, "place"]]},
        {"text": "서울에서 Parisian AB", "spans": [[0, 2, "place"], [5, 10, "place"], [14, 15, "x"], [15, 16, "x"]]},
    ]
    path = write_json_lines(tmp_path / "a.jsonl", rows)
    with pytest.raises(UserError, match=r"line 2: 4 of 5 spans .*split_on"):
        loader_of(path)
    ((_, target),) = loader_of(path, split_on="script").split_validation()
    assert (target["labels"] > 0).sum() == 1
    assert any("4 of 5 spans" in message and "line 2" in message for message in messages)
    by_character = sentences_of(path, split_on="characters")[1]
    assert [text for text, _ in entities_in(by_character)] == ["서울", "Paris", "A", "B"]


@pytest.mark.parametrize(("text", "start", "end"), [("わたしはトーキョーにいきます", 4, 9), ("ไปกรุงเทพวันนี้", 2, 9)])
def test_a_script_without_spaces_is_tagged_by_character(tmp_path, text, start, end):
    (sentence,) = sentences_of(write_json_lines(tmp_path / "a.jsonl", [{"text": text, "spans": [[start, end, "x"]]}]))
    assert entities_in(sentence) == [(text[start:end], "x")]


GOOD_LISTS = '{"tokens": ["a"], "tags": ["B-x"]}\n'
GOOD_SPANS = '{"text": "a", "spans": [[0, 1, "x"]]}\n'


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.jsonl", GOOD_LISTS + '{"tokens": ["a", "b"], "tags": ["O"]}', "line 2: there are 2 tokens but 1 tags"),
        ("a.jsonl", GOOD_LISTS + '{"tokens": ["a"], "tags": [null]}', "line 2: a tag should be"),
        ("a.jsonl", GOOD_LISTS + '{"tokens": [["a"]], "tags": ["O"]}', "line 2: a token should be"),
        ("a.jsonl", GOOD_LISTS + '{"tokens": "a", "tags": ["O"]}', "line 2: 'tokens' should be a list"),
        ("a.jsonl", GOOD_LISTS + '{"tokens": ["a"]}', "line 2: 'tags' is empty"),
        ("a.jsonl", GOOD_LISTS + '{"tokens": ["a"], "tags": [3]}', "line 2: the tag '3' is neither"),
        ("a.jsonl", GOOD_SPANS + '{"text": "abc", "spans": [[1, 4, "x"]]}', "line 2: the span 1-4 .* outside"),
        ("a.jsonl", GOOD_SPANS + '{"text": "abc", "spans": [[-1, 2, "x"]]}', "line 2: the span -1-2 .* outside"),
        ("a.jsonl", GOOD_SPANS + '{"text": "abc", "spans": [[2, 1, "x"]]}', "line 2: .* covers no text"),
        ("a.jsonl", GOOD_SPANS + '{"text": "a b", "spans": [[2, 3, "y"], [0, 3, "x"]]}', "line 2: .* overlap"),
        ("a.jsonl", GOOD_SPANS + '{"text": "abc", "spans": [[0, 1.5, "x"]]}', "line 2: a span should be"),
        (
            "a.jsonl",
            GOOD_SPANS + '{"text": "😀 ab c", "spans": [{"start": 5, "end": 6, "text": "ab", "label": "x"}]}',
            "line 2: .* says that it is 'ab'",
        ),
        ("a.jsonl", '{"sentence": "a"}', "line 1: expected the columns .* 'sentence'"),
        ("a.conll", "a\tB-x\n\nb\n", "line 3: expected 2 columns"),
        ("a.conll", "a\tB-x\nb\t0\n", "line 2: the tag '0' is neither"),
        ("a.conll", "a\nb\n", "line 1: .* has 1 column"),
        ("a.conll", "1 a B-x\n2 b O\n", "line 1: the first column numbers the words"),
        ("a.conll", "a O\nb O\n", "nothing to learn"),
        ("a.conll", "\n-DOCSTART- O\n", "is empty"),
        ("a.tsv", "a\tNN\nb\tVB\n", 'format to "conll"'),
        ("a.csv", "token,tag\na,B-x\n", "line 2: .*sentence_column"),
        ("a.csv", "sentence_id,token,tag\n1,a,B-x\n1,b,\n", "line 3: 'tag' is empty"),
        ("a.csv", "sentence_id,token,tag\n1,a,B-x\n1,b,B_x\n", "line 3: the tag 'B_x'"),
    ],
)
def test_bad_input_names_its_line(tmp_path, name, text, expected):
    with pytest.raises(UserError, match=expected):
        read(write(tmp_path / name, text))


def test_a_number_with_no_name_is_an_error(tmp_path):
    with pytest.raises(UserError, match="line 2: the tag 5 has no name"):
        read(write(tmp_path / "a.conll", "a 1\nb 5\n"), label_names=NAMES)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", conll(), WORDS),
        ("a.txt", conll("{word}"), WORDS),
        ("a.conll", "New\nYork\n", [["New", "York"]]),
        ("a.txt", " in Paris.\n\nplan O\n", [" in Paris.", "", "plan O"]),
        ("a.txt", "Paris\nSeoul\n", ["Paris", "Seoul"]),
        ("a.csv", 'id,text\n1," in Paris"\n2,\n', [" in Paris", ""]),
        ("a.csv", "sentence_id,token\n1,New\n1,York\n2,a\n", [["New", "York"], ["a"]]),
        ("a.jsonl", '{"tokens": ["New", "York"]}\n{"tokens": []}\n', [["New", "York"], []]),
    ],
)
def test_inputs_to_predict_on(tmp_path, name, text, expected):
    loader = loader_of(write(tmp_path / "train.conll", conll()))
    inputs = loader.read_inputs(str(write(tmp_path / name, text)))
    assert [sentence.words if sentence.is_split else sentence.text for sentence in inputs] == expected


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", "id,text\n007,in Paris\n", {"id": "007"}),
        ("a.csv", "sentence_id,token,pos\n007,New,JJ\n,York,NN\n", {"sentence_id": "007", "pos": ["JJ", "NN"]}),
        ("a.jsonl", '{"id": 7, "tokens": ["York"], "tags": ["O"]}\n', {"id": 7, "tags": ["O"]}),
    ],
)
def test_an_input_keeps_its_other_columns(tmp_path, name, text, expected):
    loader = loader_of(write(tmp_path / "train.conll", conll()))
    assert [others for _, others in loader.stream_inputs(str(write(tmp_path / name, text)))] == [expected]


def test_wnut17_has_its_published_counts(public_data):
    files = {"wnut17train.conll": 3394, "emerging.dev.conll": 1009, "emerging.test.annotated": 1287}
    reader = loader_of(public_data / "wnut17/emerging.dev.conll").reader
    for name, count in files.items():
        reader.files.patterns[name] = str(public_data / "wnut17" / name)
        assert len(reader.read(name, [])) == count
