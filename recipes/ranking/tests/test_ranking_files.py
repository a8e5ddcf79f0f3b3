"""Reading logs, judgments and propensities, and made-up files in the layout of Baidu-ULTR, which is withdrawn."""

import gzip
import json
import pickle
import random

import pytest
from support import ROOT, finish, last, records, write_csv

import ranking_tools
from benchmarks import ranking_cranfield
from benchmarks.ranking_memory import baidu_line
from recipes.ranking.baidu import BaiduULTRLoader
from recipes.ranking.loader import RankingLoader
from recipes.ranking.propensities import read_propensities
from recipes.ranking.tests.tiny import TINY, tiny, write_logs
from utils.config.read import merge, read_config
from utils.errors import DataError, run_script
from utils.pretrained import UntrainedTokenizer

HEADER = ["query_id", "query", "title", "abstract", "position", "click"]
LOG = [
    ["a", "red hat", "hat", "warm wool", 1, 0],
    ["a", "red hat", "coat", "", 2, 1],
    ["b", "coat", "silk coat", "long", 2, 1],
    ["b", "coat", "", "new", 4, 0],
    ["b", "coat", "hat", "soft", 5, 1],
]


def load(path, kind=RankingLoader, **arguments):
    tokenizer = UntrainedTokenizer("word", {"min_frequency": 1})
    return kind(tokenizer, data_files={"train": str(path)}, batch_size=100, shuffle=False, **arguments)


def lists(loader):
    """Each query's (text, position, click), as the model is given them."""
    ((data, target),) = loader
    texts = [
        loader.tokenizer.decode(ids[mask > 0])
        for ids, mask in zip(data["input_ids"], data["attention_mask"], strict=True)
    ]
    rows = list(zip(texts, data["position"].tolist(), target["click"].tolist(), strict=True))
    return [[rows[row] for row in query if row >= 0] for query in target["rows"].tolist()]


def test_every_form_of_a_log_reads_the_same(tmp_path):
    expected = [
        [
            (f"[CLS] {q} [SEP] {title} [SEP] {text} [SEP]".replace("  ", " "), *rest)
            for i, q, title, text, *rest in LOG
            if i == key
        ]
        for key in "ab"
    ]
    lines = "".join(json.dumps(dict(zip(HEADER, [*row[:5], bool(row[5])], strict=True))) + "\n" for row in LOG)
    (tmp_path / "log.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    write_csv(tmp_path / "mixed.tsv", [LOG[i] for i in (1, 4, 2, 0, 3)], HEADER, delimiter="\t")
    write_csv(
        tmp_path / "excel.csv",
        [[*row[:4], f"{row[4]},0", f"{row[5]:E}"] for row in LOG],
        map(str.upper, HEADER),
        delimiter=";",
    )
    write_csv(tmp_path / "part1.csv", LOG[:3], HEADER)
    write_csv(tmp_path / "part2.csv", LOG[3:], HEADER)
    for name in ("log.jsonl.gz", "mixed.tsv", "excel.csv", "part*.csv"):
        assert lists(load(tmp_path / name)) == expected, name
    renamed = write_csv(tmp_path / "renamed.csv", [row[1:] for row in LOG], ["q", "title", "snippet", "rank", "click"])
    names = {"query_id_column": None, "query_column": "q", "abstract_column": "snippet", "position_column": "rank"}
    assert lists(load(renamed, **names)) == expected


def test_a_query_shown_again_under_the_same_id_is_another_list(tmp_path):
    once = lists(load(write_csv(tmp_path / "once.csv", LOG, HEADER)))
    assert lists(load(write_csv(tmp_path / "twice.csv", LOG * 2, HEADER))) == [once[0], once[0], once[1], once[1]]
    with pytest.raises(DataError, match=r"sorted\.csv, line 5: position 2 comes twice"):
        load(write_csv(tmp_path / "sorted.csv", sorted(LOG * 2, key=lambda row: (row[0], row[4])), HEADER))


def test_a_log_is_converted_once_and_then_mapped(tmp_path, monkeypatch):
    first = load(path := write_csv(tmp_path / "log.csv", LOG * 500, HEADER))
    assert first.lengths[0] == sum(map(len, first.dataset[0]["input_ids"])) == 9 + 7
    assert len(pickle.dumps(first.dataset.rows)) < 1000  # what a spawned worker is sent
    assert load(path, max_length=6).lengths[0] == 12
    monkeypatch.setattr("recipes.ranking.loader.read_results", None)
    assert load(path).describe() == first.describe()


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("position", 0, "'position' should be a whole number from 1"),
        ("position", 1.5, "'position' should be a whole number from 1"),
        ("click", 2, "'click' should be 0 or 1"),
        ("click", "", "'click' is empty"),
        ("query", "", "'query' is empty"),
        ("grade", -1, "'grade' should be a whole number from 0"),
    ],
)
def test_a_bad_value_names_its_file_and_line(tmp_path, column, value, message):
    header, rows = [*HEADER, "grade"], [[*row, 1] for row in LOG]
    rows[2][header.index(column)] = value
    with pytest.raises(DataError, match=rf"log\.csv, line 4: {message}"):
        load(write_csv(tmp_path / "log.csv", rows, header))


