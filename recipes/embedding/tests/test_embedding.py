"""The negatives, the retrieval scores and the data, against enumerations and scikit-learn."""

import json
import math
import random
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import ndcg_score
from support import last, records, write_csv

import data_loader as module_data
import predict
from parse_config import ConfigParser
from recipes.embedding.loss import EmbeddingLoss
from recipes.embedding.model import TextEmbedder
from recipes.embedding.search import BM25, nearest_documents
from recipes.embedding.tests.tiny import WORDS, texts, tiny, write_data, write_rows
from utils.config.read import merge
from utils.errors import DataError, UserError


def loader_of(folder, file, corpus=None, **arguments):
    config = tiny(folder, **arguments)
    config["tokenizer"]["args"]["min_frequency"] = 1
    config["data_loader"]["data_files"] = {"train": file.name, "corpus": corpus and corpus.name}
    return ConfigParser(config, training=False).init_obj("data_loader", module_data)


def test_a_text_that_is_right_for_a_query_is_never_its_negative(tmp_path):
    rng, pool = random.Random(0), texts(9, 1)
    rows = [
        {"query": rng.choice(pool[:5]), "positive": rng.choice(pool[4:]), "negative": rng.sample(pool[3:], n % 3)}
        for n in range(14)
    ]
    rows[1]["positive"] = rows[0]["positive"].replace(" ", "  ")  # which has the same tokens
    loader = loader_of(tmp_path, write_rows(tmp_path / "train.jsonl", rows))
    target = loader.load(np.arange(8), epoch=1).target
    vectors = torch.randn(8, 4, 5)

    documents = [
        (row, column, text.split())
        for row in range(8)
        for column, text in enumerate([rows[row]["positive"], *rows[row]["negative"]], 1)
    ]
    losses = []
    for row in range(8):
        query = rows[row]["query"]
        right = [query.split(), *(other["positive"].split() for other in rows if other["query"] == query)]
        candidates = [vectors[row, 1], *(vectors[r, c] for r, c, words in documents if words not in right)]
        assert 1 < len(candidates) < len(documents)
        losses.append(-(20 * F.cosine_similarity(vectors[row, :1], torch.stack(candidates))).log_softmax(0)[0])
    torch.testing.assert_close(EmbeddingLoss()(vectors, target), torch.stack(losses).mean())


def test_scores_are_those_of_a_full_search_and_each_text_is_encoded_once(project, monkeypatch):
    folder = write_data(project.root / "data")
    run = project.train(merge(tiny(folder), {"trainer": {"max_steps": 1}})).folder
    rows, corpus = records(folder / "test.jsonl"), records(folder / "corpus.jsonl")
    rows[0]["relevant"] = ["d3", "d4"]
    rows[1]["positive"] = corpus[0]["text"]
    rows.append({"query": rows[2]["query"], "positive": "hat hat hat", "negative": []})
    rows.append(records(folder / "train.jsonl")[0] | {"positive": "coat coat", "negative": []})  # a trained query
    file = write_rows(folder / "other.jsonl", rows)

    encoded, embed = Counter(), TextEmbedder.embed

    def counting(self, ids, mask):
        encoded.update(tuple(row[is_real.bool()].tolist()) for row, is_real in zip(ids, mask, strict=True))
        return embed(self, ids, mask)

    monkeypatch.setattr(TextEmbedder, "embed", counting)
    monkeypatch.setattr("options.statistics.testing.try_scoring", lambda evaluator: None)
    scores = json.loads(project.run("test", "-r", run, "--data", file).out)
    monkeypatch.undo()
    assert sorted(encoded.values())[-2:] == [1, 2]  # one query is in two rows
    assert scores["trained_rows_left_out"] == 1

    rows.pop()
    right = {row["query"]: {other["positive"] for other in rows if other["query"] == row["query"]} for row in rows}
    right[rows[0]["query"]] |= {corpus[3]["text"], corpus[4]["text"]}
    documents = {entry["text"] for entry in corpus} | {t for row in rows for t in [row["positive"], *row["negative"]]}
    model = predict.load(run)
    vectors = np.array([row["prediction"] for row in model.predict([*right, *documents])])
    queries, vectors = np.split(vectors, [len(right)])
    is_right = np.array([[text in found for text in documents] for found in right.values()])
    top = np.take_along_axis(is_right, np.argsort(-queries @ vectors.T), 1)[:, :10]
    assert 0 < scores["retrieval_ndcg"] == pytest.approx(ndcg_score(is_right, queries @ vectors.T, k=10))
    assert scores["retrieval_recall"] == pytest.approx(np.mean(top.sum(1) / is_right.sum(1)))
    assert scores["retrieval_mrr"] == pytest.approx(np.mean(top.any(1) / (1 + top.argmax(1))))
    assert "retrieval_ndcg" in (run / "test/intervals.json").read_text()


