"""The ranking recipe as a user runs it."""

import contextlib
import json
import math
from collections import defaultdict

import pytest
import torch
from sklearn.metrics import log_loss, ndcg_score
from support import ROOT, last, logged, records, write_csv
from tokenizers.processors import TemplateProcessing
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification, PreTrainedTokenizerFast

import data_loader as module_data
import model as module_model
import ranking_tools
from base.weights import load_weights
from options.fast_paths import speed_up
from parse_config import ConfigParser
from recipes.ranking.cross_encoder import CrossEncoder
from recipes.ranking.loader import RankingLoader
from recipes.ranking.propensities import read_propensities
from recipes.ranking.report import worst_queries
from recipes.ranking.tests.tiny import OBJECTIVES, TINY, tiny, write_logs
from utils.config.read import merge, read_config
from utils.errors import CheckpointError
from utils.untrusted import UntrustedPath

INPUTS = [
    ("red hat", "Wool hat", "warm and soft"),
    ("coat", "silk coat", ""),
    ("red hat", "", "new coat"),
    ("coat", "long coat", "warm " * 200),
    ("blue " * 200, "hat", "soft silk"),
    ("red hat", "red hat", "new"),
]


@pytest.fixture
def logs(tmp_path):
    return write_logs(tmp_path / "data")


def restore(folder):
    config = ConfigParser(None, folder, training=False)
    loader, model = config.init_input_loader(module_data), config.init_obj("model", module_model)
    load_weights(model, config.checkpoint)
    return loader, model


def build_loader(config):
    return ConfigParser(config, training=False).init_obj("data_loader", module_data)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_each_objective_trains_and_is_scored_by_its_own_click_model(project, logs, objective):
    folder = project.train(tiny(logs, objective)).folder
    for name in ("train.csv", "propensities.csv"):  # the checkpoint holds what is needed of them
        (logs / name).unlink()
    scores = json.loads(project.run("test", "-r", folder, "--data", logs / "test.csv").out)
    rows, table = records(folder / "test/predictions.jsonl"), last(folder)["state_dict"]["examination"]
    assert table.any() == (objective in ("two_tower", "dla"))

    seen = [1 / row["position"] if objective.startswith("ips") else 1 for row in rows]
    logits = torch.stack([row["prediction"] + table[row["position"] - 1] for row in rows])
    probs = (torch.tensor(seen) * logits.sigmoid()).tolist()
    assert scores["click_nll"] == pytest.approx(log_loss([row["click"] for row in rows], probs), rel=1e-5)
    queries = defaultdict(lambda: [(0, -99)])  # scikit-learn refuses a list of one
    for row in rows:
        queries[row["query_id"]].append((2 ** row["grade"] - 1, row["prediction"]))
    each = [ndcg_score(*([column] for column in zip(*pairs, strict=True)), k=10) for pairs in queries.values()]
    assert scores["ndcg@10"] == pytest.approx(sum(each) / len(each))

    loader, model = restore(folder)
    first = [row["click"] for row in rows if row["position"] == 1]
    assert loader.report(rows)[1].series["click rate"][0] == (1, pytest.approx(sum(first) / len(first)))
    curves = [value for section in model.report() for points in section.series.values() for _, value in points]
    expected = (table - table[0]).exp().tolist() if table.any() else [1 / k for k in range(1, 6)]
    assert curves == pytest.approx([] if objective.startswith("naive") else expected, rel=1e-5)


@pytest.mark.pretrained
@pytest.mark.exhaustive
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_the_shipped_config_learns_with_each_objective(project, objective):
    config = read_config(ROOT / "configs/ranking.json")
    config["data_loader"]["args"] |= {"objective": objective, "propensities": "propensities.csv"}
    folder = project.train(config).folder
    untrained, trained = (json.loads(project.run("test", *source).out) for source in ([config], ["-r", folder]))
    assert "trained_rows_left_out" not in trained
    assert 1 - trained["ndcg@10"] < (1 - untrained["ndcg@10"]) / 2