def test_a_log_that_cannot_train_is_refused(project):
    config = tiny(folder := write_logs(project.root))
    assert "simulate" in project.refused(config, "--data", folder / "judgments.csv")
    unclicked = write_csv(folder / "none.csv", [[*row[:5], 0] for row in LOG], HEADER)
    assert "none.csv: the train data has no clicks" in project.refused(config, "--data", unclicked)
    misnamed = write_csv(folder / "snippet.csv", LOG, [*HEADER[:3], "snippet", *HEADER[4:]])
    assert "line 1: there is no column 'abstract'" in project.refused(config, "--data", misnamed)
    (folder / "cut.csv.gz").write_bytes(gzip.compress((folder / "train.csv").read_bytes())[:-30])
    assert "cut.csv.gz is cut off" in project.refused(config, "--data", folder / "cut.csv.gz")


def test_an_estimator_s_file_has_its_name_and_may_have_gaps(tmp_path):
    path = tmp_path / "pivot_one.csv"
    path.write_text("position,pivot_one\n1,1.0\n2,0.25\n3,0.00\n4,0.5\n5,\n")
    assert read_propensities(path) == {1: 1, 2: 0.25, 3: 0.25, 4: 0.5, 5: 0.25}
    path.write_text("pivot_one,position\n1.0,1\n0.25,2\n")
    assert read_propensities(path) == {1: 1, 2: 0.25}
    refused = {"position,ctr\n1,0.0": "no propensity above 0", "position,ctr\n1,-1": "line 2"}
    for text, message in (refused | {"position,ctr,pivot_one\n1,1,1": "just one column"}).items():
        path.write_text(text)
        with pytest.raises(DataError, match=message):
            read_propensities(path)


def test_propensities_must_cover_the_log_and_be_its_own(project):
    config = tiny(folder := write_logs(project.root / "data"), "ips_listwise")
    assert "needs a position,propensity CSV" in project.refused(config, "--set", "data_loader.args.propensities=null")
    assert "There is no file" in project.refused(config, "--data", write_csv(project.root / "own.csv", LOG, HEADER))
    listed = f"data_loader.data_files.train={json.dumps([str(project.root / 'own.csv')])}"
    assert "There is no file" in project.refused(config, "--set", listed)
    write_csv(folder / "propensities.csv", [(1, 1), (2, 0.5), (4, 0.2), (5, 0.1)], ["position", "propensity"])
    line = next(n for n, text in enumerate((folder / "train.csv").read_text().splitlines(), 1) if text[-5] == "3")
    assert f"train.csv, line {line}: position 3 is missing from propensities.csv" in project.refused(config)