def test_a_search_in_chunks_finds_what_a_whole_one_does():
    queries, documents = torch.randn(5, 8), torch.randn(300, 8)
    found = nearest_documents(queries, ((part.tolist(), documents[part]) for part in torch.randperm(300).split(7)))
    assert found == F.cosine_similarity(queries[:, None], documents, dim=2).topk(101).indices.tolist()


def test_bm25_ranks_as_its_formula_does():
    rng = random.Random(0)
    documents = list({" ".join(rng.choices(WORDS, k=rng.randint(1, 12))) for _ in range(60)})
    mean_length = np.mean([len(text.split()) for text in documents])

    def score(text):
        total = 0
        for word in ("red", "hat", "silk"):
            having, count = sum(word in other.split() for other in documents), text.split().count(word)
            idf = math.log(1 + (len(documents) - having + 0.5) / (having + 0.5))
            total += idf * count * 2.2 / (count + 1.2 * (0.25 + 0.75 * len(text.split()) / mean_length))
        return total

    found = BM25(documents).search("Red hat, SILK zebra", 20)
    assert list(map(score, found)) == pytest.approx(sorted(map(score, documents), reverse=True)[:20])


def test_mined_negatives_are_near_the_query_and_neither_right_nor_held_out(tmp_path):
    rows = [{"query": "red hat", "positive": text} for text in ("red hat new", "a red hat")]
    rows += [{"query": f"red {word}", "positive": f"red {word} sale"} for word in WORDS[1:4]]
    corpus = write_rows(tmp_path / "c.jsonl", [{"text": text} for text in ("red  hat new", "red hat box", "coat")])
    file = write_rows(tmp_path / "train.jsonl", rows)
    assert loader_of(tmp_path, file, corpus, mined_negatives=1).dataset.pairs[1].negatives == ["red hat box"]

    loader = loader_of(tmp_path, file, mined_negatives=9, validation_split=0.4)
    trained = [loader.dataset.pairs[index] for index in loader.sampler]
    for pair in trained:
        assert set(pair.negatives) == {other.positive for other in trained if other.query != pair.query} != set()


def test_every_way_of_giving_negatives_reads_alike(tmp_path):
    rows = [("a", "b", []), ("c", "d", ['it\'s "e"', "f, g"])]
    table = [(query, positive, *[*hard, "", ""][:2]) for query, positive, hard in rows]
    as_json = [(query, positive, json.dumps(hard)) for query, positive, hard in rows]
    late = [{"query": "a", "positive": "b"}, {"query": "c", "positive": ["d"], "Negatives": rows[1][2]}]
    files = [
        write_rows(tmp_path / "late.jsonl", late),
        # As an xlsx file gives them, or a DataFrame that was read from a CSV.
        write_rows(tmp_path / "cells.jsonl", [{"query": q, "positive": p, "negative": str(n)} for q, p, n in rows]),
        write_csv(tmp_path / "wide.csv", table, ["query", "positive", "negative_1", "negative_2"]),
        write_csv(tmp_path / "pandas.csv", rows, ["query", "positive", "negative"]),
        write_csv(tmp_path / "json.csv", as_json, ["query", "positive", "neg"]),
    ]
    loaders = [loader_of(tmp_path, file) for file in files]
    named = write_csv(tmp_path / "named.csv", table, ["query", "positive", "x", "y"])
    for loader in [*loaders, loader_of(tmp_path, named, negative_column=["x", "y"])]:
        assert [(pair.query, pair.positive, pair.negatives) for pair in loader.dataset.pairs] == rows


def test_the_rows_of_one_query_stay_on_one_side(tmp_path):
    queries, documents = texts(20, 0), texts(60, 1)
    rows = [{"query": queries[number % 20], "positive": text} for number, text in enumerate(documents)]
    loader = loader_of(tmp_path, write_rows(tmp_path / "train.jsonl", rows), validation_split=0.2)
    assert len(loader.held_out) == 12 and not set(loader.held_out % 20) & set(loader.sampler % 20)