def test_the_position_table_has_its_own_rate_and_can_be_written_out_for_ips(project, logs):
    config, learnt = merge(tiny(logs), {"lr_scheduler": None, "trainer": {"max_steps": 1}}), project.root / "learnt.csv"
    folder = project.train(config).folder
    table = last(folder)["state_dict"]["examination"]
    assert table.abs().max() == pytest.approx(0.05, rel=1e-3)  # Adam's first step is the rate itself
    ranking_tools.main(["propensities", "-r", str(folder), "-o", str(learnt)])
    expected = {position: math.exp(table[position - 1] - table.max()) for position in range(1, 6)}
    assert read_propensities(learnt) == pytest.approx(expected, rel=1e-5)
    ips = project.train(tiny(logs, "ips_pointwise", propensities=str(learnt)), "--init", folder).folder
    assert dict(restore(ips)[1].report()[0].series["given"]) == read_propensities(learnt)


def assert_exports_as_a_cross_encoder(project, config):
    folder = project.train(config).folder
    inputs = write_csv(project.root / "inputs.csv", INPUTS, ["query", "title", "abstract"])
    rows = project.run("predict", "-r", folder, "--data", inputs).rows
    assert [(row["query"], row["title"]) for row in rows] == [(query.strip(), title) for query, title, _ in INPUTS]
    for row in rows:
        assert row["rank"] == sum(o["query"] == row["query"] and o["prediction"] >= row["prediction"] for o in rows)

    export, predict = project.export(folder)
    assert [predict(*given) for given in INPUTS] == pytest.approx([row["prediction"] for row in rows], abs=1e-4)
    named = config | {"model": {"type": "CrossEncoder", "args": {"name": str(export)}}, "tokenizer": None}
    again = project.train(named, "--set", "data_loader.args.masked_lm=false", "--set", "optimizer.args.lr=0").folder
    assert project.run("predict", "-r", again, "--data", inputs).rows == [pytest.approx(row) for row in rows]
    assert {"Position bias", "Worst queries"} <= project.report(folder).sections.keys()
    return folder


def test_predictions_are_in_input_order_and_match_plain_transformers(project, logs):
    folder = assert_exports_as_a_cross_encoder(project, tiny(logs, masked_lm=True, eval_batch_size=2))
    rows = project.run("predict", "-r", folder, "red hat", "coat", "red hat").rows
    assert [row["title"] for row in rows] == ["coat", "red hat"]
    assert {row["rank"] for row in rows} == {1, 2}
    assert "a query and then the documents" in project.refused("-r", folder, "red hat", script="predict")


