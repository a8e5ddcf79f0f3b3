"""Weights & Biases and MLflow. Each finds its run by the run folder's id, so resuming continues the same one."""

import contextlib
import functools
import os
import queue
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from utils.addresses import without_secrets
from utils.config.schema import TrainerSettings
from utils.errors import require, shorten
from utils.files import to_json
from utils.log import log
from utils.types import Config, Json, JsonObject
from utils.validation import check_section

# How long the end of a run waits for a tracker, in seconds. A store on this machine cannot be down, only slow.
SERVER_WAIT = 5
LOCAL_WAIT = 120

_Point = tuple[int, dict[str, float]]  # a step, and its values


@dataclass
class WandbSection:
    project: str | None = None
    entity: str | None = None
    name: str | None = None


@dataclass
class MlflowSection:
    experiment: str | None = None
    name: str | None = None


class _Wandb:
    @staticmethod
    def is_local() -> bool:
        return os.environ.get("WANDB_MODE") in ("offline", "disabled")

    def __init__(self, options: dict[str, str], config: Config, folder: Path, info: JsonObject) -> None:
        import wandb

        settings = wandb.Settings(console="off", quiet=True)
        settings.x_disable_meta = without_secrets(sys.argv) != sys.argv  # which has the command line
        if not self.is_local():  # or it would hold up the end of the process. `wandb sync` sends what is left.
            settings.finish_timeout = SERVER_WAIT
        self.run = wandb.init(
            project=options.get("project") or os.environ.get("WANDB_PROJECT") or config["name"],
            entity=options.get("entity"),
            name=options.get("name") or os.environ.get("WANDB_NAME") or folder.name,
            id=info["id"],
            resume="allow",
            dir=folder,
            settings=settings,
        )
        self.run.config.update(config | {"run": info}, allow_val_change=True)
        # Its own step may never go back, as ours does after a crash.
        self.run.define_metric("*", step_metric="step")

    def write(self, points: list[_Point]) -> None:
        for step, values in points:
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
    @staticmethod
    def is_local() -> bool:
        address = os.environ.get("MLFLOW_TRACKING_URI", "")
        return address.startswith(("sqlite:", "file:")) or not re.match(r"databricks|[\w+]+://", address)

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

    def write(self, points: list[_Point]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = []
        for step, values in points:
            metrics += [Metric(_mlflow_name(name), value, now, step) for name, value in values.items()]
        self.client.log_batch(self.id, metrics=metrics)

    def close(self, failed: bool) -> None:
        self.client.set_terminated(self.id, "KILLED" if failed else "FINISHED")


# Each name is also the setting, the module and the extra.
_KINDS: dict[str, type[_Wandb | _Mlflow]] = {"wandb": _Wandb, "mlflow": _Mlflow}


_SECTIONS = {"wandb": WandbSection, "mlflow": MlflowSection}


def wanted_trackers(settings: TrainerSettings) -> dict[str, dict[str, str]]:
    """The options of each tracker that is on. Raises if its package is missing."""
    wanted = {}
    for name in _KINDS:
        options = getattr(settings, name)
        if options is True:
            options = {}
        if isinstance(options, dict):
            require(name, name, f"trainer.{name}")
            wanted[name] = check_section(options, _SECTIONS[name], f"trainer.{name}")
    return wanted


class _Background(threading.Thread):
    """One tracker, which training never waits for. If it fails, it gives a warning and is dropped."""

    def __init__(self, name: str, start: Callable[[], _Wandb | _Mlflow]) -> None:
        super().__init__(name=name, daemon=True)
        self.start_tracker = start
        self.waiting = queue.SimpleQueue[_Point | None]()  # None ends it
        self.run_failed = False
        self.is_dropped = False

    def run(self) -> None:
        try:
            tracker = self.start_tracker()
            while not self.is_dropped:
                # All that has piled up goes in one request.
                items = [self.waiting.get()]
                while not self.waiting.empty():
                    items.append(self.waiting.get())
                if points := [item for item in items if item]:
                    tracker.write(points)
                if items[-1] is None:
                    break
            tracker.close(self.run_failed)
        except Exception as error:
            cause = without_secrets(" ".join(str(error).split()))
            self.drop(re.sub(r"://[^/\s]*@", "://", cause))  # without an address's password

    def drop(self, cause: str) -> None:
        if not self.is_dropped:
            log.warning("%s failed, and the run goes on without it: %s", self.name, shorten(cause, 300))
        self.is_dropped = True


class Trackers:
    """No run should be lost to its dashboard, or wait for it."""

    def __init__(self, settings: TrainerSettings, config: Config, folder: Path, info: JsonObject) -> None:
        self.live: dict[str, _Background] = {}
        self._environment = contextlib.ExitStack()
        for name, options in wanted_trackers(settings).items():
            # Its jitter would draw from Python's generator, which is the step's.
            self._environment.enter_context(_environment_default("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0"))
            start = functools.partial(_KINDS[name], options, without_secrets(config), folder, without_secrets(info))
            self.live[name] = _Background(name, start)
            self.live[name].start()

    def write(self, step: int, values: dict[str, float]) -> None:
        for tracker in self.live.values():
            if not tracker.is_dropped:
                tracker.waiting.put((step, values))

    def close(self, failed: bool) -> None:
        started = time.monotonic()
        for tracker in self.live.values():
            tracker.run_failed = failed
            tracker.waiting.put(None)
        with self._environment:
            for name, tracker in self.live.items():
                limit = LOCAL_WAIT if _KINDS[name].is_local() else SERVER_WAIT
                tracker.join(max(0, started + limit - time.monotonic()))
                if tracker.is_alive():
                    tracker.drop(f"it has not answered in {limit} s. metrics.jsonl has every value.")


@contextlib.contextmanager
def _environment_default(name: str, value: str) -> Iterator[None]:
    """Set an environment variable for the length of the block, unless the user has set it."""
    if name in os.environ:
        yield
        return
    os.environ[name] = value
    try:
        yield
    finally:
        os.environ.pop(name, None)
