"""The generation recipe, against transformers' own loss and `generate`."""

import json
import re

import pytest
import torch
import transformers
from support import curves, logged, records, shapes_from, topic_rows, write_csv

import data_loader as module_data
import model as module_model
from parse_config import ConfigParser
from recipes.generation.tests.tiny import ANSWERS, ARCHITECTURES, tiny, write_pairs
from utils.config.read import merge

LONG = {"epochs": 20, "eval_every": 1000, "save_period": None}
SAID = [text for text, _ in topic_rows(9, 5)]


@pytest.fixture
def pairs(tmp_path):
    return write_pairs(tmp_path / "pairs")


def build(config):
    parser = ConfigParser(config, training=False)
    return parser.init_obj("data_loader", module_data), parser.init_obj("model", module_model).eval()


def written(model, loader, texts):
    results = {}
    for (batch,) in loader.for_inputs(texts).steps(0):
        results |= zip(batch.indices, model.predict(batch.data), strict=True)
    return [results[index] for index in range(len(texts))]


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_loss_and_gradients_equal_transformers_own(pairs, kind):
    loader, model = build(tiny(pairs, kind, data_loader={"args": {"shuffle": False}}))
    stock = type(model.transformer)(model.transformer.config).eval()
    stock.load_state_dict(model.transformer.state_dict())
    (data, target), tokenizer = next(iter(loader)), loader.tokenizer
    criterion = ConfigParser({"loss": "TokenCrossEntropy"}, training=False).init_loss(module_model)
    with shapes_from(model.transformer.lm_head) as shapes:
        ours = criterion(model(**data), target)["tokens"] / criterion.count(target)["tokens"]
    projected = [shape[:2].numel() for shape in shapes]

    rows = records(pairs / "train.jsonl")[:8]
    answers = [tokenizer.encode(row["target"])[1:] for row in rows]
    if model.encoder_decoder:
        inputs = [tokenizer.encode(f"answer: {row['text']}") for row in rows]
        labels = [[tokenizer.cls_token_id, *answer] for answer in answers]
    else:
        prompts = [tokenizer.encode(f"{row['text']} answer:")[:-1] for row in rows]
        inputs = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
        labels = [[-100] * len(prompt) + answer for prompt, answer in zip(prompts, answers, strict=True)]
    labels = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, labels)), True, -100)
    theirs = stock(**tokenizer.pad({"input_ids": inputs}, return_tensors="pt"), labels=labels).loss

    ours.backward(), theirs.backward()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*({n: p.grad for n, p in one.named_parameters()} for one in (model.transformer, stock)))
    assert projected == [(labels >= 0).sum()]


@pytest.mark.parametrize("kind", ARCHITECTURES)
@pytest.mark.quick_cases(1)
def test_train_test_and_predict(project, pairs, kind):
    config = tiny(pairs, kind, trainer=LONG | {"monitor": "max val_exact_match"})
    before = json.loads(project.run("test", config).out)
    folder = project.train(config).folder
    after = json.loads(project.run("test", "-r", folder).out)
    assert before["exact_match"] == 0 < 0.6 < after["exact_match"]
    rows = records(folder / "test/predictions.jsonl")
    assert [[row["text"], *row["references"]] for row in rows] == [
        list(r.values()) for r in records(pairs / "test.jsonl")
    ]
    assert after["exact_match"] == pytest.approx(sum(row["references"] == [row["prediction"]] for row in rows) / 11)
    quick = project.run("test", "-r", folder, "--set", "loss=null", "--set", 'metrics=["exact_match"]')
    assert json.loads(quick.out) == {"exact_match": after["exact_match"]}
    from_file = project.run("predict", "-r", folder, "--data", pairs / "test.jsonl").rows
    assert [row["prediction"] for row in from_file] == [row["prediction"] for row in rows]


@pytest.mark.parametrize("kind", ARCHITECTURES)
@pytest.mark.parametrize("decoding", [{}, {"num_beams": 3}, {"repetition_penalty": 3.0}, {"no_repeat_ngram_size": 2}])
@pytest.mark.quick_cases(6)
def test_a_prompt_decodes_the_same_alone_as_beside_longer_ones(pairs, kind, decoding):
    loader, model = build(tiny(pairs, kind, model={"args": {"generation": decoding}}))
    torch.nn.init.normal_(model.transformer.lm_head.weight, std=0.05)  # or tied weights would only echo one token
    loader.tokenizer.pad_token = loader.tokenizer.sep_token
    alone = []
    for text in SAID:
        ids = loader.tokenizer.encode(f"answer: {text}" if model.encoder_decoder else f"{text} answer:")
        ids = torch.tensor([ids if model.encoder_decoder else ids[:-1]])
        output = model.transformer.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, **decoding)
        alone.append(loader.tokenizer.decode(output[0, 0 if model.encoder_decoder else ids.shape[1] :], True))
    assert written(model, loader, SAID) == alone
    assert any(alone)


