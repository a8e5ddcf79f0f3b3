"""The `position,propensity` CSV: how likely people are to look at each position."""

import math
from collections.abc import Mapping
from pathlib import Path

from data_loader.ranking.logs import MAX_RESULTS, whole_number
from data_loader.readers import Record, read_records
from utils.errors import DataError, shorten
from utils.files import write_lines
from utils.log import log


def read_propensities(path: Path) -> dict[int, float]:
    table: dict[int, float] = {}
    for record in read_records(path, columns=["position", "propensity"]):
        position = whole_number(record, "position", 1, MAX_RESULTS)
        if position in table:
            raise DataError(f"{record.place}: position {position} is listed twice.")
        table[position] = _propensity_of(record)
    if max(table.values()) > 1:  # not an error, as a learnt curve is relative to position 1
        log.warning("%s has propensities above 1. They should be probabilities, not percentages or weights.", path)
    return table


def _propensity_of(record: Record) -> float:
    text = str(record["propensity"])
    try:
        value = float(text.replace(",", "."))  # a spreadsheet may write a decimal comma
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise DataError(f"{record.place}: a propensity is a number above 0, such as 0.25, not {shorten(text)!r}.")
    return value


def write_propensities(path: Path, table: Mapping[int, float]) -> None:
    lines = ["position,propensity"]
    for position, value in table.items():
        lines.append(f"{position},{value:.6g}")
    write_lines(path, lines)
