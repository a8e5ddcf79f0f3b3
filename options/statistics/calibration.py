"""The temperature and thresholds that test.py --fit keeps beside a checkpoint, which itself never changes."""

import copy
import dataclasses
import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from base.base_data_loader import BaseDataLoader
from base.seen_rows import is_seen
from options.statistics.thresholds import move_predictions
from utils.config.read import read_config
from utils.errors import CheckpointError
from utils.files import write_json, writing
from utils.log import log
from utils.types import Json, JsonObject

_PREDICTION_CODE = """

def prediction(*texts):
    margins = {row["label"]: row["score"] - THRESHOLDS[row["label"]] for row in predict(*texts)}
    return %s
"""


@dataclass
class Calibration:
    temperature: float = 1.0
    # For each output, on its logit over the temperature. With two classes, the second is on the difference of the two.
    thresholds: list[float] | None = None
    fitted_on: str = ""  # the digest of the validation rows
    fitted_keys: list[int] = field(default_factory=list)  # of those rows: see base/seen_rows.py

    def record(self) -> JsonObject:
        return dataclasses.asdict(self) | {"fitted_keys": len(self.fitted_keys)}

    def move_predictions(self, loader: BaseDataLoader) -> None:
        if self.thresholds:
            move_predictions(loader, self.thresholds)

    def without_fitted_rows(self, loader: BaseDataLoader, digest: str) -> BaseDataLoader:
        """Return a loader without the rows that this was fitted to. `digest` is that of the rows of `loader`."""
        indices = np.asarray(loader.sampler)
        is_fitted = np.full(len(indices), digest == self.fitted_on)
        if (keys := loader.row_keys()) is not None:
            is_fitted |= is_seen(keys[indices], np.array(self.fitted_keys, dtype=np.int64))
        if is_fitted.any():
            loader = copy.copy(loader)
            loader.sampler = indices[~is_fitted]
            loader.rows_left_out += int(is_fitted.sum())
            log.info(f"{is_fitted.sum():,} rows are not scored, as --fit has chosen {self} on them.")
        return loader

    def sentence(self) -> str:
        text = f"It has {self}, fitted on validation data."
        if self.thresholds:
            text += " A label is predicted where its probability is above its threshold."
        return text

    def usage(self, code: str, description: JsonObject) -> str:
        if not self.thresholds:
            return code
        is_multi_label = description.get("problem_type") == "multi_label_classification"
        logits = torch.tensor(self.thresholds, dtype=torch.float64)
        probabilities = (logits.sigmoid() if is_multi_label else logits.softmax(0)).tolist()
        names = description.get("label_names") or range(len(logits))
        code = f"{code.rstrip()}\n\n\nTHRESHOLDS = {dict(zip(names, probabilities, strict=False))!r}\n"
        if "def predict(" not in code:
            return code
        several = "[label for label in THRESHOLDS if margins[label] > 0]"
        return code + _PREDICTION_CODE % (several if is_multi_label else "max(margins, key=margins.get)")

    def __str__(self) -> str:
        parts = []
        if self.temperature != 1 or not self.thresholds:
            parts.append(f"a temperature of {self.temperature:.3g}")
        if self.thresholds:
            parts.append("thresholds")
        return " and ".join(parts)


def save_calibration(path: Path, calibration: Calibration | None) -> None:
    """Write the file, or remove it if `calibration` is None."""
    if calibration is None:
        with writing(path):
            path.unlink(missing_ok=True)
        return
    write_json(path, dataclasses.asdict(calibration))
    log.info("Fitted %s on the validation data. test.py, predict.py and export.py now use %s", calibration, path)


def load_calibration(path: Path) -> Calibration:
    saved = read_config(path)
    temperature = saved.get("temperature")
    thresholds = saved.get("thresholds")
    has_thresholds = thresholds is None or (isinstance(thresholds, list) and all(map(_is_number, thresholds)))
    if not (_is_number(temperature) and saved["temperature"] > 0 and has_thresholds):
        raise CheckpointError(f"{path} needs a temperature above 0, and thresholds that are numbers or null.")
    keys = saved.get("fitted_keys", [])
    if not isinstance(keys, list) or not all(isinstance(key, int) and -(2**63) <= key < 2**63 for key in keys):
        raise CheckpointError(f"{path} has damaged fitted_keys. Run test.py --fit again.")
    calibration = Calibration(saved["temperature"], thresholds, str(saved.get("fitted_on")), keys)
    log.info("Using %s from %s. To do without: python test.py -r CKPT --fit none", calibration, path)
    return calibration


def _is_number(value: Json) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
