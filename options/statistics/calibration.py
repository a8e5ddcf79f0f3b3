"""The temperature and thresholds that test.py --fit keeps beside a checkpoint, which itself never changes."""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path

from utils.config.read import read_config
from utils.errors import CheckpointError
from utils.files import write_json, writing
from utils.log import log
from utils.types import Json, JsonObject


@dataclass
class Calibration:
    temperature: float = 1.0
    # For each output, on its logit over the temperature. With two classes, the second is on the difference of the two.
    thresholds: list[float] | None = None
    fitted_on: str = ""  # the digest of the validation rows

    def shifts(self) -> list[float] | None:
        if self.thresholds is None:
            return None
        return [-threshold for threshold in self.thresholds]

    def record(self) -> JsonObject:
        return dataclasses.asdict(self)

    def sentence(self) -> str:
        text = f"Its last layer includes {self}, fitted on validation data."
        if self.thresholds:
            text += " A score above 0.5 means that a label is past its threshold, and is no calibrated probability."
        return text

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
    calibration = Calibration(saved["temperature"], thresholds, str(saved.get("fitted_on")))
    log.info("Using %s from %s. To do without: python test.py -r CKPT --fit none", calibration, path)
    return calibration


def _is_number(value: Json) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
