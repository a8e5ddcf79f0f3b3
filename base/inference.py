"""A checkpoint's model, made ready for test.py, predict.py and export.py."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from base.base_data_loader import BaseDataLoader, as_loader
from base.checkpoints import warn_about_changed_data
from base.evaluation import Evaluation, Evaluator
from base.experiment import Experiment
from base.precision import scoring_autocast
from base.weights import load_weights
from utils.config.lookup import Modules
from utils.hardware.devices import kernel_settings
from utils.options import load_option
from utils.publish.predictions import with_other_columns
from utils.types import Calibration, JsonObject


class Inference:
    """The config's model with its checkpoint's weights, in eval mode. Build the loader first."""

    def __init__(self, config: Experiment, models: Modules, device: torch.device, calibrated: bool = True) -> None:
        self.config = config
        self.device = device
        self.model: nn.Module = config.init_obj("model", models)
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
        left_fp16 = self.config.stored.get("progress", {}).get("left_fp16", False)
        precision = scoring_autocast(self.model, loader, self.device, settings.precision, left_fp16)
        with kernel_settings(precision, settings.deterministic):
            yield Evaluator(self.model, loader, self.device, precision, predict=True)


def validation_loader(config: Experiment, loaders: Modules) -> BaseDataLoader | None:
    """Build the loader of the run's validation rows, if it has any."""
    loader = as_loader(config.init_obj("data_loader", loaders), config["seed"]).split_validation()
    if loader is None:
        return None
    loader = as_loader(loader, config["seed"]).for_evaluation()
    warn_about_changed_data(loader, config.checkpoint, "Only rows that the run held out are scored.")
    return loader


def predictions_with_columns(result: Evaluation, loader: BaseDataLoader) -> list[JsonObject]:
    """Return the predictions, each with the other columns of its row."""
    if not result.examples:
        return result.predictions
    return list(map(with_other_columns, result.predictions, map(loader.other_columns, result.examples)))


def files_of(loader: BaseDataLoader) -> dict[str, str]:
    """Return the sha256 of each file that it reads."""
    return {name: digest for files in loader.fingerprints().values() for name, digest in files.items()}
