"""Entity files as annotation tools write them. Where one is refused, the setting that the error suggests is tried."""

import json
import re

import numpy as np
import pytest
from support import write_csv

from recipes.tagging.loader import TaggingLoader
from recipes.tagging.schemes import entities_of
from recipes.tagging.tests.test_tagging_files import write, write_json_lines
from utils.errors import UserError
from utils.pretrained import UntrainedTokenizer

TEXTS = ["Ana de Lima flew to New York today", "Bo met Cy in Oslo"]
ENTITIES = [[("Ana de Lima", "PER"), ("New York", "LOC")], [("Bo", "PER"), ("Cy", "PER"), ("Oslo", "LOC")]]
BIO = ["B-PER I-PER I-PER O O B-LOC I-LOC O", "B-PER O B-PER O B-LOC"]
BMES = ["B-PER M-PER E-PER O O B-LOC E-LOC O", "S-PER O S-PER O S-LOC"]
IO = ["PER PER PER O O LOC LOC O", "PER O PER O LOC"]


def load(files, **args):
    files = list(map(str, files)) if isinstance(files, list) else str(files)
    return TaggingLoader(
        UntrainedTokenizer("word", {}), data_files={"train": files, "valid": files}, batch_size=2, **args
    )


def entities(files, **args):
    loader = load(files, **args)
    return [
        [(" ".join(row.words[start:end]), kind) for start, end, kind in entities_of(row.tags, loader.scheme)]
        for row in loader.valid_dataset.sentences
    ]


def suggested(files, **args):
    """The settings that the error proposes, in its order."""
    with pytest.raises(UserError) as error:
        load(files, **args)
    found = re.findall(r'data_loader\.args\.(\w+) to ("\w+"|\d+)', str(error.value))
    return [args | {setting: json.loads(value)} for setting, value in found]


def rows(span, row=lambda text, spans: {"text": text, "spans": spans}, prefix="", count=len):
    """`span` writes (start, end, label, quote), and `count` measures the text before an offset."""
    made = []
    for text, names in zip((prefix + text for text in TEXTS), ENTITIES, strict=True):
        starts = [count(text[: text.index(name)]) for name, _ in names]
        made.append(
            row(text, [span(at, at + len(name), kind, name) for at, (name, kind) in zip(starts, names, strict=True)])
        )
    return made


def triple(start, end, label, _):
    return [start, end, label]


def quoted(start, end, label, quote):
    return {"start": start, "end": end, "label": label, "text": quote}


def columns(line="{word}\t{tag}", tags=BIO, start=""):
    blocks = []
    for text, row in zip(TEXTS, tags, strict=True):
        pairs = enumerate(zip(text.split(), row.split(), strict=True), 1)
        blocks.append(start + "".join(line.format(n=n, word=word, tag=tag) + "\n" for n, (word, tag) in pairs))
    return "\n".join(blocks)


SPAN_FILES = {
    "spaCy's pairs": (rows(triple, lambda text, spans: [text, {"entities": spans}]), {}),
    "a dotted path": (
        rows(triple, lambda text, spans: {"doc": {"body": text}, "gold": {"found": spans}}),
        {"text_column": "doc.body", "span_column": "gold.found"},
    ),
    "a pair of offsets": (rows(lambda a, b, kind, name: {"name": name, "span": [a, b], "type": kind}), {}),
    "BigBio": (rows(lambda a, b, kind, name: {"id": "1", "text": [name], "offsets": [[a, b]], "type": kind}), {}),
    "inclusive points": (
        rows(
            lambda a, b, kind, name: {"label": [kind], "points": [{"start": a, "end": b - 1, "text": name}]},
            lambda text, spans: {"content": text, "annotation": spans},
        ),
        {},
    ),
    "inclusive, with the quote as the entity": (
        rows(lambda a, b, kind, name: {"start_idx": a, "end_idx": b - 1, "type": kind, "entity": name}),
        {},
    ),
    "a normal form": (rows(lambda a, b, kind, name: {"start": a, "end": b, "entity": kind, "value": name.upper()}), {}),
    "a stem": (rows(lambda a, b, kind, name: {"start": a, "end": b, "entity": kind, "value": name[:-1]}), {}),
    "spaCy's documents": (
        rows(
            lambda a, b, kind, _: {"start": a, "end": b, "label": kind, "pattern": -12},
            lambda text, spans: {"text": text, "ents": spans, "spans": {}},
        ),
        {},
    ),
    "spaces at the edges": (rows(lambda a, b, kind, _: [a - 1, b, kind], prefix=" "), {}),
    "camel case and nulls": (
        rows(lambda a, b, kind, _: {"startOffset": a, "endOffset": b, "Tag": kind, "x": None}),
        {},
    ),
    "a label for the whole text": (
        rows(triple, lambda text, spans: {"text": text, "label": "news", "labels": spans}),
        {},
    ),
}


