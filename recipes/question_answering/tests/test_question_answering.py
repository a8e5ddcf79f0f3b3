"""The recipe as a user runs it."""

import json

import pytest
from support import records, write_csv

import predict
from recipes.question_answering.loader import QuestionAnsweringLoader
from recipes.question_answering.tests.tiny import paragraphs, tiny, write_squad
from utils.errors import DataError
from utils.pretrained import UntrainedTokenizer

CONTEXT = " We met Ada in\r\nNew York, as New Yorkers do in New York."


def loader_of(file, **arguments):
    tokenizer = UntrainedTokenizer("wordpiece", {"min_frequency": 1})
    return QuestionAnsweringLoader(tokenizer, data_files={"train": str(file)}, batch_size=2, **arguments)


def answers(rows):
    return [(row["prediction"], row["start"], row["end"], pytest.approx(row["score"], 1e-3)) for row in rows]


def write_rows(path, *rows):
    if path.suffix == ".csv":
        return write_csv(path, [list(row.values()) for row in rows], list(rows[0]))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"answers": [{"text": "New York", "answer_start": 47}]}, 47),
        ({"answers": {"text": ["New York"], "answer_start": [47]}}, 47),
        ({"answers": '[{"text": " New York", "answer_start": 46}]'}, 47),
        ({"answers": "{'text': array(['New York'], dtype=object), 'answer_start': array([47], dtype=int32)}"}, 47),
        ({"Answer": "New York", "answer_start": 47.0}, 47),
        ({"answers": ["New York", "Ada"]}, 16),
        ({"answer": "New York"}, 16),
    ],
)
@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv"])
def test_each_way_to_give_an_answer(tmp_path, name, fields, start):
    asked = {"question": "Where?", "context": CONTEXT}
    blank = dict.fromkeys(fields, "")
    answered, unanswered = loader_of(write_rows(tmp_path / name, asked | fields, asked | blank)).dataset.examples
    tokens = answered.answer_tokens()
    assert answered.context.characters(tokens[0], tokens[-1]) == (start, start + 8)
    assert unanswered.labels() == [(0, 0)]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"answers": [{"text": "Ada", "answer_start": 8}, {"text": "Ada", "answer_start": 7}]}, "answer_start"),
        ({"answers": "Ada", "answer_start": -1}, "answer_start"),
        ({"answers": {"text": ["Ada", "We"], "answer_start": [8]}}, "answer_start"),
        ({"answers": [{"text": "Ada", "start": 8}]}, "answer_start"),
        ({"answers": "Grace"}, "not in the context"),
        ({"answers": [], "is_impossible": False}, "is_impossible"),
        ({"answers": "Ada", "is_impossible": True}, "is_impossible"),
        ({"anwsers": "Ada"}, "'answers'"),
        ({"answers": CONTEXT}, "overlap"),
    ],
)
def test_a_wrong_answer_is_refused_with_its_row(tmp_path, fields, named):
    asked = {"question": "Who?", "context": CONTEXT}
    file = write_rows(tmp_path / "rows.jsonl", asked | {"answers": "Ada"}, asked | fields)
    with pytest.raises(DataError, match=f"line 2: .*{named}"):
        loader_of(file, max_length=12)


def test_a_title_may_stand_above_a_table(tmp_path):
    (tmp_path / "rows.csv").write_text("Our questions,,\n,,\nquestion,context,answer\nWho?,We met Ada.,Ada\n")
    assert loader_of(tmp_path / "rows.csv").dataset[0].answers[0].start == 7


def test_a_shifted_answer_in_squad_s_json_is_refused_by_its_id(project):
    found = paragraphs(12, 0)
    question = next(question for question in found[7]["qas"] if question["answers"])
    question["answers"][0]["answer_start"] += 1
    message = project.refused(tiny(project.root), "--data", write_squad(project.root / "shifted.json", found))
    assert question["id"] in message and "answer_start" in message


