"""Weights & Biases and MLflow. Each finds its run by the run folder's id, so resuming continues the same one."""

import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from utils.config.check import TrainerSettings
from utils.config.read import Config
from utils.errors import require, shorten
from utils.files import to_json
from utils.log import log


class _Wandb:
    def __init__(self, options: dict[str, str], config: Config, folder: Path, info: dict[str, Any]) -> None:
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


def _flatten(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flatten(item, f"{path}.{key}" if path else key)
    else:
        yield _mlflow_name(path), shorten(value if isinstance(value, str) else to_json(value), 500)


def _mlflow_name(name: str) -> str:
    return re.sub(r"[^\w.\- ]", "_", name.replace("@", "_at_"))[:250]


class _Mlflow:
    def __init__(self, options: dict[str, str], config: Config, folder: Path, info: dict[str, Any]) -> None:
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")  # by default a dead server costs minutes
        import mlflow

        local = f"sqlite:///{folder.absolute().parents[1].as_posix()}/mlflow.db"
        self.entities = mlflow.entities
        self.client = mlflow.MlflowClient(os.environ.get("MLFLOW_TRACKING_URI") or local)
        given = os.environ.get("MLFLOW_RUN_ID")  # by an Azure ML job
        run = self.client.get_run(given) if given else self._find(options, config["name"], folder.name, info["id"])
        self.id = run.info.run_id
        self.client.update_run(self.id, status="RUNNING")
        # A parameter cannot change, so one that did on resume becomes a tag.
        settings, before = dict(_flatten(config)), run.data.params
        params = [self.entities.Param(key, value) for key, value in settings.items() if key not in before]
        tags = {f"changed.{key}": value for key, value in settings.items() if before.get(key, value) != value}
        tags |= {key: shorten(str(info.get(key)), 500) for key in ("command", "git_commit")}
        self.client.log_batch(self.id, params=params, tags=[self.entities.RunTag(*tag) for tag in tags.items()])

    def _find(self, options: dict[str, str], default: str, name: str, ours: str) -> Any:
        title = options.get("experiment") or os.environ.get("MLFLOW_EXPERIMENT_NAME") or default
        found = self.client.get_experiment_by_name(title)
        experiment = found.experiment_id if found else self.client.create_experiment(title)
        runs = self.client.search_runs([experiment], f"tags.run_folder_id = '{ours}'")
        tags = {"run_folder_id": ours}
        return runs[0] if runs else self.client.create_run(experiment, tags=tags, run_name=options.get("name") or name)

    def write(self, step: int, values: dict[str, float]) -> None:
        now = int(time.time() * 1000)
        metrics = [self.entities.Metric(_mlflow_name(name), value, now, step) for name, value in values.items()]
        self.client.log_batch(self.id, metrics=metrics)

    def close(self, failed: bool) -> None:
        self.client.set_terminated(self.id, "KILLED" if failed else "FINISHED")


_KINDS = {"wandb": _Wandb, "mlflow": _Mlflow}  # each name is also the key, the module and the extra


def wanted_trackers(settings: TrainerSettings) -> dict[str, dict[str, str]]:
    """The options of each tracker that is on. Raises if its package is missing."""
    values = {name: value for name in _KINDS if (value := getattr(settings, name)) not in (None, False)}
    for name in values:
        require(name, name, f"trainer.{name}")
    return {name: {} if value is True else value for name, value in values.items()}


class Trackers:
    """One that fails gives a warning and is dropped: no run should be lost to its dashboard."""

    def __init__(self, settings: TrainerSettings, config: Config, folder: Path, info: dict[str, Any]) -> None:
        self.live: dict[str, Any] = {}
        for name, options in wanted_trackers(settings).items():
            if tracker := self._guard(name, _KINDS[name], options, config, folder, info):
                self.live[name] = tracker

    def _guard(self, name: str, action: Callable[..., Any], *args: Any) -> Any:
        try:
            return action(*args)
        except Exception as error:
            self.live.pop(name, None)
            cause = re.sub(r"://[^/\s]*@", "://", " ".join(str(error).split()))  # without an address's password
            log.warning("%s failed, and the run goes on without it: %s", name, shorten(cause, 300))

    def write(self, step: int, values: dict[str, float]) -> None:
        for name, tracker in list(self.live.items()):
            self._guard(name, tracker.write, step, values)

    def close(self, failed: bool) -> None:
        for name, tracker in list(self.live.items()):
            self._guard(name, tracker.close, failed)
