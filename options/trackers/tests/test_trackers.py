"""Weights & Biases offline and MLflow on a local store, with their real clients."""

import json
import os
import socket
import struct
import sys
import threading

import pytest
from support import assert_same_run, logged, toy_config

from options.trackers import trackers

METRICS = [{"type": "accuracy", "name": "hits@1"}]


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    settings["MLFLOW_CONFIGURE_LOGGING"] = "false"  # or importing it closes every log handler's stream, and so pytest's
    homes = {f"WANDB_{kind}_DIR": str(tmp_path / "wandb") for kind in ("CONFIG", "CACHE", "DATA")}
    for name, value in (settings | homes).items():
        monkeypatch.setenv(name, value)
    yield
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()


def wandb_records(path):
    """A .wandb file is a LevelDB log: after a 7-byte header, fragments in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, parts = path.read_bytes(), 7, b""
    while (at := at + (-at % 2**15 if 0 < -at % 2**15 < 7 else 0)) + 7 <= len(data):
        _, size, kind = struct.unpack_from("<IHB", data, at)
        parts, at = parts + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # whole, or the last fragment
            yield Record.FromString(parts)
            parts = b""


def values_of(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_wandb_continues_one_run(project):
    config = toy_config(trainer={"wandb": {"project": "tries", "entity": "team", "name": "first"}})
    first = project.train_until(7, config)
    folder = first.folder
    sys.modules["wandb"].teardown()  # as the end of the process would
    assert "failed" not in first.err + project.train("-r", folder).err
    records = [record for path in sorted(folder.glob("wandb/offline*/*.wandb")) for record in wandb_records(path)]
    runs = [record.run for record in records if record.HasField("run")]
    ours = json.loads((folder / "run.json").read_text())["id"]
    assert len(runs) >= 2
    assert {(r.run_id, r.project, r.entity, r.display_name) for r in runs} == {(ours, "tries", "team", "first")}
    history = [values_of(record.history.item) for record in records if record.HasField("history")]
    assert {row["step"]: row["val_loss"] for row in history if "val_loss" in row} == logged(folder, "val_loss")
    settings = [values_of(record.config.update) for record in records if record.HasField("config")]
    assert any(found.get("optimizer") == config["optimizer"] for found in settings)


def mlflow_runs(store):
    import mlflow

    client = mlflow.MlflowClient(f"sqlite:///{store}")
    return client, client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])


def test_mlflow_continues_one_run_whatever_changed(project):
    folder = project.train_until(7, toy_config(metrics=METRICS, trainer={"mlflow": True})).folder
    assert "failed" not in project.train("-r", folder, "--lr", 0.5).err
    client, (run,) = mlflow_runs(project.saved / "mlflow.db")
    for theirs, ours in {"loss": "loss", "val_hits_at_1": "val_hits@1"}.items():
        assert {m.step: m.value for m in client.get_metric_history(run.info.run_id, theirs)} == logged(folder, ours)
    assert (run.data.params["optimizer.args.lr"], run.data.tags["changed.optimizer.args.lr"]) == ("0.02", "0.5")
    assert (run.info.status, run.info.run_name) == ("FINISHED", folder.name)

    # An Azure ML job names the store and the run in the environment.
    job = client.create_run(run.info.experiment_id).info.run_id
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{project.saved / 'mlflow.db'}")
        patch.setenv("MLFLOW_RUN_ID", job)
        project.train(toy_config(trainer={"mlflow": True}), "--set", f"trainer.save_dir={project.root / 'other'}")
    assert len(client.get_metric_history(job, "val_loss")) == 3


@pytest.mark.parametrize(("name", "method"), [("wandb", "wandb.Run.log"), ("mlflow", "mlflow.MlflowClient.log_batch")])
def test_a_tracker_that_fails_warns_once_and_changes_nothing(project, monkeypatch, name, method):
    calls = []

    def failing(*args, **kwargs):
        calls.append(1)
        if len(calls) > 1:
            raise ConnectionError("no route to https://me:secret@tracker.invalid/api")

    monkeypatch.setattr(method, failing)
    result = project.train(toy_config(trainer={name: True}))
    assert (result.err.count(f"warning: {name} failed"), len(calls)) == (1, 2)
    assert "secret" not in result.err
    assert_same_run(result.folder, project.train(toy_config()).folder)


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_a_missing_package_or_a_wrong_key_stops_the_run_first(project, monkeypatch, name):
    assert f"trainer.{name}.api_key" in project.refused(toy_config(trainer={name: {"api_key": "x"}}))
    monkeypatch.setitem(sys.modules, name, None)
    assert f'pip install ".[{name}]"' in project.refused(toy_config(trainer={name: True}))
    assert not project.saved.exists()


def test_a_silent_mlflow_server_holds_up_neither_training_nor_its_end(project, monkeypatch):
    monkeypatch.setattr(trackers, "SERVER_WAIT", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as server:  # which takes connections, and never answers
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.getsockname()[1]}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        result = project.train(toy_config(trainer={"mlflow": True}))
        (waiting,) = [thread for thread in threading.enumerate() if thread.name == "mlflow"]
    waiting.join()
    assert "mlflow failed, and the run goes on without it: it has not answered" in result.err
    assert_same_run(result.folder, project.train(toy_config()).folder)


def test_the_secret_of_an_address_in_the_command_reaches_no_tracker(project, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--data", "https://files.invalid/a.csv?sig=INVENTED123"])
    result = project.train(toy_config(trainer={"wandb": True, "mlflow": True, "epochs": 1}))
    sys.modules["wandb"].teardown()
    assert "failed" not in result.err
    assert not [path for path in project.root.rglob("*") if path.is_file() and b"INVENTED123" in path.read_bytes()]