@pytest.mark.parametrize("name", SPAN_FILES)
def test_spans_as_published(tmp_path, messages, name):
    made, args = SPAN_FILES[name]
    for path in (write(tmp_path / "a.json", json.dumps(made)), write_json_lines(tmp_path / "a.jsonl", made)):
        assert entities(path, **args) == ENTITIES
        assert [row.text.strip() for row in load(path, **args).read_inputs(str(path))] == TEXTS
    assert "inside a word" not in str(messages)


@pytest.mark.parametrize(
    ("offsets", "prefix", "count", "end"),
    [
        ("utf16", "🌊🌊 ", lambda text: len(text.encode("utf-16-le")) // 2, 0),
        ("utf16_inclusive", "🌊🌊 ", lambda text: len(text.encode("utf-16-le")) // 2, -1),
        ("bytes", "é—— ", lambda text: len(text.encode()), 0),
        ("crlf_as_one", "a\r\nb\r\n", lambda text: len(text.replace("\r\n", "\n")), 0),
        ("cleaned", "  e\u0301 ", lambda text: len(text) - 3, 0),
        ("inclusive", "", len, -1),
    ],
)
def test_other_offsets_are_proved_by_quotes_or_else_asked_for(tmp_path, offsets, prefix, count, end):
    def file_of(span):
        made = rows(lambda a, b, *rest: span(a, b + end, *rest), prefix=prefix, count=count)
        return write_json_lines(tmp_path / "a.jsonl", made)

    assert entities(file_of(quoted)) == ENTITIES
    advice, _ = suggested(path := file_of(triple))
    assert advice == {"offsets": offsets}
    assert entities(path, **advice) == ENTITIES


def test_offsets_that_only_look_inclusive_can_be_confirmed(tmp_path):
    path = write_json_lines(tmp_path / "a.jsonl", [{"text": "서울에 간다", "spans": [[0, 2, "LOC"]]}])
    by_character, left_out = suggested(path, **suggested(path)[1])
    assert entities(path, **by_character) == [[("서 울", "LOC")]]
    assert load(path, **left_out).valid_dataset.sentences[0].inexact


def test_overlapping_spans_keep_the_longest(tmp_path, messages):
    made = rows(triple)
    made[0]["spans"] += [[0, 3, "NAME"], [24, 28, "ORG"], [0, 11, "PER"]]
    (advice,) = suggested(path := write_json_lines(tmp_path / "a.jsonl", made))
    assert entities(path, **advice) == ENTITIES
    assert "2 spans overlap" in str(messages)


@pytest.mark.parametrize(
    ("name", "text", "settings"),
    [
        ("a.bmes", columns("{word} {tag}", BMES), []),
        ("a.conll", columns(tags=IO), ["scheme"]),
        ("a.tsv", columns(), []),
        ("a.tsv", columns(start="## columns: WORD\tTAG\n## 1\t<Ana:PER> flew\n"), []),
        ("a.conll", columns(start="#begin document (a)\n# made by hand\n"), []),
        ("a.conll", columns("{word} {tag} NN"), []),
        ("a.conll", columns("{word} NN B-NP {tag}"), []),
        ("a.conll", columns("{tag}\t{word}"), ["token_column"]),
        ("a.iob2", columns("{n}\t{word}\t{tag}\t-\tchecker1", start="# sent_id = 1\n"), ["token_column"]),
        ("a.tsv", columns("{n}\t{word}\t{tag}\tO", start="#\tlog\t[1999]\t\n"), ["token_column"]),
        ("a.conll", columns("{n}\t{word}\t{tag}\tB-inner"), ["token_column", "tag_column"]),
        ("a.conllu", columns("{n}\t{word}\t{tag}\t-\t-"), []),
        ("a.conll", columns("{n}\t{word}\t_\t{tag}" + "\t_" * 6), ["format"]),
    ],
    ids=range(13),
)
def test_columns_are_found_or_asked_for(tmp_path, name, text, settings):
    path, args = write(tmp_path / name, text), {}
    for _ in settings:
        args = suggested(path, **args)[0]
    assert list(args) == settings
    assert entities(path, **args) == ENTITIES


def test_a_hash_that_fits_the_columns_is_a_token(tmp_path):
    path = write(tmp_path / "a.conll", "#\tB-x\na\tO\n\n#tag\tO\n##\tO\n")
    assert [row.words for row in load(path).valid_dataset.sentences] == [["#", "a"], ["#tag", "##"]]


def test_tags_that_may_not_be_entities_are_asked_about(tmp_path):
    _, plain = suggested(path := write(tmp_path / "a.conll", columns(tags=IO)))
    assert entities(path, **plain)[0][:2] == [("Ana", "PER"), ("de", "PER")]
    # Neither a slip nor another spelling of the prefixes is taken for IO.
    assert not suggested(write(path, columns() + "a\t0\n"))
    assert suggested(write(path, "Ana PER_B\nLima PER_I\nflew -\n")) == [{"scheme": "plain"}]

    write_json_lines(path := tmp_path / "a.jsonl", [{"tokens": ["in", "New", "York"], "ner_tags": [0, 1, 2]}])
    assert load(path, **suggested(path)[0]).tag_set.types == ["0", "1", "2"]
    assert entities(path, label_names=["O", "B-LOC", "I-LOC"]) == [[("New York", "LOC")]]


def test_two_columns_that_could_be_learnt_are_asked_about(tmp_path):
    lists = [
        {"tokens": a.split(), "ner_tags": b.split(), "tags": ["X"] * len(b.split())}
        for a, b in zip(TEXTS, BIO, strict=True)
    ]
    path = write_json_lines(tmp_path / "a.jsonl", lists)
    assert suggested(path) == [{"tag_column": "tags"}]
    assert entities(path, tag_column="ner_tags") == ENTITIES
    write_json_lines(path, rows(triple, lambda text, spans: {"text": text, "spans": spans, "entities": spans[:1]}))
    assert entities(path, **suggested(path)[0]) == ENTITIES


@pytest.mark.parametrize("word_a_line", [False, True])
def test_tags_in_a_second_file(tmp_path, word_a_line):
    def text(lines):
        return "".join(line.replace(" ", "\n") + "\n\n" if word_a_line else line + " \n" for line in lines)

    files = [write(tmp_path / "seq.in", text(TEXTS)), write(tmp_path / "seq.out", text(BIO))]
    assert entities(files) == ENTITIES
    write(files[1], text([BIO[0], BIO[1][:-6]]))
    with pytest.raises(UserError, match=rf"seq\.out, line {14 if word_a_line else 2}: .* tags"):
        load(files)
    assert entities([write(file, columns()) for file in files]) == ENTITIES * 2


def test_a_brat_folder(tmp_path):
    write(tmp_path / "1.txt", "Ana de\nLima flew to New York today\r\n")
    write(tmp_path / "1.ann", "T1\tPER 0 6;7 11\tAna de Lima\r\nT2\tLOC 20 28\tNew York\r\nR1\tTo Arg1:T1 Arg2:T2\r\n")
    write(tmp_path / "2.txt", TEXTS[1])
    ann = write(tmp_path / "2.ann", "T1\tPER 0 2;7 9\tBo Cy\nT2\tLOC 13 17\tOslo\n#1\tAnnotatorNotes T2\tcity\n")
    write(tmp_path / "annotation.conf", "[entities]\n")
    assert entities(tmp_path) == entities(tmp_path / "[12].*") == ENTITIES
    loader = load(tmp_path)
    assert [others["file"] for _, others in loader.stream_inputs(str(tmp_path))] == ["1.txt", "2.txt"]

    before = loader.fingerprints()
    write(ann, "")
    assert load(tmp_path).fingerprints() != before
    write(ann, "T1\tPER 0 2\tBo\nT2\tLOC 10 12\tOslo\n")
    with pytest.raises(UserError, match=r"2\.ann, line 2: .*'Oslo'"):
        load(tmp_path)
    ann.unlink()
    with pytest.raises(UserError, match=r"2\.txt has no \.ann"):
        load(tmp_path)


def test_near_copies_of_a_type_are_one_type(tmp_path):
    made = [{"text": "Ana flew", "spans": [[0, 3, kind]]} for kind in ("per", "PER", "PER", "PER.", "ＰＥＲ")]
    assert entities(path := write_json_lines(tmp_path / "a.jsonl", made)) == [[("Ana", "PER")]] * 5
    assert entities(path, types=["PER", "per"])[0] == [("Ana", "per")]
    with pytest.raises(UserError, match=r"args\.types"):
        load(path := write(tmp_path / "a.conll", "a N\nb n\n"))
    assert load(path, types=["N", "n"]).tag_set.output_names == ["N", "n"]


def test_a_sorted_table_is_refused(tmp_path):
    table = [[number, word, tag] for word, tag in [("New", "B-LOC"), ("York", "I-LOC")] for number in range(3)]
    with pytest.raises(UserError, match=r"line 5: .*sentence_column"):
        load(write_csv(tmp_path / "a.csv", table, ["sentence_id", "token", "tag"]))


def test_lists_as_numpy_prints_them(tmp_path):
    table = [[str(np.array(line.split())) for line in pair] for pair in zip(TEXTS, BIO, strict=True)]
    assert entities(write_csv(tmp_path / "a.csv", table, ["tokens", "tags"])) == ENTITIES


@pytest.mark.parametrize("depth", [200, 100_000])
@pytest.mark.parametrize("header", [["text", "spans"], ["tokens", "tags"]])
def test_a_cell_that_is_nested_too_deeply_names_its_line(tmp_path, depth, header):
    with pytest.raises(UserError, match=r"line 2: .*nested more than 100 levels"):
        load(write_csv(tmp_path / "a.csv", [['["a"]', "[" * depth + "]" * depth]], header))


def test_every_key_of_a_span_is_used_or_refused_or_harmless(tmp_path):
    def changed(row=None, **span):
        made = rows(quoted)
        made[1]["spans"][2] |= span
        made[1] |= row or {}
        return write_json_lines(tmp_path / "a.jsonl", made)

    for change in [{"start": 10}, {"end": 12}, {"text": "Rome"}, {"label": ["LOC", "ORG"]}, {"negated": True}]:
        with pytest.raises(UserError, match="line 2"):
            load(changed(**change))
    assert entities(changed(negated=True, text="Rome"), ignore_keys=["negated", "text"]) == ENTITIES
    assert entities(changed(id=7, score=0.5, answer="accept")) == ENTITIES
    assert entities(changed(label="ORG"))[1][2] == ("Oslo", "ORG")
    assert entities(changed(answer="reject"))[1] == ENTITIES[1][:2]
    for mark in [{"answer": "ignore"}, {"weight": 0}, {"train": False}]:
        assert entities(changed(mark)) == ENTITIES[:1]
        lists = [{"tokens": ["Bo"], "tags": ["B-PER"]} | marks for marks in ({}, mark)]
        assert entities(write_json_lines(tmp_path / "b.jsonl", lists)) == [[("Bo", "PER")]]


@pytest.mark.parametrize("key", ["word", "value", "entity"])
def test_a_value_that_is_in_the_text_is_checked_as_a_quote(tmp_path, key):
    made = [{"text": TEXTS[1], "spans": [{"start": 7, "end": 9, "type": "PER", key: "Bo"}]}]
    with pytest.raises(UserError, match=r"line 1: .*'Cy'.*'Bo'.*ignore_keys"):
        load(path := write_json_lines(tmp_path / "a.jsonl", made))
    assert entities(path, ignore_keys=[key]) == [[("Cy", "PER")]]


def test_a_second_type_is_asked_about(tmp_path):
    made = rows(lambda a, b, kind, name: {"start": a, "end": b, "label": name, "entity_type": kind})
    with pytest.raises(UserError, match=r"line 1: .*'label' or 'entitytype'.*ignore_keys"):
        load(path := write_json_lines(tmp_path / "a.jsonl", made))
    assert entities(path, ignore_keys=["label"]) == ENTITIES
    assert entities(path, ignore_keys=["entitytype"])[1][0] == ("Bo", "Bo")


def test_a_region_with_no_labels_is_refused_until_it_is_ignored(tmp_path):
    result = [
        {"type": "labels", "value": {"start": 0, "end": 2, "labels": ["PER"]}},
        {"type": "choices", "value": {"start": 0, "end": 2, "choices": ["sure"]}},
        {"type": "choices", "value": {"choices": ["news"]}},
        {"type": "taxonomy", "value": {"start": 13, "end": 17, "taxonomy": [["LOC"]]}},
    ]
    path = write_json_lines(tmp_path / "a.jsonl", [{"data": {"text": TEXTS[1]}, "annotations": [{"result": result}]}])
    with pytest.raises(UserError, match=r"line 1: .*'taxonomy'.*ignore_keys"):
        load(path)
    assert entities(path, ignore_keys=["taxonomy"]) == [[("Bo", "PER")]]
