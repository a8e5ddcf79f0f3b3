"""Weights & Biases and MLflow. Each finds its run by the run folder's id, so resuming continues the same one."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from utils.config.schema import TrainerSettings
from utils.errors import require, shorten
from utils.files import to_json
from utils.isolation import environment_default
from utils.log import log
from utils.types import Config, Json, JsonObject


class _Wandb:
    def __init__(self, options: dict[str, str], config: Config, folder: Path, info: JsonObject) -> None:
        import wandb

        self.run = wandb.init(
            project=options.get("project") or os.environ.get("WANDB_PROJECT") or config["name"],
            entity=options.get("entity"),
            name=options.get("name") or os.environ.get("WANDB_NAME") or folder.name,
            id=info["id"],
            resume="allow",
            dir=folder,
            settings=wandb.Settings(console="off", quiet=True),
        )
        self.run.config.update(config | {"run": info}, allow_val_change=True)
        # Its own step may never go back, as ours does after a crash.
        self.run.define_metric("*", step_metric="step")

    def write(self, step: int, values: dict[str, float]) -> None:
        self.run.log({"step": step, **values})

    def close(self, failed: bool) -> None:
        self.run.finish(exit_code=int(failed))


def _mlflow_name(name: str) -> str:
    """With only the characters that MLflow accepts."""
    return re.sub(r"[^\w.\- ]", "_", name.replace("@", "_at_"))[:250]


def _mlflow_params(value: Json, path: str = "") -> dict[str, str]:
    """The config as text by dotted path."""
    if isinstance(value, dict):
        params: dict[str, str] = {}
        for key, item in value.items():
            params |= _mlflow_params(item, f"{path}.{key}".removeprefix("."))
        return params
    if not isinstance(value, str):
        value = to_json(value)
    return {_mlflow_name(path): shorten(value, 500)}


class _Mlflow:
    def __init__(self, options: dict[str, str], config: Config, folder: Path, info: JsonObject) -> None:
        import mlflow
        from mlflow.entities import Param, RunTag

        save_dir = folder.absolute().parents[1]
        local_store = f"sqlite:///{save_dir.as_posix()}/mlflow.db"
        self.client = mlflow.MlflowClient(os.environ.get("MLFLOW_TRACKING_URI") or local_store)
        # An Azure ML job brings a run of its own.
        self.id = os.environ.get("MLFLOW_RUN_ID") or self._find_run(options, config["name"], folder.name, info["id"])
        logged = self.client.get_run(self.id).data.params
        self.client.update_run(self.id, status="RUNNING")

        params = []
        tags = [RunTag(key, shorten(str(info.get(key)), 500)) for key in ("command", "git_commit")]
        for key, value in _mlflow_params(config).items():
            if key not in logged:
                params.append(Param(key, value))
            elif value != logged[key]:  # a parameter cannot change, so one that did on resume becomes a tag
                tags.append(RunTag(f"changed.{key}", value))
        self.client.log_batch(self.id, params=params, tags=tags)

    def _find_run(self, options: dict[str, str], config_name: str, folder_name: str, folder_id: str) -> str:
        title = options.get("experiment") or os.environ.get("MLFLOW_EXPERIMENT_NAME") or config_name
        if experiment := self.client.get_experiment_by_name(title):
            experiment_id = experiment.experiment_id
        else:
            experiment_id = self.client.create_experiment(title)
        for run in self.client.search_runs([experiment_id], f"tags.run_folder_id = '{folder_id}'"):
            return run.info.run_id
        name = options.get("name") or folder_name
        return self.client.create_run(experiment_id, tags={"run_folder_id": folder_id}, run_name=name).info.run_id

    def write(self, step: int, values: dict[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = [Metric(_mlflow_name(name), value, now, step) for name, value in values.items()]
        self.client.log_batch(self.id, metrics=metrics)

    def close(self, failed: bool) -> None:
        self.client.set_terminated(self.id, "KILLED" if failed else "FINISHED")


# Each name is also the setting, the module and the extra.
_KINDS: dict[str, type[_Wandb | _Mlflow]] = {"wandb": _Wandb, "mlflow": _Mlflow}


def wanted_trackers(settings: TrainerSettings) -> dict[str, dict[str, str]]:
    """The options of each tracker that is on. Raises if its package is missing."""
    wanted = {}
    for name in _KINDS:
        options = getattr(settings, name)
        if options is True:
            options = {}
        if isinstance(options, dict):
            require(name, name, f"trainer.{name}")
            wanted[name] = options
    return wanted


class Trackers:
    """One that fails gives a warning and is dropped: no run should be lost to its dashboard."""

    def __init__(self, settings: TrainerSettings, config: Config, folder: Path, info: JsonObject) -> None:
        self.live: dict[str, _Wandb | _Mlflow] = {}
        for name, options in wanted_trackers(settings).items():
            with self._guard(name):
                self.live[name] = _KINDS[name](options, config, folder, info)

    @contextlib.contextmanager
    def _guard(self, name: str) -> Iterator[None]:
        try:
            with environment_default("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3"):  # or a dead server costs minutes
                yield
        except Exception as error:
            self.live.pop(name, None)
            cause = " ".join(str(error).split())
            cause = re.sub(r"://[^/\s]*@", "://", cause)  # without an address's password
            log.warning("%s failed, and the run goes on without it: %s", name, shorten(cause, 300))

    def write(self, step: int, values: dict[str, float]) -> None:
        for name, tracker in list(self.live.items()):
            with self._guard(name):
                tracker.write(step, values)

    def close(self, failed: bool) -> None:
        for name, tracker in list(self.live.items()):
            with self._guard(name):
                tracker.close(failed)