def test_weights_are_not_taken_for_propensities(tmp_path):
    with pytest.raises(DataError, match=r"args\.propensities: .*above 1"):
        read_propensities(write_csv(tmp_path / "p.csv", [(1, 1), (2, 2)], ["position", "propensity"]))


@pytest.mark.parametrize("row", [(2, 0), (2, -0.5), (2, "nan"), (2, "50%"), (2, ""), (1, 0.5), (0, 0.5)])
def test_a_bad_propensity_names_its_line(tmp_path, row):
    with pytest.raises(DataError, match=r"p\.csv, line 3: "):
        read_propensities(write_csv(tmp_path / "p.csv", [(1, 1), row], ["position", "propensity"]))


def test_the_tools_refuse_mistakes_and_never_overwrite_their_input(project):
    judgments, log = write_logs(project.root) / "judgments.csv", project.root / "log.csv"
    before = judgments.read_bytes()
    naive = project.train(tiny(project.root, "naive_listwise")).folder
    for message, command in {
        "different files": ["simulate", judgments, "-o", judgments],
        "--click-noise: expected": ["simulate", judgments, "-o", log, "--click-noise", 2],
        "there is no column 'label'": ["simulate", judgments, "-o", log, "--column", "grade=label"],
        "learnt no position bias": ["propensities", "-r", naive, "-o", log],
    }.items():
        assert run_script(lambda command=command: ranking_tools.main(list(map(str, command)))) == 2
        assert message in project.capsys.readouterr().err
    assert judgments.read_bytes() == before
    assert not log.exists()


def write_part(path, lines):
    path.write_bytes(gzip.compress("".join(lines).encode()))
    return path


def write_baidu(folder):
    rng = random.Random(0)

    def ids(count):
        return [rng.randrange(21_990) for _ in range(count)]

    for part in range(2):
        results = [[baidu_line(n, ids(9), ids(150), rng.randint(0, 1)) for n in (1, 2)] for _ in range(3)]
        write_part(folder / f"part-0000{part}.gz", (f"{n}\t{n}\x015\t\n" + "".join(r) for n, r in enumerate(results)))
    annotations = [(7, "1\x012", "3", "4", 0), (7, "5", "3", "", 1), (8, "1\x012", "21429", "4\x019", 4)]
    (folder / "annotations.txt").write_text("".join("\t".join(map(str, [*row, 9])) + "\n" for row in annotations))
    return folder


def test_baidu_ids_special_tokens_and_ignored_titles(tmp_path):
    titles = [[5, 6], [21429], [21429, 1], [3742, 11492, 12169, 5061, 16905], [21989]]
    results = [baidu_line(n, title, [0] * (n == 1), n % 2) for n, title in enumerate(titles, 1)]
    write_part(tmp_path / "part-00000.gz", ["9\t7\x018\t\n", *results, "9\t1\t2\n", results[1], "10\t1\t\n"])
    write_part(tmp_path / "part-00001.gz", ["9\t3\t\n", results[0]])
    loader = load(tmp_path / "part-*", BaiduULTRLoader)
    ((data, target),) = loader
    assert len(loader.tokenizer) == 22_000
    assert loader.tokenizer.mask_token_id == 3
    assert data["input_ids"].tolist() == [
        [2, 17, 18, 1, 15, 16, 1, 10, 1],
        [2, 17, 18, 1, 21439, 11, 1, 1, 0],
        [2, 17, 18, 1, 21999, 1, 1, 0, 0],
        [2, 13, 1, 15, 16, 1, 10, 1, 0],
    ]
    assert data["token_type_ids"][0].tolist() == [0, 0, 0, 0, 1, 1, 1, 1, 1]
    assert data["position"].tolist() == [1, 3, 4, 1]
    assert target["rows"].tolist() == [[0, 1, 2], [3, -1, -1]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1\turl\t5\t6\t0\t1\n", "expected 3 or 32 tab-separated columns, found 6"),
        (baidu_line(2, [21990], [], 0), "the title holds '21990'"),
        (baidu_line(2, [1], ["x"], 0), "the abstract holds 'x'"),
        (baidu_line(2, [1], [], 7), "'click' should be 0 or 1"),
        (baidu_line("", [1], [], 0), "'position' should be"),
    ],
    ids=range(5),
)
def test_a_bad_baidu_line_is_named(tmp_path, line, message):
    with pytest.raises(DataError, match=rf"part-0\.gz, line 3: {message}"):
        load(write_part(tmp_path / "part-0.gz", ["1\t2\t\n", baidu_line(1, [3], [4], 1), line]), BaiduULTRLoader)


