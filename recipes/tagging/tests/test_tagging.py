"""The tagging recipe through the scripts."""

import json
import unicodedata

import pytest
import torch
import transformers
from seqeval.metrics import classification_report, f1_score
from support import ROOT, last, records

import predict
import train
from recipes.tagging import tagger
from recipes.tagging.schemes import entities_of, tags_of
from recipes.tagging.tagger import TokenTagger
from recipes.tagging.tests.tiny import TINY, tagged_sentences, tiny, write_entities, write_lists
from utils.config.read import merge, read_config

SIZE = {key: value for key, value in TINY.items() if key != "model_type"}
ONE_STEP = {"trainer": {"epochs": None, "max_steps": 1}}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A model that has learnt the task."""
    folder = tmp_path_factory.mktemp("tagging")
    write_lists(write_entities(folder) / "train.jsonl", tagged_sentences(150, seed=5))
    config = merge(tiny(folder, batch_size=16), {"trainer": {"epochs": 5, "save_dir": str(folder / "saved")}})
    return train.train(config).folder


def found(row):
    return [(span["text"], span["label"]) for span in row["prediction"]]


def without_scores(row):
    return [{key: value for key, value in span.items() if key != "score"} for span in row["prediction"]]


def test_spans_are_exact_in_the_text_as_given(project, run):
    text = unicodedata.normalize("NFD", "  \t👍🏽 café\r\nin  New\u00a0York.Linux ")
    row, empty = project.run("predict", "-r", run, text, " ").rows
    assert row["text"] == text
    assert {("New\u00a0York", "place"), ("Linux", "product")} <= set(found(row))
    for span in row["prediction"]:
        assert list(span) == ["start", "end", "text", "label", "score"]
        assert text[span["start"] : span["end"]] == span["text"]
        assert 0 < span["score"] <= 1
    assert empty == {"text": " ", "prediction": []}

    (project.root / "a.jsonl").write_text(json.dumps({"text": text}))
    (from_file,) = project.run("predict", "-r", run, "--data", project.root / "a.jsonl").rows
    assert without_scores(from_file) == without_scores(row)


def test_a_long_text_is_covered_whatever_the_batching(run, monkeypatch):
    long_text = "we saw Rio de Janeiro and a Game Boy . in " * 60  # 11 words, so the windows end all over it
    texts = ["in Seoul", long_text, "a Walkman"]
    model = predict.load(run)
    rows = model.predict(texts)
    assert found(rows[1]) == [("Rio de Janeiro", "place"), ("Game Boy", "product")] * 60
    assert [found(rows[0]), found(rows[2])] == [[("Seoul", "place")], [("Walkman", "product")]]

    # No pass of the transformer grows with the text.
    sizes = []
    monkeypatch.setattr(tagger, "TOKENS_PER_PASS", 40)
    model.model.transformer.register_forward_hook(lambda _, __, output: sizes.append(output.logits[..., 0].numel()))
    assert [without_scores(model.predict(text)[0]) for text in texts] == list(map(without_scores, rows))
    assert max(sizes) == 40


def test_scores_and_report_agree_with_seqeval(project, run):
    sentences = [
        *tagged_sentences(10, seed=9),
        [("<b>we", "O"), ("saw", "B-place")],
        [("in", "O"), ("Seoul", "O")],
        [("a", "O"), ("Linux", "B-place")],
        [("old", "B-age")],
    ]
    path = write_lists(project.root / "a.jsonl", sentences)
    page = project.report(run, "--data", path, "--set", "data_loader.args.score_trained_rows=true")
    true = [[tag for _, tag in sentence] for sentence in sentences]
    rows = records(run / "test/predictions.jsonl")
    predicted = [row["tags"] for row in rows]
    assert [row["tokens"] for row in rows] == [[word for word, _ in sentence] for sentence in sentences]
    scores = json.loads((run / "test/metrics.json").read_text())
    assert 0.7 < scores["entity_f1"] == pytest.approx(f1_score(true, predicted))

    expected = classification_report(true, predicted, output_dict=True, zero_division=0)
    table = {row[0]: list(map(float, row[1:5])) for row in page.sections["Scores by type"][1:]}
    kinds = ("place", "product", "age")
    assert table == {kind: pytest.approx(list(expected[kind].values()), abs=1e-3) for kind in kinds}
    assert ["11", "<b>we 【saw】", "place"] in page.sections["Missed"]
    assert ["12", "in 【Seoul】", "place"] in page.sections["Spurious"]
    assert ["13", "a 【Linux】", "place", "product"] in page.sections["Mistyped"]
    assert "<b>we" not in page.source


@pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")
@pytest.mark.parametrize("kind", ["wordpiece", "bpe"])
def test_the_export_finds_the_same_entities_in_a_pipeline(project, kind):
    """After one step the outputs are still nearly random, which tries every way of grouping them."""
    config = merge(tiny(write_entities(project.root / "data"), max_length=64), ONE_STEP)
    config["tokenizer"] = {"type": kind, "args": {"vocab_size": 70 if kind == "wordpiece" else 400}}
    run = project.train(config, "--lr", 0).folder
    folder, card_predict = project.export(run)
    model = predict.load(run)

    pipeline = transformers.pipeline("token-classification", model=str(folder), aggregation_strategy="first")
    texts = [" ".join(word for word, _ in sentence) for sentence in tagged_sentences(8, seed=3, most_parts=5)]
    rows = model.predict(texts)
    assert sum(len(row["prediction"]) for row in rows) > 10
    for text, row in zip(texts, rows, strict=True):
        for theirs, ours in zip(pipeline(text), row["prediction"], strict=True):
            # A BPE tokenizer that was trained here counts the space before a word as part of it.
            assert text[theirs["start"] : theirs["end"]].lstrip() == ours["text"]
            assert (theirs["end"], theirs["entity_group"]) == (ours["end"], ours["label"])
            assert theirs["score"] == pytest.approx(ours["score"], abs=1e-4)

    for text in ["  we saw Paris, New\nYork.", "Seoul😀 (the Walkman)", ""]:
        assert card_predict(text) == without_scores(model.predict(text)[0])


def test_plain_tags_from_conllu_with_only_data_given(project):
    words = {"we": "PRON", "saw": "VERB", "old": "ADJ", "new": "ADJ", "Paris": "PROPN"}
    lines = []
    for number in range(30):
        chosen = [list(words)[(number * place + number // 5) % 5] for place in range(1, 5)]
        lines += [f"{n}\t{word}\t_\t{words[word]}\t_\t_\t0\t_\t_\t_" for n, word in enumerate(chosen, 1)] + [""]
    (project.root / "a.conllu").write_text("\n".join(lines))
    run = project.train(tiny("unused"), "--data", project.root / "a.conllu", "--set", "trainer.epochs=3").folder
    assert last(run)["scores"]["val_token_accuracy"] == 1

    (row,) = project.run("predict", "-r", run, "we saw old new Paris").rows
    assert found(row) == list(words.items())
    assert project.export(run)[1]("we saw old new Paris") == without_scores(row)


def test_another_scheme_starts_from_a_checkpoint_and_predicts_in_its_own_tags(project, run):
    sentences = []
    for sentence in tagged_sentences(20, seed=4):
        words, tags = zip(*sentence, strict=True)
        sentences.append(list(zip(words, tags_of(entities_of(tags, "bio"), len(tags), "bilou"), strict=True)))
    path = write_lists(project.root / "a.jsonl", sentences)
    tuned = project.train(merge(tiny("unused"), ONE_STEP), "--data", path, "--init", run, "--lr", 0).folder
    assert records(tuned)[0]["step"] == 0
    rows = project.run("predict", "-r", tuned, "--data", path).rows
    assert [row["tags"] for row in rows] == [[tag for _, tag in sentence] for sentence in sentences]


@pytest.mark.parametrize(
    ("names", "rows", "starts_trained"),
    [
        (["O", "B-loc", "I-loc", "B-per", "I-per"], [2, 3, 4, 0, 1], True),
        (["O", "B-PER", "I-PER"], [2, 0, 1], True),
        (["O", "B-PER", "I-PER", "B-new", "I-new"], [2, 0, 1], False),
        (["a", "b", "c", "d", "e"], [], False),
    ],
)
def test_a_pretrained_head_keeps_the_rows_of_the_tags_that_it_knows(tmp_path, names, rows, starts_trained):
    labels = dict(enumerate(["B-PER", "I-PER", "O", "B-LOC", "I-LOC"]))
    pretrained = transformers.BertForTokenClassification(transformers.BertConfig(**SIZE, vocab_size=9, id2label=labels))
    pretrained.save_pretrained(tmp_path)
    model = TokenTagger(names, str(tmp_path))
    ids = torch.tensor([[1, 2, 3]])
    logits = model(ids, torch.ones_like(ids))
    assert logits.shape == (1, 3, len(names))
    torch.testing.assert_close(logits[..., : len(rows)], pretrained(ids).logits[..., rows])
    assert list(model.transformer.config.id2label.values()) == names
    assert model.starts_trained is starts_trained


def test_a_run_with_a_new_type_and_frozen_embeddings_starts_from_a_checkpoint(project, run):
    path = write_lists(project.root / "a.jsonl", [*tagged_sentences(20, seed=4), [("old", "B-age")]])
    config = merge(tiny("unused"), ONE_STEP | {"model": {"args": {"freeze_embeddings": True}}})
    tuned = project.train(config, "--data", path, "--init", run, "--lr", 1e-4, "--set", "lr_scheduler=null").folder
    assert records(tuned)[0]["step"] > 0
    assert found(predict.load(tuned).predict("in New York")[0]) == [("New York", "place")]
    before, after = torch.load(run / "model_best.pth")["state_dict"], last(tuned)["state_dict"]
    embeddings = [name for name in after if "_embeddings" in name]
    assert [name for name in embeddings if torch.equal(before[name], after[name])] == [
        "transformer.bert.embeddings.word_embeddings.weight"
    ]


def write_documents(path, numbers):
    """Each has two sentences of several windows, which say what document they are from."""
    sentences = [[f"d{number}\tB-place\n" * length + "\n" for length in (9, 10)] for number in numbers]
    path.write_text("".join("-DOCSTART-\tO\n\n" + "".join(pair) for pair in sentences))
    return path


def test_whole_documents_are_held_out_and_remembered(project):
    path = write_documents(project.root / "a.conll", range(20))
    config = merge(tiny("unused", group_column="Document"), ONE_STEP)

    def held_out(run):
        project.run("test", "-r", run)
        return sorted(row["tokens"][0] for row in records(run / "test/predictions.jsonl"))

    run = project.train(config, "--data", path).folder
    first = held_out(run)
    assert len(first) == 4 and len(set(first)) == 2
    assert held_out(project.train(config, "--data", path, "--set", "data_loader.args.split_seed=1").folder) != first

    loader = train.ConfigParser(None, run, training=False).init_obj("data_loader", train.module_data)
    trained = {token for data, _ in loader for token in loader.tokenizer.convert_ids_to_tokens(data["input_ids"][:, 1])}
    assert trained == {f"d{number}" for number in range(20)} - set(first)

    write_documents(path, range(29, -1, -1))
    assert held_out(run) == first


def test_windows_with_no_entity_are_drawn_less_often(tmp_path):
    sentences = [[("a", "O")]] * 300 + [[("Paris", "B-place")]] * 100
    write_lists(write_entities(tmp_path) / "train.jsonl", sentences)
    config = merge(tiny(tmp_path, no_entity_weight=1 / 3), {"data_loader": {"data_files": {"valid": None}}})
    loader = train.ConfigParser(config, training=False).init_obj("data_loader", train.module_data)
    assert 170 < sum(int((target["labels"] > 0).sum()) for _, target in loader) < 230


def test_a_checkpoint_alone_predicts_and_exports(project):
    data = write_entities(project.root / "data")
    run = project.train(merge(tiny(data), ONE_STEP)).folder
    expected = project.run("predict", "-r", run, "in Paris").rows
    alone = (run / "model_best.pth").rename(project.root / "alone.pth")
    data.rename(project.root / "gone")
    assert project.run("predict", "-r", alone, "in Paris").rows == expected
    project.export(alone)
    assert "cannot change" in project.refused("-r", alone, "a", "--set", "data_loader.args.types=[]", script="predict")


@pytest.mark.pretrained
@pytest.mark.exhaustive
def test_a_ready_made_tagger_is_scored_without_training(project):
    (project.root / "a.conll").write_text("Angela B-PER\nMerkel E-PER\nvisited O\nReykjavik S-LOC\n. O\n")
    config = merge(read_config(ROOT / "configs/tagging.json"), {"model": {"args": {"name": "dslim/bert-base-NER"}}})
    result = project.run("test", config, "--data", project.root / "a.conll", "-o", project.root / "scores")
    assert json.loads(result.out)["entity_f1"] == 1


def test_no_text_that_was_trained_on_is_scored(project):
    """Copies differ in case, which the tokenizer cannot see, and every text takes several windows."""
    sentences = [[(f"w{number}", "B-place")] * 9 for number in range(20)]
    shouted = [[(word.upper(), tag) for word, tag in sentence] for sentence in sentences]
    config = merge(tiny("unused"), ONE_STEP | {"tokenizer": {"args": {"lowercase": True}}})
    path = write_lists(project.root / "a.jsonl", sentences + shouted)
    run = project.train(config, "--data", path).folder
    path.unlink()

    scores = json.loads(project.run("test", "-r", run, "--data", write_lists(project.root / "b.jsonl", shouted)).out)
    rows = records(run / "test/predictions.jsonl")
    assert [row["tokens"][0] for row in rows] == [f"W{number}" for number in range(20)]
    assert scores["trained_rows_left_out"] == sum("trained_on" in row for row in rows) == 18


def test_spans_are_scored_by_the_file_s_own_offsets(project, run):
    """The model finds both places, but only one is what the file marks. Two more spans share a word."""
    row = {"text": "we saw Paris in Seoul and old", "spans": [[7, 12, "place"], [16, 19, "place"]]}
    row["spans"] += [[26, 27, "place"], [27, 29, "place"]]
    (path := project.root / "a.jsonl").write_text(json.dumps(row))
    scores = json.loads(project.run("test", "-r", run, "--data", path).out)
    assert (scores["entity_precision"], scores["entity_recall"]) == (1 / 2, 1 / 4)
    (tested,) = records(run / "test/predictions.jsonl")
    assert [[span[key] for key in ("start", "end", "label")] for span in tested["label"]] == row["spans"]


def test_a_decoder_is_read_where_it_has_seen_the_whole_word(project):
    names = {"Karlsson": "person", "Karlstad": "place"}
    sentences = [[("in", "O")] * (1 + number) + [(name, f"B-{names[name]}")] for name in names for number in range(8)]
    config = tiny(project.root, max_length=32, batch_size=16)
    config["model"]["args"]["architecture"] = {"model_type": "gpt2", "n_layer": 1, "n_head": 2, "n_embd": 16}
    config["tokenizer"] = {"type": "wordpiece", "args": {"vocab_size": 6}}  # so a letter is a piece
    config["data_loader"]["data_files"] = {"train": write_lists(project.root / "a.jsonl", sentences).name}
    run = project.train(merge(config, {"trainer": {"epochs": 25, "monitor": "off"}})).folder
    texts = [f"in in {name}" for name in names]
    rows = project.run("predict", "-r", run, *texts).rows
    assert list(map(found, rows)) == [[pair] for pair in names.items()]
    assert list(map(project.export(run)[1], texts)) == list(map(without_scores, rows))

    # A checkpoint from before there was a choice is read at "K", where the two names look the same.
    checkpoint = last(run)
    del checkpoint["rules_version"], checkpoint["data_loader"]["word_piece"]
    torch.save(checkpoint, old := project.root / "old.pth")
    first, second = (row["prediction"] for row in project.run("predict", "-r", old, *texts).rows)
    assert [(span["label"], span["score"]) for span in first] == [(span["label"], span["score"]) for span in second]


@pytest.mark.parametrize("kind", ["fnet", "convbert"])
def test_a_window_s_logits_do_not_depend_on_its_padding(kind):
    size = {"hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 32, "vocab_size": 9}
    heads = {"num_attention_heads": 2, "embedding_size": 16} if kind == "convbert" else {}
    model = TokenTagger(["O", "B-a", "I-a"], architecture={"model_type": kind, **size, **heads}).eval()
    ids = torch.tensor([[4, 5, 6, 7, 0], [7, 8, 0, 0, 0]])
    together = model(ids, (ids > 0).long())
    assert together.shape == (2, 5, 3)
    torch.testing.assert_close(together[1, :2], model(ids[1:, :2], torch.ones(1, 2).long())[0])


@pytest.mark.pretrained
@pytest.mark.exhaustive
def test_the_shipped_config_suits_a_real_file(project, public_data):
    config, path = read_config(ROOT / "configs/tagging.json"), public_data / "wnut17/wnut17train.conll"
    result = project.train(config, "--data", path, "--set", "trainer.max_steps=2")
    assert "warning" not in result.err
    assert last(result.folder)["training_size"] + last(result.folder)["validation_size"] == 3394
