"""predict.py's own ways of running a model, against plain transformers on each text alone."""

import threading

import pytest
import torch
import transformers
from support import records, topic_rows, write_csv
from tiny_classifier import pretrained

from options.fast_paths import layers, predicting
from utils.config.read import merge


@pytest.mark.parametrize("args", [{}, {"lora": {"r": 2}}])
def test_two_batches_at_a_time_on_packed_weights_give_the_same_rows(project, monkeypatch, request, args):
    run = project.train(merge(pretrained(project.root), {"model": {"args": args}})).folder
    folder, _ = project.export(run)
    rows = topic_rows(90, 7)
    file = write_csv(project.root / "new.csv", rows)

    threads = set()
    call = predicting.call
    monkeypatch.setattr(predicting, "call", lambda *given: threads.add(threading.get_ident()) or call(*given))
    for module in (predicting, layers):
        monkeypatch.setattr(module, "onednn_is_faster", torch.backends.mkldnn.is_available)
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(2)
    project.run("predict", "-r", run, "--data", file, "-o", output := project.root / "out.jsonl")
    assert threads and threading.get_ident() not in threads
    assert torch.get_num_threads() == 2

    classify = transformers.pipeline("text-classification", str(folder), top_k=None)
    for (text, _), row in zip(rows, records(output), strict=True):
        expected = {each["label"]: each["score"] for each in classify([text])[0]}
        assert (row["text"], row["probabilities"]) == (text, pytest.approx(expected, abs=1e-4))