def test_sampling_is_seeded(project, pairs):
    folder = project.train(tiny(pairs, "gpt2")).folder
    sample = ["--set", 'model.args.generation={"do_sample": true, "temperature": 2}']
    runs = [project.run("predict", "-r", folder, *SAID, *sample, "--set", f"seed={seed}").rows for seed in (1, 1, 2)]
    assert runs[0] == runs[1] != runs[2]


@pytest.mark.parametrize("pad_token", [None, "[SEP]"])
def test_the_end_token_is_learnt_and_padding_is_not(project, pairs, pad_token):
    tokenizer = build(tiny(pairs, "gpt2"))[0].tokenizer
    tokenizer.eos_token, tokenizer.pad_token = "[SEP]", pad_token
    tokenizer.save_pretrained(project.root / "tokenizer")
    config = tiny(pairs, "gpt2", trainer=LONG) | {"tokenizer": str(project.root / "tokenizer")}
    loader, _ = build(config)
    data, target = next(iter(loader))
    end = loader.tokenizer.eos_token_id
    assert loader.tokenizer.pad_token_id == end
    assert (target["labels"] == end).sum(1).tolist() == [1] * len(data["input_ids"])
    assert (target["labels"][data["attention_mask"] == 0] == -100).all()
    rows = project.run("predict", "-r", project.train(config).folder, *SAID).rows
    assert {row["prediction"] for row in rows} == set(ANSWERS.values())  # each stops where it should


@pytest.mark.parametrize("kind", ["t5", "gpt2"])
def test_references_are_the_original_strings_and_never_reach_generation(project, pairs, kind):
    folder, odd = project.train(tiny(pairs, kind, trainer={"epochs": 5})).folder, "Ünknown   {words}, " * 20 + "!"
    predictions = []
    for references in (["purr"], [odd, "bark"]):
        (pairs / "test.jsonl").write_text("\n".join(json.dumps({"text": t, "target": references}) for t in SAID))
        project.run("test", "-r", folder)
        rows = records(folder / "test/predictions.jsonl")
        assert [row["references"] for row in rows] == [references] * len(SAID)
        predictions.append([row["prediction"] for row in rows])
    assert predictions[0] == predictions[1]


@pytest.mark.parametrize(
    "kind, expected",
    [
        ("t5", ["[CLS] answer: purr paw bark [SEP]", "[CLS] swim in the"]),
        ("gpt2", ["[CLS] purr paw bark fin answer:", "swim in the small"]),
    ],
)
def test_cutting_keeps_the_prompt_and_is_counted(pairs, capsys, kind, expected):
    write_csv(pairs / "valid.csv", [["purr paw bark fin gill", ANSWERS["fish"]], ["purr", "purr"]], ["text", "target"])
    args = {"max_input_length": 6, "max_target_length": 4}
    loader, _ = build(tiny(pairs, kind, data_loader={"args": args, "data_files": {"valid": "valid.csv"}}))
    example = loader.split_validation().dataset[0]
    assert loader.tokenizer.batch_decode([example.context, example.target]) == expected
    err = capsys.readouterr().err
    assert all(re.search(f"valid: 1 of 2 .*max_{side}_length", err) for side in ("input", "target"))


def test_every_layout_of_the_data_gives_the_same_examples(project, pairs):
    def examples(files, **args):
        data = {"args": args, "data_files": {"train": files, "valid": None, "test": None}}
        return [(e.context, e.target) for e in build(tiny(pairs, "t5", data_loader=data))[0].dataset]

    rows = records(pairs / "train.jsonl")
    columns = {key: [row[key] for row in rows] for key in ("text", "target")}
    (pairs / "all.json").write_text(json.dumps({"train": columns, "dev": columns}))
    write_csv(pairs / "table.csv", [[row["target"], row["text"]] for row in rows], ["ref", "mr"])
    (pairs / "a.modern").write_text("\n".join(columns["text"]) + "\n\n")
    (pairs / "a.original").write_text("\n".join(columns["target"]))
    expected = examples("train.jsonl")
    assert examples("all.json") == examples(["a.modern", "a.original"]) == expected
    assert examples("table.csv", input_column="mr", target_column="ref") == expected

    aligned = tiny(pairs, "t5", data_loader={"data_files": {"train": ["a.modern", "a.original"]}})
    (pairs / "a.original").write_text("\n".join(columns["target"][:-1]))
    assert f"has 45 lines but {pairs}/a.original has 44" in project.refused(aligned)
    (pairs / "a.original").write_text("\n".join(["purr", "", *columns["target"][2:]]))
    assert "a.original, line 2: 'target' is empty" in project.refused(aligned)