@pytest.mark.pretrained
@pytest.mark.parametrize(
    "name",
    [
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        pytest.param("distilbert/distilbert-base-uncased", marks=pytest.mark.exhaustive),
        pytest.param("FacebookAI/roberta-base", marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.exhaustive
def test_it_starts_from_a_pretrained_model(project, logs, name):
    config = merge(tiny(logs, masked_lm=True), {"tokenizer": None, "trainer": {"max_steps": 1}})
    config["model"]["args"] = {"name": name, "architecture": {"num_hidden_layers": 1}}
    weights = last(assert_exports_as_a_cross_encoder(project, config))["state_dict"]
    # The one step is the first of the warm-up, at a rate of 0.
    for key, value in AutoModelForSequenceClassification.from_pretrained(name).state_dict().items():
        if ".layer.0." in key or ("cross-encoder" in name and "classifier" in key):
            assert torch.equal(weights[f"transformer.{key}"], value)


@pytest.mark.parametrize("options", [{}, {"mask_rate": 0.6, "mask_query": True}])
def test_masking_hides_document_tokens_and_only_in_training(logs, options):
    config = tiny(logs, masked_lm=True, batch_size=100, validation_split=5, **options)
    loader = build_loader(merge(config, {"data_loader": {"data_files": {"valid": None}}}))
    tokenizer, chosen, words = loader.tokenizer, torch.zeros(2), torch.zeros(2)
    for _ in range(20):
        ((data, target),) = loader
        assert torch.equal(data["masked"], data["input_ids"] == tokenizer.mask_token_id)
        original = torch.where(data["masked"], target["labels"], data["input_ids"])
        ordinary = ~torch.isin(original, torch.tensor(tokenizer.all_special_ids))
        assert not (data["masked"] & ~ordinary).any()
        chosen += data["token_type_ids"][data["masked"]].bincount(minlength=2)
        words += data["token_type_ids"][ordinary].bincount(minlength=2)
    assert (chosen / words).tolist() == pytest.approx([0.6, 0.6] if options else [0, 0.3], rel=0.07)
    for data, target in [*loader.split_validation(), *loader.for_evaluation()]:
        assert "labels" not in target
        assert tokenizer.mask_token_id not in data["input_ids"]


@pytest.mark.parametrize("kind", ["bert", "roberta", "electra", "modernbert"])
def test_the_token_head_matches_a_whole_masked_lm(logs, kind):
    loader = build_loader(tiny(logs, masked_lm=True))
    model = CrossEncoder(loader.tokenizer, architecture={"model_type": kind, **TINY}, masked_lm=True).eval()
    speed_up(model)  # as ConfigParser does
    whole = AutoModelForMaskedLM.from_config(model.transformer.config).eval()
    assert not whole.load_state_dict(model.transformer.state_dict() | model.token_head.state_dict(), False).missing_keys
    data, _ = next(iter(loader))
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (kind != "modernbert")]
    ours, theirs = model(**data)["tokens"], whole(**{name: data[name] for name in names}).logits[data["masked"]]
    torch.testing.assert_close(ours, theirs)
    for logits in (ours, theirs):
        logits.square().sum().backward()
    torch.testing.assert_close(*(m.get_input_embeddings().weight.grad for m in (model.transformer, whole)))


def test_each_part_of_the_loss_has_its_own_curve(project, logs):
    folder = project.train(tiny(logs, "dla", masked_lm=True)).folder
    parts = [logged(folder, f"{part}_loss")[2] for part in ("click", "examination", "masked_lm")]
    assert sum(parts) == pytest.approx(logged(folder, "loss")[2])
    vocabulary = last(folder)["model"]["stored_config"]["vocab_size"]
    assert parts[2] == pytest.approx(math.log(vocabulary), rel=0.15)  # so it is a mean over the masked tokens
    assert not logged(folder, "val_masked_lm_loss")


def test_evaluation_takes_judgments_alone_or_positions_deeper_than_training(project, logs):
    folder = project.train(tiny(logs), "--data", logs / "train.csv").folder
    scores = json.loads(project.run("test", "-r", folder, "--data", logs / "judgments.csv").out)
    assert scores["click_nll"] is None
    assert 0 < scores["ndcg@10"] <= 1
    header, found = ["query_id", "query", "title", "abstract", "position", "click"], []
    for position in (5, 40):
        log = write_csv(logs / "deep.csv", [(1, "hat", "hat", "", position, 1)], header)
        found.append(json.loads(project.run("test", "-r", folder, "--data", log).out))
    assert found[0] == found[1]
    assert found[0]["ndcg@10"] is None
    project.run("test", "-r", folder)  # on the held-out tenth
    assert len({row["query_id"] for row in records(folder / "test/predictions.jsonl")}) == 3


def test_the_worst_queries_come_first_and_ties_do_not_hide_them():
    scores = {"right": [3, 2, 1], "second": [2, 3, 1], "tied": [0, 0, 0]}
    for label in ("grade", "click"):
        rows = [
            {"query": query, "title": title, "abstract": "", label: int(title == "a"), "prediction": score}
            for query, values in scores.items()
            for title, score in zip("abc", values, strict=True)
        ]
        assert worst_queries(rows)[0].rows == [["tied", 3, "a", 1, "b", 0], ["second", 2, "a", 1, "b", 0]]


@pytest.mark.parametrize("key", ["loss.args.objective", "model.args.objective"])
def test_the_objective_is_set_in_one_place(project, logs, key):
    assert "data_loader.args.objective" in project.refused(tiny(logs), "--set", f"{key}=dla")


def test_another_recipe_s_loss_is_refused(project, logs):
    assert "goes with this loader" in project.refused(tiny(logs), "--set", "loss=cross_entropy")


@pytest.mark.parametrize(
    "changes",
    [
        ["data_loader.data_files.valid=judgments.csv"],
        ["data_loader.args.grade_column=null", "trainer.monitor=max val_ndcg@10"],
    ],
)
def test_an_undefined_score_neither_chooses_a_best_nor_stops_the_run(project, logs, changes):
    result = project.train(
        tiny(logs), *(f"--set={c}" for c in [*changes, "trainer.early_stop=1", "trainer.eval_every=1"])
    )
    assert "Change trainer.monitor" in result.err and "Training finished" in result.out
    assert not (result.folder / "model_best.pth").exists()


def test_a_partly_judged_or_shattered_log_is_explained(project, logs):
    header = ["query_id", "query", "title", "abstract", "position", "click", "grade"]
    rows = [[1, f"hat {n // 4 % 2}", f"red {n}", "", 4 - n % 4, n % 2, "" if n == 5 else 1] for n in range(40)]
    args = [tiny(logs), "--data", write_csv(project.root / "log.csv", rows, header)]
    assert "grade_column to null" in project.refused(*args, "--set", "data_loader.args.skip_empty=true")
    args += ["--set", "data_loader.args.grade_column=null"]
    assert "query_id_column" in project.refused(*args, "--set", "data_loader.args.objective=naive_listwise")
    assert "no grades" in project.train(*args).err
    assert "args.grade_column" in project.refused(tiny(logs, grade_column="grde"))


def test_propensities_are_not_read_where_no_data_may_be(tmp_path):
    tokenizer = ConfigParser(tiny(write_logs(tmp_path)), training=False).init_obj("data_loader", module_data).tokenizer
    options = {"objective": "ips_pointwise", "training": False, "batch_size": 1}
    for name in (tmp_path / "propensities.csv", tmp_path / "missing.csv"):
        with pytest.raises(CheckpointError, match="asks for the data"):
            RankingLoader(tokenizer, propensities=UntrustedPath(name), **options)
    options["stored_propensities"] = {"file": "p.csv", "table": [[1, 0.5]]}
    assert RankingLoader(tokenizer, propensities=UntrustedPath("p.csv"), **options).propensities


def test_an_untrusted_checkpoint_cannot_name_propensities_to_read(project, logs):
    checkpoint = last(project.train(tiny(logs, "ips_pointwise")).folder)
    checkpoint["config"]["data_loader"]["args"]["propensities"] = str(logs / "other.csv")
    torch.save(checkpoint, path := project.root / "downloaded.pth")
    assert "asks for the data" in project.refused("-r", path, "query", "title", script="predict")


@pytest.mark.parametrize("fast_paths", [True, False])
def test_without_fast_paths_the_masked_lm_loss_takes_a_second_backward_pass(logs, fast_paths):
    config = ConfigParser(tiny(logs, masked_lm=True), None, {"trainer.fast_paths": fast_paths}, training=False)
    data, target = next(iter(config.init_obj("data_loader", module_data)))
    loss = config.init_loss(module_model)(config.init_obj("model", module_model)(**data), target)["masked_lm"]
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="fast_paths") if fast_paths else contextlib.nullcontext():
        loss.backward()


def write_searches(path, queries):
    rows = [
        [n, query, title, "", at, at % 2, at % 2]
        for n, query in enumerate(queries)
        for at, title in [(1, "a"), (2, "b")]
    ]
    return write_csv(path, rows, ["query_id", "query", "title", "abstract", "position", "click", "grade"])


def test_no_query_that_was_trained_on_is_scored(project):
    """Copies differ in case, which the tokenizer cannot see."""
    queries = [f"q{number}" for number in range(20)]
    config = tiny("unused", score_trained_rows=False)
    log = write_searches(project.root / "log.csv", [*queries, *map(str.upper, queries)])
    run = project.train(config, "--data", log).folder
    log.unlink()

    test = write_searches(project.root / "test.csv", queries)
    scores = json.loads(project.run("test", "-r", run, "--data", test).out)
    rows = records(run / "test/predictions.jsonl")
    assert [row["query"] for row in rows[::2]] == queries
    assert scores["trained_rows_left_out"] == sum("trained_on" in row for row in rows[::2]) == 18
    firsts = [row["rank"] for row in rows[::2] if "trained_on" not in row]
    assert scores["mrr@10"] == pytest.approx(sum(1 / rank for rank in firsts) / 2)


def test_a_run_keeps_the_normalising_that_it_began_with(project, logs):
    checkpoint = last(project.train(tiny(logs, "ips_listwise"), "--set", "trainer.max_steps=1").folder)
    for version, is_normalised in [(2, False), (1, True)]:
        config = ConfigParser(tiny(logs, "ips_listwise") | {"loss": "ClickLoss"}, training=False)
        config.checkpoint = checkpoint | {"rules_version": version}
        config.init_obj("data_loader", module_data)
        assert config.init_loss(module_model).normalize is is_normalised


@pytest.mark.parametrize("kind", ["albert", "xlnet", "fnet", "gpt2"])
def test_any_model_gets_a_whole_pair_and_scores_it_alike_in_any_batch(project, logs, kind):
    """Each tokenizer frames a pair as that family's does, and none gives segment ids unless it is asked."""
    templates = {
        "xlnet": {"single": "$A [SEP] [CLS]:2", "pair": "$A [SEP] $B:1 [SEP]:1 [CLS]:2"},
        "gpt2": {"single": "$A", "pair": "$A $B:1"},
    }
    backend = build_loader(tiny(logs)).tokenizer.backend_tokenizer
    if kind in templates:
        backend.post_processor = TemplateProcessing(**templates[kind], special_tokens=[("[CLS]", 2), ("[SEP]", 3)])
    special = {"eos_token": "[SEP]"} if kind == "gpt2" else {"sep_token": "[SEP]", "cls_token": "[CLS]"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]", unk_token="[UNK]", **special)
    tokenizer.save_pretrained(project.root / "tokenizer")

    sizes = {
        "albert": TINY,
        "fnet": {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 32},
        "xlnet": {"n_layer": 1, "n_head": 2, "d_model": 16, "d_inner": 32},
        "gpt2": {"n_layer": 1, "n_head": 2, "n_embd": 16},
    }
    config = tiny(logs) | {"tokenizer": str(project.root / "tokenizer")}
    config["model"]["args"] = {"architecture": {"model_type": kind, "initializer_range": 0.3, **sizes[kind]}}
    run = project.train(config, "--set", "trainer.max_steps=1").folder
    inputs = write_csv(project.root / "inputs.csv", INPUTS, ["query", "title", "abstract"])
    together = [row["prediction"] for row in project.run("predict", "-r", run, "--data", inputs).rows]
    exported = project.from_card(run)
    assert [exported["predict"](*given) for given in INPUTS] == pytest.approx(together, abs=1e-4)
    pair = exported["tokenizer"]("red", "hat")
    assert "red [SEP] hat" in exported["tokenizer"].decode(pair["input_ids"])
    assert kind == "gpt2" or 1 in pair["token_type_ids"]


@pytest.mark.pretrained
@pytest.mark.exhaustive
def test_the_shipped_config_reads_long_texts_whole_and_has_no_propensities(project):
    rows = [[n // 2, f"hat {n // 2}", "hat", "warm " * 400, 1 + n % 2, n % 2] for n in range(20)]
    log = write_csv(project.root / "log.csv", rows, ["query_id", "query", "title", "abstract", "position", "click"])
    args = [read_config(ROOT / "configs/ranking.json"), "--data", log]
    messages = project.train(*args).err
    assert "warning" not in messages and "truncated" not in messages
    assert "args.propensities" in project.refused(*args, "--set", "data_loader.args.objective=ips_listwise")
