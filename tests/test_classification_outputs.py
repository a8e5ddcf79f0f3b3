"""Results never overwrite inputs, text stays text, and the machine's limits give one line."""

import contextlib
import errno
import json
import os
import resource
import shutil
import stat
import subprocess
import sys
import threading

import markdown
import pytest
from support import ROOT, Page, load, records, topic_rows, write_csv
from tiny_classifier import tiny

import predict
from data_loader import data_files
from utils.config.read import merge
from utils.publish.outputs import TEST_RESULTS


@pytest.fixture
def run(project, topics):
    return project.train(tiny(topics)).folder


def test_predict_overwrites_no_input_and_nothing_of_the_run(project, topics, run):
    shards = [write_csv(project.root / f"new/part{n}.csv", [["purr"]], ["text"]) for n in (1, 2)]
    (project.root / "link.csv").symlink_to(shards[0])
    os.link(shards[0], project.root / "hard.csv")
    outputs = [shards[1], project.root / "link.csv", project.root / "hard.csv", run / "config.json"]
    outputs += [topics / "train.csv", topics / "test.csv", run / "metrics.jsonl"]
    before = [path.read_bytes() for path in outputs]
    for data in (project.root / "new", project.root / "new/part*.csv"):
        for output in outputs:
            assert "would overwrite" in project.refused("-r", run, "--data", data, "-o", output, script="predict")
    assert [path.read_bytes() for path in outputs] == before


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_predict_writes_through_links_and_pipes_and_keeps_modes(project, run, suffix):
    real, link, hard, pipe = (project.root / f"{name}.{suffix}" for name in ("real", "link", "hard", "pipe"))
    real.touch(0o600)
    link.symlink_to(real)
    project.run("predict", "-r", run, "purr", "-o", link)
    assert link.is_symlink() and b"purr" in real.read_bytes() and stat.S_IMODE(real.stat().st_mode) == 0o600
    os.link(real, hard)
    project.run("predict", "-r", run, "bark", "-o", hard)
    assert b"bark" in real.read_bytes()

    os.mkfifo(pipe)
    received = []
    (reader := threading.Thread(target=lambda: received.append(pipe.read_bytes()), daemon=True)).start()
    project.run("predict", "-r", run, "bark", "-o", pipe)
    reader.join(60)
    assert pipe.is_fifo() and received == [real.read_bytes()]


def test_test_py_keeps_its_input_and_earlier_results(project, topics, run):
    project.run("test", "-r", run)
    first = (run / "test/predictions.jsonl").read_bytes()
    for output in ([], ["-o", run / "test"]):
        message = project.refused("-r", run, "--data", run / "test/predictions.jsonl", *output, script="test")
        assert "would overwrite" in message
    project.run("test", "-r", run)
    assert not (run / "test_1").exists()

    other = write_csv(project.root / "other/test.csv", topic_rows(6, 9))
    assert str(run / "test_1") in project.run("test", "-r", run, "--data", other).err
    assert (run / "test_1/predictions.jsonl").read_bytes() == first
    assert len(records(run / "test/predictions.jsonl")) == 6


def test_the_training_file_is_scored_only_if_that_is_asked_for(project, topics, run):
    command = ["-r", run, "--data", shutil.copy(topics / "train.csv", project.root / "copy.csv")]
    setting = project.refused(*command, script="test").split()[-1]
    project.run("test", *command, "--set", setting)
    assert len(records(run / "test/predictions.jsonl")) == 45


def test_scores_on_another_validation_file_do_not_compete_with_the_old(project, topics):
    config = tiny(topics, trainer={"epochs": 4, "monitor": "min val_loss", "early_stop": 2})
    folder = project.train_until(14, config).folder
    old = load(folder / "model_best.pth")
    copy = shutil.copy(topics / "valid.csv", project.root / "moved.csv")
    assert "has changed" not in project.train_until(15, "-r", folder, f"--set=data_loader.data_files.valid={copy}").err

    # Each text under every label, so that no model can have a lower loss than chance.
    labels = sorted({label for _, label in topic_rows(9, 5)})
    wrong = write_csv(project.root / "wrong.csv", [(text, label) for text, _ in topic_rows(9, 5) for label in labels])
    assert "has changed" in project.train("-r", folder, "--set", f"data_loader.data_files.valid={wrong}").err
    best = load(project.saved / "best.pth")
    assert best["step"] > 15 and best["scores"]["val_loss"] > old["scores"]["val_loss"]
    assert load(folder / f"earlier-best-step{old['step']}.pth")["scores"] == old["scores"]