def test_a_document_s_queries_stay_together_when_positives_come_in_lists(tmp_path):
    queries, documents = texts(20, 0), texts(20, 1)
    rows = [{"query": query, "positive": documents[n % 10 :: 10]} for n, query in enumerate(queries)]
    file = write_rows(tmp_path / "train.jsonl", rows)
    loader = loader_of(tmp_path, file, validation_split=0.2, group_column="positive")
    kept, held_out = ({loader.dataset.pairs[i].positive for i in side} for side in (loader.sampler, loader.held_out))
    assert len(held_out) == 4 and not kept & held_out


def test_a_command_in_brackets_is_not_taken_for_a_list(tmp_path):
    rows = [("is it set", '[ "$name" ]'), ("list them", "ls")]
    loader = loader_of(tmp_path, write_csv(tmp_path / "train.csv", rows, ["query", "positive"]))
    assert [(pair.query, pair.positive) for pair in loader.dataset.pairs] == rows


def test_relevant_names_beir_s_ids_and_with_no_corpus_may_mark_a_wrong_pair(tmp_path):
    file = write_rows(tmp_path / "train.jsonl", [{"query": "a", "positive": "b", "relevant": 0}])
    corpus = write_rows(tmp_path / "c.jsonl", [{"_id": "0", "title": "", "text": "c", "metadata": {}}])
    assert loader_of(tmp_path, file, corpus).dataset.relevant["a"] == {"b", "c"}
    with pytest.raises(DataError, match=r"line 1.*score_column"):
        loader_of(tmp_path, file)


def test_a_tokenizer_whose_class_pads_on_the_left_is_saved_to_pad_on_the_right(tmp_path, monkeypatch):
    tokenizer = loader_of(tmp_path, write_data(tmp_path) / "train.jsonl").tokenizer
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    monkeypatch.setattr(type(tokenizer), "padding_side", "left")  # as Gemma's does
    assert type(tokenizer).from_pretrained(tmp_path / "tokenizer").padding_side == "right"


@pytest.mark.parametrize(
    ("extra", "arguments", "named"),
    [
        ({"label": 0}, {}, r"line 2.*score_column"),
        ({"relevant": ["d9"]}, {}, r"line 2.*'d9'"),
        ({"positive": []}, {}, r"line 2.*'positive'"),
        ({}, {"batch_size": 1}, "micro_batch_size"),
        ({}, {"query_prompt": "a b c ", "max_length": 5}, "max_length"),
    ],
)
def test_what_would_train_wrongly_is_refused(tmp_path, extra, arguments, named):
    file = write_rows(tmp_path / "t.jsonl", [{"query": "a", "positive": "b"}, {"query": "c", "positive": "d"} | extra])
    with pytest.raises(UserError, match=named):
        loader_of(tmp_path, file, write_rows(tmp_path / "c.jsonl", [{"id": "d1", "text": "b"}]), **arguments)


def test_one_id_cannot_have_two_texts(tmp_path):
    corpus = write_rows(tmp_path / "c.jsonl", [{"id": 1, "text": "b"}, {"id": "1", "text": "c"}])
    with pytest.raises(DataError, match="line 2"):
        loader_of(tmp_path, write_data(tmp_path) / "train.jsonl", corpus)


@pytest.mark.exhaustive
def test_scored_pairs_train_and_are_scored_by_rank_correlation(project):
    from scipy.stats import spearmanr

    pairs = zip(texts(40, 0), texts(40, 1), strict=True)
    rows = [(one, other, len(set(one.split()) & set(other.split()))) for one, other in pairs]
    file = write_csv(project.root / "pairs.csv", rows, ["query", "positive", "score"])
    config = tiny(project.root, score_column="score")
    assert "similarity_spearman" in project.refused(config, "--data", file)

    config = merge(config, {"metrics": ["similarity_spearman"], "trainer": {"monitor": "max val_similarity_spearman"}})
    run = project.train(config, "--data", file).folder
    scores = json.loads(project.run("test", "-r", run).out)
    predictions = records(run / "test/predictions.jsonl")
    expected = spearmanr([row["cosine"] for row in predictions], [int(row["score"]) for row in predictions])
    assert scores["similarity_spearman"] == pytest.approx(expected.statistic)


@pytest.mark.exhaustive
def test_init_keeps_the_pooling_and_the_prompts(project):
    config = merge(tiny(write_data(project.root / "data")), {"trainer": {"max_steps": 1}})
    flags = ["--set=model.args.pooling=max", '--set=data_loader.args.query_prompt="red "']
    first = project.train(config, *flags).folder
    second = project.train(config, "--init", first, "--lr", 0).folder
    assert last(second)["data_loader"]["query_prompt"] == "red "
    assert project.run("predict", "-r", second, "hat").rows == project.run("predict", "-r", first, "hat").rows
