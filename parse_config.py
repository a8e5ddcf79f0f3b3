"""ConfigParser: load a config, override and check it, and build the objects that it names."""

import argparse
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from utils.config.builder import Builder
from utils.config.check import (
    TrainerSettings,
    check_config,
    check_inference_changes,
    check_not_misplaced,
    check_resume_changes,
    warn_about_misplaced,
)
from utils.config.read import Config, merge, parse_override, read_config, set_value, with_model_key
from utils.errors import UserError, listing
from utils.hardware import processes
from utils.log import LEVELS, handler, log, start_logging
from utils.run import start
from utils.run.folder import RunFolder
from utils.run.resume import Found, find_for_inference
from utils.run.trackers import wanted_trackers
from utils.seeding import seed_everything
from utils.text_files import local_path, locate

_DEBUG = {"trainer.max_steps": 4, "trainer.eval_every": 2, "trainer.log_every": 1, "trainer.early_stop": None}


class ConfigParser(Builder):
    """A run's config, folder and checkpoint. `init_obj` and its kin are in utils/config/builder.py."""

    def __init__(
        self,
        config: Config | None,
        resume: str | Path | None = None,
        modification: dict[str, Any] | None = None,
        run_id: str | None = None,
        *,
        init: str | Path | None = None,
        debug: bool = False,
        training: bool = True,
    ) -> None:
        """`modification` maps dotted paths to values. With `training`, this opens and locks the run folder."""
        processes.join_processes()
        start_logging(processes.is_main())
        self.training, self.debug = training, debug
        self.init = locate(str(init)) if init else None
        self.found = Found(None, None, None)
        self.changes: list[str] = []  # since the checkpoint
        self._run: RunFolder | None = None
        try:
            if resume:
                path = local_path(resume)
                self.found = start.find_run(path) if training else Found(*find_for_inference(path))
            self._settle_config(config, modification or {}, bool(resume))
            if training:
                wanted_trackers(self.settings)  # a missing package is reported now
                self._open_run(run_id)
            first = find_for_inference(Path(self.init))[1] if self.init and not self.found.checkpoint else None
        except BaseException:
            self.__exit__()
            raise
        self.resume = self.found.path
        super().__init__(self.config, self.found.checkpoint, first)
        seed_everything(self["seed"])

    def _settle_config(self, config: Config | None, modification: dict[str, Any], resuming: bool) -> None:
        saved = start.saved_config(self.found) if resuming else {}
        merged = merge(saved, with_model_key(json.loads(json.dumps(config or {}, default=os.fspath))))
        for path, value in modification.items():
            check_not_misplaced(merged, path)
            set_value(merged, path, value)
        for path, value in _DEBUG.items() if self.debug else ():
            set_value(merged, path, value)
        self.config = check_config(merged)
        self.settings = TrainerSettings(**self["trainer"])
        warn_about_misplaced(self.config)
        handler.verbosity = self.settings.verbosity
        if resuming and self.training:
            self.changes = check_resume_changes(check_config(saved), self.config)
        elif resuming:
            check_inference_changes(saved, self.config)

    def _open_run(self, run_id: str | None) -> None:
        if run_id and not self.found.path and not self.found.home:
            self.found = start.find_same_run(self.config, run_id, init=self.init, debug=self.debug) or self.found
        found = self.found
        if found.home:
            self.init, self.debug = found.home.info.get("init"), found.home.info.get("debug", False)
        info = {"init": self.init, "debug": self.debug}
        self._run = found.home if found.in_place else start.new_run(self.config, run_id, **info)
        if processes.is_main():
            handler.file = self.save_dir / "train.log"
        if found.checkpoint:
            why = "holds later work" if found.home else "is gone"
            where = "its folder" if found.in_place else f"a new folder, as its own {why}"
            log.info(f"Found {found.path}: run {self['name']}, step {found.checkpoint['step']}. Continuing in {where}.")
        elif found.in_place:
            log.info("This run has no checkpoint yet, so it starts from step 0.")
        if self.changes:
            log.info("Changed since the checkpoint: %s.", listing(self.changes))
        log.info("Run folder: %s", self.save_dir)

    @classmethod
    def from_args(
        cls,
        parser: argparse.ArgumentParser | argparse.Namespace,
        options: Sequence[Any] = (),
        argv: Sequence[str] | None = None,
        training: bool = True,
    ) -> Self:
        """Each of `options` has `flags`, `type` and `target`: a flag of your own that sets that path."""
        if isinstance(parser, argparse.ArgumentParser):
            for option in options:
                parser.add_argument(*option.flags, type=option.type, help=f"set {option.target}")
            parser = parser.parse_args(argv)
        args = vars(parser)
        if args.get("device") is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = args["device"]
        if not args.get("config") and not args.get("resume"):
            raise UserError("Give a config with -c, or a checkpoint or run folder with -r.")
        for flag in ("init", "run_id", "debug") if args.get("resume") else ():
            if args.get(flag):
                raise UserError(f"--{flag.replace('_', '-')} is for a new run: use it with -c, not with -r.")
        changes: dict[str, Any] = {}
        if training and (data := args.get("data")):
            changes["data_loader.data_files"] = {"train": locate(data)}
            changes["data_loader.args.validation_split"] = 0.1
            changes["data_loader.args.sha256"] = None
        elif args.get("data"):
            changes["data_loader.args.skip_rows"] = None  # it was about another file, and would drop rows of this one
        for path, value in map(parse_override, args.get("set") or []):
            changes.pop(path, None)  # so that the last one wins over any object set in between
            changes[path] = value
        for option in options:
            flag = next((flag for flag in option.flags if flag.startswith("--")), option.flags[0])
            if (value := args.get(flag.lstrip("-").replace("-", "_"))) is not None:
                changes[option.target] = value
        config = read_config(args["config"]) if args.get("config") else None
        init, debug = args.get("init"), bool(args.get("debug"))
        return cls(config, args.get("resume"), changes, args.get("run_id"), init=init, debug=debug, training=training)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """Unlock the run folder, and remove it if it is new and nothing was trained."""
        handler.file = None
        for folder in filter(None, (self._run, self.found.home)):
            folder.close()

    @property
    def run(self) -> RunFolder:
        self._run = self._run or self.found.home or start.new_run(self.config, None)
        return self._run

    @property
    def save_dir(self) -> Path:
        return self.run.path

    log_dir = save_dir

    def start_run(self) -> dict[str, Any]:
        """Record the config in force, let go of the loaded checkpoint, and return what names this run in new ones."""
        processes.on_main(lambda: self.run.record_start(self.config, (self.checkpoint or {}).get("step", 0)))
        base = self.base_model
        self.found, self.checkpoint, self.origin = Found(None, None, None), None, {}
        run = {"id": self.run.info.get("id"), "folder": str(self.save_dir.absolute())}
        return {"config": self.config, "run": run, "base_model": base}

    def get_logger(self, name: str, verbosity: int = 2) -> logging.Logger:
        logger = log.getChild(name)
        logger.setLevel(max(LEVELS[verbosity], log.level))
        return logger