def test_the_questions_on_a_context_stay_on_one_side_and_so_do_groups(tmp_path):
    rows = [
        {"question": question, "context": f"Ada{gap}{number}", "answers": "Ada", "book": number // 2}
        for number in range(20)
        for question, gap in [("Who?", " "), ("Which name?", " "), ("Who else?", "  ")]
    ]
    file = write_rows(tmp_path / "rows.jsonl", *rows)
    for seed, (group_column, size) in enumerate([(None, 1), ("book", 2)] * 3):
        loader = loader_of(file, validation_split=0.3, split_seed=seed, group_column=group_column)
        kept, held_out = (
            [int(example.context.text[3:]) // size for example in part.dataset.examples]
            for part in (loader, loader.split_validation())
        )
        assert (len(kept), len(held_out)) == (42, 18) and not set(kept) & set(held_out)


def test_validation_test_predict_and_the_card_give_the_same_answers(project, monkeypatch):
    config = tiny(project.root, no_answer_threshold=1.0)
    folder = project.train(config, "--set", "trainer.epochs=2", "--set", "trainer.monitor=min val_loss").folder
    valid = project.root / "valid.json"
    scores = json.loads(project.run("test", "-r", folder, "--data", valid, "--by", "is_impossible").out)
    best = min((row for row in records(folder) if "val_loss" in row), key=lambda row: row["val_loss"])
    tested = records(folder / "test/predictions.jsonl")
    for name in ("exact_match", "f1"):
        mean = sum(row[name] for row in tested) / len(tested)
        assert scores[f"answer_{name}"] == pytest.approx(best[f"val_answer_{name}"]) == pytest.approx(mean)
    assert "Most confident mistakes" in (folder / "test/report.html").read_text(encoding="utf-8")

    predicted = project.run("predict", "-r", folder, "--data", valid).rows
    assert [row["id"] for row in predicted] == [row["id"] for row in tested]
    assert answers(predicted) == answers(tested)

    pairs = [(row["question"], row["context"]) for row in tested]
    pairs += [("who ?", ""), ("", " Ada"), ("where ? " * 20, "we met . " * 30 + "Oslo")]
    monkeypatch.setattr("recipes.question_answering.model.TOKENS_PER_PASS", 50)
    ours = predict.load(folder).predict([text for pair in pairs for text in pair])
    assert answers(ours[: len(tested)]) == answers(tested)
    assert {bool(row["prediction"]) for row in tested} == {True, False}
    assert all(row["prediction"] == row["context"][row["start"] or 0 : row["end"] or 0] for row in ours)
    _, from_card = project.export(folder)
    assert answers(from_card(*pair) for pair in pairs) == answers(ours)

    # A question that was trained on is not scored, and a new one on the same context is.
    seen = paragraphs(12, 0)[:1]
    seen[0]["qas"][0]["question"] += " again"
    result = project.run("test", "-r", folder, "--data", write_squad(project.root / "seen.json", seen))
    assert json.loads(result.out)["trained_rows_left_out"] == 1


def test_the_limits_on_answers_follow_the_training_data(tmp_path):
    row = {"question": "What?", "context": "a " * 50, "answers": "a"}
    short = loader_of(write_rows(tmp_path / "short.jsonl", row)).describe()
    assert (short["max_answer_length"], short["allow_no_answer"]) == (30, False)
    file = write_rows(tmp_path / "long.jsonl", row | {"answers": "a " * 40}, row | {"answers": []})
    long = loader_of(file).describe()
    assert (long["max_answer_length"], long["allow_no_answer"]) == (40, True)


@pytest.mark.exhaustive
def test_it_learns_to_answer_and_to_decline_across_windows(project):
    def about_places(name, count, seed):
        found = paragraphs(count, seed)
        for paragraph in found:
            paragraph["qas"] = [question for question in paragraph["qas"] if question["question"] == "where ?"]
        return write_squad(project.root / name, found)

    config = tiny(project.root, batch_size=16)
    folder = project.train(config, "--data", about_places("places.json", 400, 7), "--set=trainer.epochs=4").folder
    unseen = about_places("unseen.json", 60, 8)
    assert json.loads(project.run("test", "-r", folder, "--data", unseen).out)["answer_exact_match"] > 0.9


@pytest.mark.exhaustive
def test_a_teacher_teaches_on_labelled_and_unlabelled_questions(project):
    config = tiny(project.root)
    teacher = project.train(config).folder
    unlabelled = write_squad(project.root / "more.json", paragraphs(6, 9))
    changes = [f"--set=trainer.teacher.checkpoint={teacher}", f"--set=data_loader.data_files.unlabelled={unlabelled}"]
    assert any(row.get("teacher_loss", 0) > 0 for row in records(project.train(config, *changes).folder))


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["distilbert", "roberta", "deberta-v2", "modernbert", "convbert", "gpt2"])
def test_in_other_architectures_the_card_answers_one_question_as_a_padded_batch_does(project, kind):
    config = tiny(project.root, max_length=32, overlap=12, allow_no_answer=False)
    config["tokenizer"] = {"type": "bpe", "args": {"vocab_size": 300}}
    sizes = {"model_type": kind, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 16}
    config["model"]["args"]["architecture"] = sizes | ({"embedding_size": 16} if kind == "convbert" else {})
    folder = project.train(config).folder
    rows = project.run("predict", "-r", folder, "--data", project.root / "test.json").rows
    _, from_card = project.export(folder)
    assert answers(from_card(row["question"], row["context"]) for row in rows) == answers(rows)