def test_a_cut_off_or_headless_baidu_file_is_named(tmp_path):
    part = write_baidu(tmp_path) / "part-00001.gz"
    part.write_bytes(part.read_bytes()[:-500])
    with pytest.raises(DataError, match=r"part-00001\.gz is cut off"):
        load(tmp_path / "part-*", BaiduULTRLoader)
    write_part(part, [baidu_line(1, [3], [4], 1)])
    with pytest.raises(DataError, match=r"part-00001\.gz, line 1: a result comes before any query"):
        load(tmp_path / "part-*", BaiduULTRLoader)


@pytest.mark.parametrize("size", [TINY, pytest.param({}, marks=pytest.mark.exhaustive)], ids=["tiny", "full"])
def test_the_paper_config_runs_on_baidu_files(project, size):
    arguments = {"data_dir": str(write_baidu(project.root)), "num_workers": 0, "batch_size": 1}
    changes = {"n_gpu": 0, "model": {"args": {"architecture": size}}, "data_loader": {"args": arguments}}
    folder = project.train(merge(read_config(ROOT / "configs/ranking_baidu.json"), changes), "--debug").folder
    assert last(folder)["state_dict"]["transformer.bert.embeddings.word_embeddings.weight"].shape[0] == 22_000
    assert records(folder)[-1]["val_click_nll"] > 0

    six = (project.root / "annotations.txt").read_text().splitlines()
    (five := project.root / "five.txt").write_text("".join(line[2:] + "\n" for line in six))
    scores = json.loads(project.run("test", "-r", folder).out)
    assert json.loads(project.run("test", "-r", folder, "--data", five).out) == scores
    rows = records(folder / "test/predictions.jsonl")
    assert [(row["query"], row["grade"]) for row in rows] == [("1 2", 0), ("5", 1), ("1 2", 4)]
    assert scores["mrr@10"] == (1 + 1 / rows[2]["rank"]) / 2  # grouped by the query, whatever its qid
    assert len(project.run("predict", "-r", folder, "--data", project.root / "part-00000.gz").rows) == 6


@pytest.mark.exhaustive
def test_memory_does_not_grow_with_the_log(project):
    lines = finish(project.start("-m", "benchmarks.ranking_memory", "--sizes", 4, 40, cold=True)).splitlines()
    peaks = [float(line.split()[-2]) for line in lines if "peak" in line]
    assert len(peaks) == 4
    assert max(peaks[1] - peaks[0], peaks[3] - peaks[2]) < 10


def test_cranfield_is_read_as_its_makers_meant(public_data):
    """BM25 has an nDCG@10 of 0.334 with linear gains, if queries are numbered by order and code 1 is the best."""
    from sklearn.metrics import ndcg_score

    queries, documents, codes = ranking_cranfield.read_cranfield(public_data / "cranfield")
    assert (len(queries), len(documents), documents[470]) == (225, 1400, ("", ""))
    assert "prandtl number of unity in low-speed flow" in documents[239][1]
    grades = [[ranking_cranfield.grade_of(judged.get(index)) for index in range(1400)] for judged in codes]
    scores = ranking_cranfield.bm25(queries, [text for _, text in documents])
    assert ndcg_score(grades, scores, k=10) == pytest.approx(0.334, abs=0.001)
