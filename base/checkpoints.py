"""What goes into a run's checkpoints, and saving them."""

import copy
import math
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

from base.base_data_loader import BaseDataLoader, files_of
from base.base_model import model_hook
from base.builder import describe
from base.experiment import Experiment
from base.stateful import StatefulParts
from base.weights import frozen_names
from utils.errors import ConfigError, Diverged, UserError, format_names
from utils.hardware.processes import run_on_rank_zero
from utils.log import log
from utils.run.logs import RunLog
from utils.run.resume import CheckpointSource, prepare_folder
from utils.run.state import RunState
from utils.stored_tokenizer import tokenizer_to_data
from utils.types import Checkpoint


def changed_files(loader: BaseDataLoader, checkpoint: Checkpoint) -> str:
    """Return the names of the files of each split whose content is not what the checkpoint's run read."""
    names: list[str] = []
    for split, before in checkpoint.get("data_files", {}).items():
        now = loader.fingerprints().get(split, {})
        if list(now.values()) != list(before.values()):
            names += now or before
    return format_names(map(Path, names))


class Checkpoints:
    """Saves `stateful` in the run folder, with all that rebuilds the model and the loader from that file alone."""

    def __init__(
        self, config: Experiment, stateful: StatefulParts, state: RunState, model: nn.Module, loader: BaseDataLoader
    ) -> None:
        self.run = config.open_run()
        self.settings = config.settings
        self.resumed_from = config.resume
        self.stateful = stateful
        self.state = state
        self.model = model

        history = config.history()
        self.seen = np.union1d(history.seen, loader.trained_keys())  # see base/seen_rows.py
        self.description: Checkpoint = {
            "config": copy.deepcopy(config.config),
            "run": {"id": self.run.info.get("id"), "folder": str(self.run.path.resolve())},
            "base_model": config.base_model,
            "model": describe(model),
            "data_loader": describe(loader),
            "tokenizer": tokenizer_to_data(loader.tokenizer or model_hook(model, "tokenizer")),
            "data_files": loader.fingerprints(),
            "held_out": loader.held_out_record,
            "rules_version": 1 if history.has_old_rules else 2,
            "fitted_head": config.fitted_head,
            "training_size": loader.n_samples,
            "seen": torch.tensor(self.seen),
            "known_files": list(history.known_files),
            "untrusted_data": sorted(config.untrusted_data),
            "frozen": frozen_names(model),
            "scores_step": (config.checkpoint or {}).get("scores_step"),
        }

        self.note_files(loader)
        if config.checkpoint:
            self._check_same_data(config.checkpoint, loader, is_same_command=bool(config.run_id))

        self.known_steps = self.run.steps()  # of the checkpoints in the folder, which nothing else may change
        self.is_saving = False
        self.saved_at = time.monotonic()
        self._saved = state.step, state.validated

    def _check_same_data(self, earlier: Checkpoint, loader: BaseDataLoader, is_same_command: bool) -> None:
        changed = changed_files(loader, earlier)
        if changed and is_same_command:
            raise UserError(
                f"The data has changed since this run read it: {changed}. Choose another --run-id, "
                f"or go on with the data as it now is: python train.py -r {self.run.path}"
            )
        if changed:
            log.warning(f"The data has changed since the checkpoint: {changed}. The run goes on with it as it now is.")
        elif loader.fingerprints() and earlier.get("training_size", loader.n_samples) != loader.n_samples:
            raise ConfigError("data_loader.args: the same files now give other rows. Start a new run with --init.")

    def note_files(self, loader: BaseDataLoader) -> None:
        """Record their sha256, by which a copy of this run may read them again."""
        self.description["known_files"] = sorted({*self.description["known_files"], *files_of(loader).values()})

    def prepare_folder(self, source: CheckpointSource, finished: bool) -> None:
        """Make the folder agree with the checkpoint that the run continues from."""
        if not run_on_rank_zero(lambda: prepare_folder(self.run, source, self.settings, finished)):
            self.state.forget_best()
        self.known_steps = self.run.steps()

    def validates_on_other_data(self, earlier: Checkpoint) -> bool:
        """Return whether the run now has other validation rows than it had at `earlier`."""
        runs = self.description, earlier
        now, before = (list(run.get("data_files", {}).get("valid", {}).values()) for run in runs)
        sizes = {run.get("validation_size") for run in runs} - {None}  # format 1 has none
        return now != before or len(sizes) > 1

    def set_best_aside(self) -> None:
        if (step := self.state.best_step) is not None:
            run_on_rank_zero(lambda: self.run.set_best_aside(step))
            log.warning(
                "The validation data has changed, so new scores cannot be compared with the old. The search for the "
                f"best starts again, and the best so far is kept as earlier-best-step{step}.pth."
            )
        self.state.forget_best()

    @property
    def has_unsaved_work(self) -> bool:
        return self._saved != (self.state.step, self.state.validated)

    @property
    def is_overdue(self) -> bool:
        """By this process's clock."""
        return time.monotonic() - self.saved_at >= 60 * (self.settings.save_minutes or math.inf)

    def save(self, logs: RunLog, alone: bool = False) -> None:
        """Every process must call it, unless the main one saves `alone` because the others may be gone."""
        self.is_saving = True
        checkpoint = self._collect()

        def write() -> None:
            if part := model_hook(self.model, "trained_part"):
                part.leave_out_base(checkpoint)
            checkpoint["logs"] = logs.sizes()
            self.run.save(checkpoint, self.state.best_step == self.state.step, self.settings)

        if alone:
            write()
        else:
            run_on_rank_zero(write)
        self.is_saving = False
        self.known_steps = self.run.steps()
        self.saved_at = time.monotonic()
        self._saved = self.state.step, self.state.validated

    def _collect(self) -> Checkpoint:
        checkpoint = self.stateful.collect() | self.description
        checkpoint |= {"step": self.state.step, "epoch": self.state.epoch, "scores": self.state.scores}
        for name, parameter in self.model.named_parameters():
            weight = checkpoint["state_dict"].get(name)
            if parameter.requires_grad and weight is not None and not weight.isfinite().all():
                raise Diverged(f"The weights have overflowed, so they were not saved. Lower --lr. {self.last_good()}")
        return checkpoint

    def last_good(self) -> str:
        """Return a sentence for an error message."""
        for path in [*self.run.checkpoints(), self.resumed_from]:
            if path:
                return f"The last good checkpoint is {path}."
        return "There is no checkpoint yet."
