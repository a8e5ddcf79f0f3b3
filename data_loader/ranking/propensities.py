"""The `position,propensity` CSV: how likely people are to look at each position."""

import math
from collections.abc import Mapping
from pathlib import Path

from data_loader.ranking.logs import MAX_RESULTS, whole_number
from data_loader.readers import read_records
from utils.errors import DataError, shorten
from utils.files import write_lines
from utils.log import log


def read_propensities(path: Path) -> dict[int, float]:
    table: dict[int, float] = {}
    for record in read_records(path, columns=["position", "propensity"]):
        position, text = whole_number(record, "position", 1, MAX_RESULTS), str(record["propensity"])
        if position in table:
            raise DataError(f"{record.place}: position {position} is listed twice.")
        try:
            table[position] = float(text.replace(",", "."))
        except ValueError:
            table[position] = math.nan
        if not 0 < table[position] < math.inf:
            raise DataError(f"{record.place}: a propensity is a number above 0, such as 0.25, not {shorten(text)!r}.")
    if max(table.values()) > 1:  # not an error, as a learnt curve is relative to position 1
        log.warning("%s has propensities above 1. They should be probabilities, not percentages or weights.", path)
    return table


def write_propensities(path: Path, table: Mapping[int, float]) -> None:
    write_lines(path, ["position,propensity", *(f"{position},{value:.6g}" for position, value in table.items())])