def test_names_in_the_model_card_are_only_text(project, topics):
    name = "<img src=x> [a](b) *c* `d` | _e_\n# f"
    shutil.copy(topics / "train.csv", topics / f"{name}.csv")
    loss = {"type": "WeightedCrossEntropy", "args": {"weights": {"cats": 2}}}
    config = tiny(topics, name=name.replace("\n", " "), loss=loss, metrics=[{"type": "accuracy", "name": name}])
    config = merge(config, {"optimizer": {"groups": [{"pattern": "bias|`<b>"}]}, "trainer": {"monitor": "auto"}})
    config["data_loader"]["data_files"]["train"] = f"{name}.csv"
    card = (project.export(project.train(config).folder)[0] / "README.md").read_text().split("---\n", 2)[2]
    page = Page(markdown.markdown(card, extensions=["tables", "fenced_code"]))
    assert not {"img", "a", "em", "b"} & set(page.tags) and page.tags.count("h1") == 1
    assert {len(row) for row in page.sections["Scores"]} == {3}
    assert " ".join(name.split()) in page.sections["Scores"][-1]


def test_labels_reach_the_terminal_without_codes_and_cut_short(project):
    odd = "\x1b]0;x\x07\x9b2J" + "y" * 50_000
    file = write_csv(project.root / "odd.csv", [*topic_rows(9, 0), ("purr", odd), ("bark", odd + "x")])
    result = project.train(tiny(project.root), "--data", file)
    other = write_csv(project.root / "other.csv", [("purr", odd + "z")])
    refusal = project.refused("-r", result.folder, "--data", other, script="test")
    predicted = project.run("predict", "-r", result.folder, "purr")
    assert odd in predicted.rows[0]["probabilities"]
    assert not set(result.err + refusal + predicted.out) & set("\x1b\x07\x9b")
    assert max(map(len, (result.err + refusal).splitlines())) < 1000


@pytest.mark.exhaustive
def test_a_closed_pipe_ends_predict_quietly(project, run):
    file = write_csv(project.root / "many.csv", [["purr"]] * 2000, ["text"])
    command = [sys.executable, "predict.py", "-r", run, "--data", file]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert json.loads(process.stdout.readline())["text"] == "purr"
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_a_file_too_large_for_memory_gets_one_line(project, topics, monkeypatch):
    monkeypatch.setattr(data_files, "read_records", lambda *_, **__: bytearray(2**60))
    assert project.train(tiny(topics), status=1).err.splitlines()[-1].startswith("error: Out of memory")


@pytest.mark.parametrize("function", ["stat", "listdir", "mkdir"])
def test_a_folder_with_no_permission_gets_one_line(project, topics, run, monkeypatch, function):
    """Simulated, as tests may run as root."""
    locked, real = project.root / "locked", getattr(os, function)
    write_csv(locked / "a.csv", topic_rows(6, 0))

    def refusing(path, *args, **kwargs):
        if str(path).startswith(str(locked)):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return real(path, *args, **kwargs)

    monkeypatch.setattr(os, function, refusing)
    arguments = ["--data", str(locked), "-o", str(locked / "deeper/out.csv")]
    assert predict.run_script(lambda: predict.main(["-r", str(run), *arguments])) in (1, 2)
    assert "Permission denied" in project.capsys.readouterr().err.splitlines()[-1]


def test_a_full_disk_during_export_gets_one_line_and_leaves_no_part(project, run):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8_000, limits[1]))
    try:
        err = project.run("export", "-r", run, "-o", project.root / "out", status=1).err
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert err.splitlines()[-1] == f"error: Could not write {project.root / 'out'}: File too large."
    assert not list(project.root.glob("out/*"))


def test_a_data_file_is_known_by_its_content_from_any_directory(project, topics):
    with contextlib.chdir(topics.parent):
        folder = project.train(tiny(topics.name)).folder
    before = (topics / "train.csv").read_bytes()
    with contextlib.chdir(topics):
        assert "would overwrite" in project.refused("-r", folder, "-o", "train.csv", "purr", script="predict")
    assert (topics / "train.csv").read_bytes() == before


def test_only_the_results_are_moved_aside(project, run):
    lone = shutil.copy(run / "model_best.pth", project.root / "lone.pth")
    for name in "ab":
        write_csv(project.root / f"test/{name}.csv", [(f"purr {name}", "cats")])
    for name in "ab":
        project.run("test", "-r", lone, "--data", project.root / f"test/{name}.csv")
    assert (project.root / "test/a.csv").exists()
    assert {path.name for path in (project.root / "test_1").iterdir()} == set(TEST_RESULTS)
