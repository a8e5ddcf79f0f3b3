"""A config together with the checkpoint that it starts from and the folder that it trains in."""

import copy
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

from torch.optim import Optimizer

from base.builder import Builder
from utils.addresses import without_secrets
from utils.config.check import (
    changed_config,
    check_config,
    check_folder_name,
    check_inference_changes,
    check_resume_changes,
    given_settings,
)
from utils.config.lookup import Definition, Modules
from utils.config.paths import differences, value_at
from utils.config.read import as_json, merge, with_parent
from utils.config.schema import Limits, TrainerSettings
from utils.errors import ConfigError, UserError, format_names
from utils.hardware.processes import all_reduce_max, is_main, join_processes, run_on_rank_zero
from utils.log import LEVELS, handler, log, start_logging
from utils.options import load_option
from utils.run.folder import RunFolder, child_folder
from utils.run.resume import CheckpointSource, find_for_inference, find_for_training
from utils.run.trust import texts_in, unrecorded_test_files, untrusted_texts, without_outward_settings
from utils.seeding import seed_everything
from utils.text.files import local_path
from utils.types import Built, Config, Json

_DEBUG = {"trainer.max_steps": 4, "trainer.eval_every": 2, "trainer.log_every": 1, "trainer.early_stop": None}


class Experiment(Builder):
    """Making one reads the checkpoint and writes nothing. `open_run` makes or locks the run folder."""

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
        """`modification` maps dotted paths to values. Without `training`, `resume` is only read."""
        if resume and (run_id or init or debug):
            raise UserError("--run-id, --init and --debug are for a new run, so they cannot go with -r (resume).")
        super().__init__({}, extra, training)
        join_processes()
        self.log_destination = start_logging(is_main())
        self.resume_from = resume
        self.run_id = run_id
        self.init = str(local_path(init).absolute()) if init else None
        self.debug = debug
        self._run: RunFolder | None = None

        own = with_parent(as_json(config or {}, "config"))
        changes = dict(modification or {})
        self.given = without_secrets(given_settings(own, changes))  # by the user, and not by a checkpoint
        saved = self._find_resumed()
        self.config = changed_config(merge(saved, own), changes | (_DEBUG if debug else {}), saved)
        self._load(saved)
        seed_everything(self["seed"])

    # Finding the checkpoint

    def _find_resumed(self) -> Config:
        """Set `source` to what -r names, and return its config."""
        self.source = CheckpointSource()
        if self.resume_from:
            find = find_for_training if self.training else find_for_inference
            self.source = find(local_path(self.resume_from))
        if self.training and self.source.path and not self.source.is_own:
            return without_outward_settings(self.source.saved_config(), self.source.path, self.given)
        return self.source.saved_config()

    def _load(self, saved: Config) -> None:
        """Check the config against `saved`, which is that of `source`, and take up the checkpoints that it names."""
        self.log_destination.verbosity = self.settings.verbosity
        if self.training and self.settings.teacher:
            load_option("distillation", "trainer.teacher").pin_teacher(self)
        self.changes: list[str] = []  # since the checkpoint
        if saved and self.training:
            self.changes = check_resume_changes(check_config(saved), self.config)
        elif saved:
            check_inference_changes(saved, self.config)

        if self.training:
            if value_at(self.config, "data_loader.data_files.unlabelled") and not (self.settings.teacher or saved):
                raise ConfigError("Nothing reads data_loader.data_files.unlabelled, as there is no trainer.teacher.")
            for setting, name in self.settings.options().items():
                load_option(name, setting).check_settings(self.settings)
            if self.run_id and not self.resume_from and not self._run:
                self._find_same_run(self.run_id)
            if self.source.run_dir:
                self.init = self.source.run_dir.info.get("init")
                self.debug = self.source.run_dir.info.get("debug", False)
        self.resume = self.source.path
        self.checkpoint = self.source.checkpoint
        self._load_init()

        if self.source.in_place:
            self._run = self.source.run_dir
        self._steps_seen = self._run.steps() if self._run else []
        self._loaded_for: Config | None = copy.deepcopy(self.config)  # None once a training has used it up

    def _load_init(self) -> None:
        source = self.source
        if self.init and not self.checkpoint:
            source = find_for_inference(Path(self.init))
            self.init_checkpoint = source.checkpoint
        self._check_same_init()
        self.untrusted = set()
        if not source.is_trusted:
            self.untrusted = untrusted_texts(self.stored, self.given, includes_config=bool(self.checkpoint))
        if self.checkpoint:  # a run that is resumed from such a checkpoint passes the doubt on to its own
            section = None if source.is_own else self.checkpoint["config"].get("data_loader")
            self.untrusted_data = texts_in([section, self.checkpoint.get("untrusted_data")]) - texts_in(self.given)
            if section and source.is_trusted and "known_files" not in self.checkpoint:
                self.checkpoint["known_files"] = unrecorded_test_files(self.checkpoint)

    def _check_same_init(self) -> None:
        """A link such as saved/best.pth may by now stand for other weights than the run began with, or for its own."""
        info = self.source.run_dir.info if self.source.run_dir else {}
        init = self.init_checkpoint
        if self.run_id and self.checkpoint and self.init and Path(self.init).exists():
            init = find_for_inference(Path(self.init)).checkpoint
        self._init_weights: Json = [init.get("run", {}).get("id"), init["step"]] if init else None
        is_other = info.get("init_weights", self._init_weights) != self._init_weights
        if self._init_weights and is_other and self._init_weights[0] != info["id"]:
            raise UserError(
                f"--init: {self.init} holds other weights than this run began with. Choose another --run-id."
            )

    def _find_same_run(self, run_id: str) -> None:
        """Continue the run that --run-id names, if it exists. It must be the same experiment."""
        check_folder_name(run_id, "--run-id")
        folder = child_folder(self._runs_folder(), run_id)
        if not run_on_rank_zero((folder / "config.json").exists):
            return
        self.source = find_for_training(folder)

        info = RunFolder(folder).info
        changed = differences(check_config(self.source.saved_config()), self.config)
        changed += [
            f"--{key}" for key, value in {"init": self.init, "debug": self.debug}.items() if info.get(key) != value
        ]
        if changed:
            raise UserError(
                f"{folder} is a run that differs in {format_names(changed)}. "
                f"Choose another --run-id, or continue that run with: python train.py -r {folder}"
            )

    def init_obj(self, key: str, module: Modules, *args: object, **kwargs: object) -> Built:
        handler.destination = self.log_destination
        if self._loaded_for is None and key == "data_loader" and not self.resume_from:
            self._load_init()  # a new loader begins the next training, which starts where the last one did
        built = super().init_obj(key, module, *args, **kwargs)
        changed = [path for path in self.changes if path.startswith(f"{key}.")]
        if changed and key != "optimizer" and isinstance(built, Optimizer):  # its saved state holds its settings
            raise ConfigError(f"{format_names(changed)} cannot change on resume. Start a new run with --init.")
        return built

    def micro_limits_on(self, device_type: str) -> Limits:
        """Return the config's, unless the checkpoint's run had to lower those very limits for memory."""
        limits = self.settings.micro_limits_on(device_type)
        if self.checkpoint and (lowered := self.checkpoint.get("progress", {}).get("micro_limits")):
            saved = TrainerSettings.from_section(check_config(self.checkpoint["config"])["trainer"])
            if saved.micro_limits_on(device_type) == limits:
                return lowered
        return limits

    # The run folder

    @property
    def settings(self) -> TrainerSettings:
        """A run stays in the save_dir that it is in, from wherever it is resumed, unless it is given another."""
        settings = super().settings
        if self.resume_from and self.source.run_dir and "save_dir" not in (self.given.get("trainer") or {}):
            runs = self.source.run_dir.path.resolve().parent
            if (
                self.source.is_trusted
                and runs.name == self["name"]
                and runs.parent != local_path(settings.save_dir).resolve()
            ):
                return replace(settings, save_dir=str(runs.parent))
        return settings

    def _runs_folder(self) -> Path:
        return child_folder(local_path(self.settings.save_dir), self["name"])

    def open_run(self) -> RunFolder:
        """Make or lock the folder to train in, with the config as it now stands.

        Each training has a folder of its own, as if this object had just been made, so none overwrites another.
        """
        handler.destination = self.log_destination
        has_other_work = self._run and all_reduce_max(self._run.steps() != self._steps_seen)[0]
        is_taken = self.run_id and not self._run and run_on_rank_zero((self._runs_folder() / self.run_id).exists)
        if has_other_work or is_taken or self.config != self._loaded_for:
            self._reload(bool(has_other_work) or self._loaded_for is None)

        self._run = run = self._run or self._new_folder()
        run_on_rank_zero(lambda: run.claim(self._steps_seen))
        if self.training and not self.log_destination.file:
            self.log_destination.file = run.path / "train.log"
            self._announce()
        return run

    def _reload(self, is_used: bool) -> None:
        """Start again from a config that has been changed, or after a training."""
        self.config = check_config(as_json(self.config, "config"))
        if self._run and (is_used or self.source.in_place or self._run.path.parent != self._runs_folder()):
            if is_used and self.resume_from and self._run.steps():
                self.resume_from = self._run.path
            self.close()
            self._run = None
        self._load(self._find_resumed())

    def _new_folder(self) -> RunFolder:
        """Rank 0 makes it and holds its lock."""
        made = []

        def create() -> Path:
            info = {"init": self.init, "init_weights": self._init_weights, "debug": self.debug}
            made.append(RunFolder.create(self._runs_folder(), self.run_id, self.config, **info))
            return made[0].path

        path = run_on_rank_zero(create)
        return made[0] if made else RunFolder(path)

    def _announce(self) -> None:
        if self.checkpoint:
            where = "its folder" if self.source.in_place else "a new folder, as its own is gone or holds later work"
            log.info(f"Found {self.resume}: run {self['name']}, step {self.checkpoint['step']}. Continuing in {where}.")
        elif self.source.in_place:
            log.info("This run has no checkpoint yet, so it starts from step 0.")
        if self.changes:
            log.info("Changed since the checkpoint: %s.", format_names(self.changes))
        if own_keys := [key for key in self["trainer"] if key not in TrainerSettings.__annotations__]:
            log.info("These trainer settings have an effect only if your code reads them: %s.", format_names(own_keys))
        log.info("Run folder: %s", self.save_dir)

    def release_checkpoints(self) -> None:
        """Free their memory, once a trainer has taken all that it needs from them."""
        self.source = replace(self.source, checkpoint=None)
        self.checkpoint = self.init_checkpoint = self._loaded_for = None

    def close(self) -> None:
        """Unlock the run folder, and remove it if it is new and nothing was trained."""
        self.log_destination.file = None
        if self._run:
            self._run.close()
            if not self._run.path.is_dir():
                self._run = None

    def __enter__(self) -> Self:
        handler.destination = self.log_destination
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def save_dir(self) -> Path:
        """The run folder, which is made when it is first asked for."""
        existing = self._run or (None if self.training else self.source.run_dir)
        return (existing or self.open_run()).path

    log_dir = save_dir

    @property
    def test_dir(self) -> Path:
        """Where test.py writes by default: in the run folder, or beside a checkpoint that has none."""
        if self.resume and not self.source.run_dir:
            return self.resume.parent / "test"
        return self.save_dir / "test"

    def get_logger(self, name: str, verbosity: int = 2) -> logging.Logger:
        handler.destination = self.log_destination
        logger = log.getChild(name)
        logger.setLevel(LEVELS[verbosity])
        return logger