def test_merged_references_stay_on_one_side_of_the_split(project, pairs):
    rows = [[text, answer] for answer in ANSWERS.values() for text, _ in topic_rows(20, 3)]
    file = write_csv(pairs / "several.csv", rows, ["text", "target"])
    result = project.train(tiny(pairs, "t5", data_loader={"args": {"merge_references": True}}), "--data", file)
    assert "not scored" not in result.err
    (saved,) = (result.folder / "predictions").iterdir()
    assert [row["references"] for row in records(saved)] == [list(ANSWERS.values())] * 2


def test_validation_generates_on_a_subset_and_each_pass_is_saved(project, pairs):
    trainer = {"epochs": 2, "eval_every": 0.5, "test_period": 2, "tensorboard": True}
    full = project.train(tiny(pairs, "gpt2", trainer=trainer)).folder
    capped = project.train(tiny(pairs, "gpt2", trainer=trainer, data_loader={"args": {"generate_limit": 3}})).folder
    assert logged(capped, "val_loss") == pytest.approx(logged(full, "val_loss"))
    sizes = {path.stem: len(records(path)) for path in (capped / "predictions").iterdir()}
    assert sizes == {f"val-step{step}": 3 for step in (3, 6, 9, 12)} | {"test-step12": 11}
    everything = records(full / "predictions/val-step12.jsonl")
    assert records(capped / "predictions/val-step12.jsonl") == [everything[index] for index in (0, 3, 7)]
    assert [step for tag, step, *_ in curves(capped) if tag.startswith("val_predictions")] == [3, 6, 9, 12]


def test_a_glob_of_two_text_tables_is_not_a_pair_of_aligned_files(pairs):
    for name in "ab":
        (pairs / f"{name}.txt").write_text(f"text\ttarget\n{name}\t{name.upper()}\n")
    loader, _ = build(tiny(pairs, "t5", data_loader={"data_files": {"train": "?.txt"}}))
    assert [(example.pair.text, example.pair.references) for example in loader.dataset] == [("a", ["A"]), ("b", ["B"])]


def test_a_chat_turn_ends_as_its_template_ends_it(project, pairs):
    tokenizer = build(tiny(pairs, "gpt2"))[0].tokenizer
    tokenizer.chat_template = "{% for turn in messages %}[CLS] {{ turn.content }} [MASK] {% endfor %}"
    tokenizer.chat_template += "{% if add_generation_prompt %}[CLS]{% endif %}"
    tokenizer.save_pretrained(project.root / "tokenizer")
    config = tiny(pairs, "gpt2", trainer=LONG, data_loader={"args": {"chat_template": True}})
    config |= {"tokenizer": str(project.root / "tokenizer")}
    assert {example.target[-1] for example in build(config)[0].dataset} == {tokenizer.mask_token_id}
    rows = project.run("predict", "-r", project.train(config).folder, *SAID).rows
    assert {row["prediction"] for row in rows} <= set(ANSWERS.values())


def test_a_plain_language_model_continues_half_of_a_text_and_counts_cuts(pairs, capsys):
    (pairs / "valid.txt").write_text("今天天气很好\n" + "purr " * 9 + "swim " + "bark " * 10, encoding="utf-8")
    args = {"input_column": None, "task_prompt": None, "max_input_length": 3, "max_target_length": 4}
    loader, _ = build(tiny(pairs, "gpt2", data_loader={"args": args, "data_files": {"valid": "valid.txt"}}))
    chinese, long = loader.split_validation().dataset
    assert (chinese.pair.text, chinese.pair.references) == ("今天天", ["气很好"])
    assert (loader.tokenizer.decode(long.prompt), long.pair.references) == (
        "[CLS] purr swim",
        [" ".join(["bark"] * 10)],
    )
    assert re.search("valid: 1 of 2 .*max_input_length", capsys.readouterr().err)


