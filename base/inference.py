"""A checkpoint's model, made ready for test.py, predict.py and export.py."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from base.base_data_loader import BaseDataLoader, as_loader
from base.base_model import model_hook
from base.checkpoints import changed_files
from base.evaluation import Evaluation, Evaluator
from base.experiment import Experiment
from base.precision import scoring_autocast
from base.weights import load_weights, round_weights
from utils.config.lookup import Modules
from utils.errors import UserError
from utils.hardware.devices import kernel_settings
from utils.log import filtered, log
from utils.options import load_option
from utils.publish.predictions import with_other_columns
from utils.types import Calibration, JsonObject


class Inference:
    """The config's model with its checkpoint's weights, in eval mode. Build the loader first."""

    def __init__(self, config: Experiment, models: Modules, device: torch.device, calibrated: bool = True) -> None:
        self.config = config
        self.device = device
        if config.resume and config.resume.suffix == ".onnx":
            self.model: nn.Module = load_option("onnx").load_model(config, models)
        else:
            self.model = config.init_obj("model", models)
            if config.checkpoint:
                load_weights(self.model, config.checkpoint)

        self.calibration: Calibration | None = None
        if calibrated and config.resume and any(config.test_dir.parent.glob("calibration-*.json")):
            self.calibration = load_option("statistics", "What --fit has left").apply_calibration(
                self.model, config.source
            )
        self.model.to(device).eval()

    @contextlib.contextmanager
    def evaluator(self, loader: BaseDataLoader) -> Iterator[Evaluator]:
        """Yield an Evaluator of `loader`, in the precision and with the batch limits that the run came to."""
        settings = self.config.settings
        loader.micro_limits = self.config.micro_limits_on(self.device.type)
        if self.calibration:
            self.calibration.move_predictions(loader)
        left_fp16 = self.config.stored.get("progress", {}).get("left_fp16", False)
        precision = scoring_autocast(self.model, loader, self.device, settings.precision, left_fp16)
        with kernel_settings(precision, settings.deterministic):
            evaluator = Evaluator(self.model, loader, self.device, precision, predict=True)
            loader.prepare_scoring(evaluator, self.config)
            yield evaluator


def write_model(inference: Inference, folder: Path, dtype: str | None) -> str:
    """Export its weights, and return their type."""
    round_weights(inference.model, dtype := dtype or "float32")
    model_hook(inference.model, "export")(folder, inference.config.model_arguments)
    return dtype


def validation_loader(config: Experiment, loaders: Modules) -> BaseDataLoader | None:
    """Build the loader of the run's validation rows, if it has any."""
    loader = as_loader(config.init_obj("data_loader", loaders), config["seed"]).split_validation()
    if loader is None:
        return None
    loader = as_loader(loader, config["seed"]).for_evaluation()
    if changed := changed_files(loader, config.checkpoint or {}):
        log.info(f"The data has changed since the checkpoint: {changed}. Only rows that the run held out are scored.")
    return loader


def seen_keys(config: Experiment, loaders: Modules) -> np.ndarray:
    """Return the keys of the rows that the checkpoint has seen. An older one lacks them, so its data is read."""
    if config.checkpoint and "seen" not in config.checkpoint:
        with contextlib.suppress(UserError), filtered(lambda record: False):
            return as_loader(copy.copy(config).init_obj("data_loader", loaders), config["seed"]).trained_keys()
        log.warning(
            "This checkpoint does not say what it trained on, and its training data cannot be read to find out."
        )
    return config.history().seen


def all_predictions(result: Evaluation, evaluator: Evaluator, whole: BaseDataLoader) -> list[JsonObject]:
    """Return those of `result` and those for the rows of `whole` that were not scored, with their other columns."""
    results = [result]
    left_out = np.setdiff1d(whole.sampler, evaluator.loader.sampler)
    if len(left_out) and whole.dataset is evaluator.loader.dataset:
        loader = evaluator.loader.for_evaluation(whole.dataset, left_out)
        results.append(replace(evaluator, loader=loader, loss_fn=None, metrics=()).run())
        results[1].predictions = [row | {"trained_on": True} for row in results[1].predictions]

    rows = [row for each in results for row in each.predictions]
    examples = [index for each in results for index in each.examples]
    if not examples:  # an example made of several input rows numbers them
        return sorted(rows, key=lambda row: row.get("row", 0))
    return [with_other_columns(rows[place], whole.other_columns(examples[place])) for place in np.argsort(examples)]
