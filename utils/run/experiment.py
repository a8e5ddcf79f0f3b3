"""A config together with the run that it starts or continues. ConfigParser adds the command line to this."""

import contextlib
import copy
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from torch.optim import Optimizer

from utils.building import Building
from utils.config.builder import Builder
from utils.config.check import (
    check_config,
    check_inference_changes,
    check_not_misplaced,
    check_resume_changes,
    warn_about_misplaced,
    warn_about_wrong_letters,
)
from utils.config.lookup import Definition, Modules, check_extra
from utils.config.read import as_json, config_from_dict, merge, set_value
from utils.config.sample import leave_sample_data
from utils.config.schema import TrainerSettings
from utils.errors import ConfigError, listing
from utils.hardware.processes import is_main, join_processes, run_on_rank_zero
from utils.log import LEVELS, handler, log, start_logging
from utils.run import start, trust
from utils.run.folder import RunFolder
from utils.run.resume import Found, find_for_inference
from utils.run.trackers import wanted_trackers
from utils.seeding import seed_everything
from utils.text_files import local_path, locate
from utils.types import Built, Checkpoint, Config

_DEBUG = {"trainer.max_steps": 4, "trainer.eval_every": 2, "trainer.log_every": 1, "trainer.early_stop": None}


class Experiment(Builder):
    def __init__(
        self,
        config: Mapping[str, object] | None,
        resume: str | Path | None = None,
        modification: Mapping[str, object] | None = None,
        run_id: str | None = None,
        *,
        init: str | Path | None = None,
        debug: bool = False,
        training: bool = True,
        extra: Sequence[Definition] = (),
    ) -> None:
        """`modification` maps dotted paths to values. With `training`, this opens and locks the run folder."""
        super().__init__({}, None, None, extra)
        join_processes()
        self.log_destination = start_logging(is_main())
        self.training = training
        self.run_id = run_id
        self.debug = debug
        self.init = None
        if init:
            self.init = locate(str(init))
        self.found = Found(None, None, None)
        self.resume: Path | None = None  # the checkpoint in use
        self.changes: list[str] = []  # since that checkpoint

        self._resume_from = resume
        self._run: RunFolder | None = None
        self._is_open = False
        self._has_trained = False
        self._save_dir: Path | None = None  # of the run that is being resumed, if that is not the config's
        try:
            own = config_from_dict(config or {})
            changes = dict(modification or {})
            self._given = _given_settings(own, changes)
            saved = self._find_checkpoint()
            self.config = self._merged(saved, own, changes)
            self._check(saved)
            warn_about_misplaced(self.config)
            self._open()
        except BaseException:
            self.close()
            raise
        seed_everything(self["seed"])

    def _find_checkpoint(self) -> Config:
        """Returns its config, or an empty one for a new run."""
        self.found = Found(None, None, None)
        if not self._resume_from:
            return {}
        path = local_path(self._resume_from)
        if self.training:
            self.found = start.find_run(path)
        else:
            self.found = Found(*find_for_inference(path))
        return self._saved_config()

    def _merged(self, saved: Config, own: Config, changes: dict[str, object]) -> Config:
        before_changes = merge(saved, own)
        merged = copy.deepcopy(before_changes)
        if self.debug:
            changes = changes | _DEBUG
        apply_changes(merged, changes)
        if not self._resume_from:
            leave_sample_data(merged, before_changes, _given_settings({}, changes))
        return merged

    def _check(self, saved: Config) -> None:
        self.config = check_config(as_json(self.config, "config"))
        self.log_destination.verbosity = self.settings.verbosity
        if saved and self.training:
            self.changes = check_resume_changes(check_config(saved), self.config)
        elif saved:
            check_inference_changes(saved, self.config)
        if self.training:
            wanted_trackers(self.settings)  # which reports a missing package

    def _open(self) -> None:
        if self.training:
            self._open_folder()
        self.resume = self.found.path
        self.checkpoint = self.found.checkpoint
        self.origin = self.checkpoint or {}
        source = self.found
        if self.init and not self.checkpoint:
            source = Found(*find_for_inference(Path(self.init)))
            self.origin = source.checkpoint or {}
        self.confinement = None
        if not trust.is_own(source):
            names = trust.untrusted_names(self.origin, self._given, includes_config=bool(self.checkpoint))
            has_own_data = "data_files" in (self._given.get("data_loader") or {})
            self.confinement = Building(untrusted_names=names, may_read_data=has_own_data)
        self._opened_with = copy.deepcopy(self.config)
        self._is_open = True
        self._has_trained = False

    def _open_folder(self) -> None:
        if self.run_id and not self._resume_from:
            same_run = start.find_same_run(self.config, self.run_id, init=self.init, debug=self.debug)
            self.found = same_run or self.found
        found = self.found
        if found.run_dir:
            self.init = found.run_dir.info.get("init")
            self.debug = found.run_dir.info.get("debug", False)
        self._save_dir = self._save_dir_of_resumed_run()
        if found.in_place:
            self._run = found.run_dir
        else:
            placed = merge(self.config, {"trainer": {"save_dir": self.settings.save_dir}})
            self._run = start.new_run(placed, self.run_id, init=self.init, debug=self.debug)
        self._steps_when_opened = run_on_rank_zero(self.run.steps)
        self._start_log_file()

        if found.checkpoint:
            where = "a new folder, as its own is gone"
            if found.in_place:
                where = "its folder"
            elif found.run_dir:
                where = "a new folder, as its own holds later work"
            log.info(f"Found {found.path}: run {self['name']}, step {found.checkpoint['step']}. Continuing in {where}.")
        elif found.in_place:
            log.info("This run has no checkpoint yet, so it starts from step 0.")
        if self.changes:
            log.info("Changed since the checkpoint: %s.", listing(self.changes))
        if own_keys := [key for key in self["trainer"] if key not in TrainerSettings.names()]:
            log.info("These trainer settings have an effect only if your code reads them: %s.", listing(own_keys))
            warn_about_wrong_letters(own_keys)
        if ((self["data_loader"] or {}).get("data_files") or {}).get("unlabelled") and not self.settings.teacher:
            log.warning("data_loader.data_files.unlabelled is not used, as there is no trainer.teacher.")
        log.info("Run folder: %s", self.save_dir)

    def _save_dir_of_resumed_run(self) -> Path | None:
        """A run stays in the save_dir that it is in, from wherever it is resumed, unless it is given another."""
        if not self._resume_from or not self.found.run_dir or not trust.is_own(self.found):
            return None
        folder = self.found.run_dir.path.resolve()
        configured = local_path(super().settings.save_dir).resolve()
        is_elsewhere = folder.parent.name == self["name"] and folder.parent.parent != configured
        if is_elsewhere and "trainer.save_dir" not in self.changes:
            return folder.parent.parent
        return None

    @property
    def settings(self) -> TrainerSettings:
        settings = super().settings
        if self._save_dir:
            return dataclasses.replace(settings, save_dir=str(self._save_dir))
        return settings

    def micro_limits_on(self, device_type: str) -> tuple[int | None, int | None]:
        """The config's, unless the checkpoint's run had to lower those for memory."""
        limits = self.settings.micro_limits_on(device_type)
        if self.checkpoint and (lowered := self.checkpoint.get("progress", {}).get("micro_limits")):
            saved = TrainerSettings.from_section(check_config(self.checkpoint["config"])["trainer"])
            if saved.micro_limits_on(device_type) == limits:
                return lowered[0], lowered[-1]
        return limits

    @property
    def left_fp16(self) -> bool:
        """Whether the checkpoint's run found that its model overflows in fp16."""
        return bool(self.checkpoint and self.checkpoint.get("progress", {}).get("left_fp16"))

    def _start_log_file(self) -> None:
        if self.training and self._run and is_main():
            self.log_destination.file = self.save_dir / "train.log"

    def open_run(self) -> None:
        """Get ready to train, with the config as it now stands. Each training has a folder of its own, as if this
        object had just been made, so a second one never overwrites the first."""
        self._use_log()
        if not self.training:
            self._check({})
            if self._has_trained:
                self._run = None
                self._open()
            return
        if self._is_open and not self._has_trained and not self._folder_has_changed():
            if self.config == self._opened_with:
                return
            if self.run.is_unused and self._stays_in_its_folder():
                self._check(self._saved_config())
                self._opened_with = copy.deepcopy(self.config)
                return
        if self._has_trained and self._resume_from:
            self._resume_from = self.save_dir
        self.close()
        self._use_log()
        try:
            self._check(self._find_checkpoint())
            self._open()
        except BaseException:
            self.close()
            raise

    def with_changes(
        self, changes: Mapping[str, object] | None, run_id: str | None, extra: Sequence[Definition]
    ) -> Self:
        """Another of these, made as this one was. This one is closed, and opens again when it is next trained."""
        self.close()
        run_id = run_id or self.run_id
        extra = check_extra(extra, self.extra)
        return type(self)(
            self.config, self._resume_from, changes, run_id, init=self.init, debug=self.debug, extra=extra
        )

    def _saved_config(self) -> Config:
        if not self._resume_from:
            return {}
        saved = start.saved_config(self.found)
        if self.training and self.found.path and not trust.is_own(self.found):
            return trust.without_outward_settings(saved, self.found.path, self._given)
        return saved

    def _stays_in_its_folder(self) -> bool:
        return start.runs_folder(check_config(as_json(self.config, "config"))) == self.save_dir.parent

    def _folder_has_changed(self) -> bool:
        return run_on_rank_zero(self.run.steps) != self._steps_when_opened

    def start_run(self, step: int | None = None) -> Checkpoint:
        """Record the config in force, let go of the loaded checkpoint, and return what names this run in new ones."""
        if step is None:
            step = (self.checkpoint or {}).get("step", 0)
        run_on_rank_zero(lambda: self.run.record_start(self.config, step))
        if not self._has_trained:
            self._base_model = self.base_model
        self._has_trained = True
        self.found = Found(None, None, None)
        self.checkpoint = None
        self.origin = {}
        run = {"id": self.run.info.get("id"), "folder": str(self.save_dir.resolve())}
        return {"config": copy.deepcopy(self.config), "run": run, "base_model": self._base_model}

    def init_obj(self, key: str, module: Modules, *args: object, **kwargs: object) -> Built:
        self._use_log()
        # After a training, a new training loader begins the next one, which starts from the same place.
        if self._has_trained and key == "data_loader" and not kwargs:
            self.forget_loader()
            if self.init and not self._resume_from:
                _, self.origin, _ = find_for_inference(Path(self.init))
        built = super().init_obj(key, module, *args, **kwargs)
        changed = [path for path in self.changes if path.startswith(f"{key}.")]
        if changed and key != "optimizer" and isinstance(built, Optimizer):  # its saved state holds its settings
            raise ConfigError(f"{listing(changed)} cannot change on resume. Start a new run with --init.")
        return built

    def _use_log(self) -> None:
        handler.destination = self.log_destination

    def __enter__(self) -> Self:
        self._use_log()
        self._start_log_file()
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Unlock the run folder, and remove it if it is new and nothing was trained."""
        self.log_destination.file = None
        self._is_open = False
        for folder in (self._run, self.found.run_dir):
            if folder:
                folder.close()

    @property
    def run(self) -> RunFolder:
        """For testing or predicting, a folder is made only if this is asked for."""
        self._run = self._run or self.found.run_dir or start.new_run(self.config, None)
        return self._run

    @property
    def save_dir(self) -> Path:
        return self.run.path

    log_dir = save_dir

    @property
    def test_dir(self) -> Path:
        """Where test.py writes by default: in the run folder, or beside a checkpoint that has none."""
        if self.resume and not self.found.run_dir:
            return self.resume.parent / "test"
        return self.save_dir / "test"

    def get_logger(self, name: str, verbosity: int = 2) -> logging.Logger:
        logger = self.log_destination.logger(name)
        logger.setLevel(LEVELS[verbosity])
        return logger


def _given_settings(config: Config, changes: Mapping[str, object]) -> Config:
    """What the user's own command sets, as one config."""
    given = copy.deepcopy(config)
    for path, value in changes.items():
        with contextlib.suppress(ConfigError):  # a path that makes sense only in the whole config
            set_value(given, path, as_json(value, path))
    return given


def changed_config(config: Config, changes: Mapping[str, object]) -> Config:
    """A checked copy, as a new run would get it from `config` and --set."""
    changed = copy.deepcopy(config)
    apply_changes(changed, changes)
    leave_sample_data(changed, config, _given_settings({}, changes))
    return check_config(changed)


def apply_changes(config: Config, changes: Mapping[str, object]) -> None:
    """`changes` maps dotted paths to values."""
    for path, value in changes.items():
        check_not_misplaced(config, path)
        set_value(config, path, as_json(value, path))