def test_plain_language_modelling(project, pairs):
    (pairs / "lines.txt").write_text("my old puppy is near the bone\nthe kitten was very small\n" * 20)
    config = tiny(pairs, "llama", data_loader={"args": {"input_column": None, "task_prompt": None}}, trainer=LONG)
    config["data_loader"]["args"]["score_trained_rows"] = True
    valid = f"data_loader.data_files.valid={pairs / 'lines.txt'}"  # neither of two texts can be held out
    folder = project.train(config, "--data", pairs / "lines.txt", "--set", valid).folder
    rows = project.run("predict", "-r", folder, "my old", "the kitten").rows
    assert [row["prediction"] for row in rows] == ["puppy is near the bone", "was very small"]
    assert json.loads(project.run("test", "-r", folder).out)["perplexity"] < 1.3


@pytest.mark.parametrize(
    "kind, change, words",
    [
        ("t5", "model.args.generation.num_beam=2", "'num_beams'"),
        ("t5", "model.args.generation.temperature=0.5", "do_sample"),
        ("t5", "model.args.generation.custom_generate=x", "unknown key"),
        ("t5", "model.args.generation.length_penalty=2", "num_beams"),
        ("t5", "model.args.generation.min_new_tokens=50", "min_new_tokens"),
        ("t5", "data_loader.args.input_column=null", "decoder-only"),
        ("t5", "data_loader.args.max_input_length=3", "no room"),
        ("gpt2", "data_loader.args.chat_template=true", "chat_template"),
        ("gpt2", "data_loader.args.max_input_length=60", "at most 64"),
        ("gpt2", 'model.args.architecture={"model_type": "bert"}', "is an encoder"),
    ],
)
def test_a_mistake_is_named(project, pairs, kind, change, words):
    assert words in project.refused(tiny(pairs, kind), "--set", change)


@pytest.mark.pretrained
@pytest.mark.parametrize(
    "name, args, whole",
    [
        ("distilbert/distilgpt2", {"task_prompt": " Answer: "}, "Who goes there? Answer: A friend.<|endoftext|>"),
        ("distilbert/distilgpt2", {"task_prompt": None}, "Who goes there?\nA friend.<|endoftext|>"),
        ("google-t5/t5-small", {"task_prompt": "answer:"}, "answer: Who goes there?</s> A friend.</s>"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", {"task_prompt": None, "chat_template": True}, None),
    ],
)
@pytest.mark.quick_cases(2)
def test_real_tokenizers_see_the_text_as_one(tmp_path, name, args, whole):
    write_csv(tmp_path / "a.csv", [["Who goes there?", "A friend."]], ["text", "target"])
    data = {"args": args | {"max_input_length": 64}, "data_files": {"train": "a.csv", "valid": None, "test": None}}
    config = merge(tiny(tmp_path, "t5", data_loader=data), {"model": {"args": {"name": name}}, "tokenizer": None})
    (example,) = ConfigParser(config, training=False).init_obj("data_loader", module_data).dataset
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    turns = [{"role": "user", "content": "Who goes there?"}, {"role": "assistant", "content": "A friend."}]
    whole = whole or tokenizer.apply_chat_template(turns, tokenize=False).rstrip()
    assert example.context + example.target == tokenizer.encode(whole, add_special_tokens=False)
    assert tokenizer.decode(example.target, skip_special_tokens=True).strip() == "A friend."


PLAIN_LM = {
    "model": {"args": {"generation": {"min_new_tokens": 2}}},
    # Every split has the same few targets.
    "data_loader": {"args": {"input_column": None, "task_prompt": None, "score_trained_rows": True}},
}


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        *((kind, {}) for kind in ARCHITECTURES),
        ("t5", {"model": {"args": {"generation": {"num_beams": 3}}}}),
        ("gpt2", PLAIN_LM),
    ],
)
@pytest.mark.quick_cases(2)
def test_the_export_gives_the_outputs_of_predict(project, kind, changes):
    config = tiny(write_pairs(project.root / "pairs"), kind, **changes)
    run = project.train(config, "--set", "trainer.epochs=3").folder
    folder, predict = project.export(run)
    texts = ["my old puppy", "a fin is very near the tank", "purr"]
    expected = [row["prediction"] for row in project.run("predict", "-r", run, *texts).rows]
    assert any(expected) and list(map(predict, texts)) == expected
    named = merge(config, {"model": {"args": {"name": str(folder), "architecture": None}}, "tokenizer": None})
    assert project.run("test", named).out == project.run("test", "-r", run).out
    header, *rows = project.report(run).sections["Examples"]
    assert header[-4:] == ["text", "references", "prediction", "difference"] and len(rows) == 11
