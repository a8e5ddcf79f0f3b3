"""The `position,propensity` CSV: how likely people are to look at each position."""

import math
from collections.abc import Mapping
from pathlib import Path

from data_loader.readers import Record, read_records
from recipes.ranking.logs import MAX_RESULTS, whole_number
from utils.errors import DataError, shorten
from utils.files import write_lines
from utils.log import log


def read_propensities(path: Path) -> dict[int, float]:
    column = _value_column(path)
    is_estimate = column != "propensity"
    table: dict[int, float] = {}
    for record in read_records(path, columns=["position", column]):
        position = whole_number(record, "position", 1, MAX_RESULTS)
        if position in table:
            raise DataError(f"{record.place}: position {position} is listed twice.")
        table[position] = _propensity_of(record, column, may_be_zero=is_estimate)
    _fill_in_zeros(table, path)
    if max(table.values()) > 1:
        raise DataError(
            f"data_loader.args.propensities: {path} has values above 1, and should hold probabilities. "
            "Invert weights, divide percentages by 100, and divide ratios by the largest."
        )
    return table


def _value_column(path: Path) -> str:
    """Hager et al.'s files have one column beside the position, which is named after its estimator."""
    names = [name.casefold() for name in next(read_records(path))]
    others = [name for name in names if name != "position"]
    if "propensity" in others or "position" not in names:
        return "propensity"
    if len(others) != 1:
        raise DataError(f"{path} needs a column named 'propensity', or just one column beside 'position'.")
    return others[0]


def _fill_in_zeros(table: dict[int, float], path: Path) -> None:
    """An estimator gives 0, or nothing, at a position with too few clicks. A click there would weigh infinitely."""
    missing = [position for position, value in table.items() if not value]
    if len(missing) == len(table):
        raise DataError(f"{path} has no propensity above 0.")
    if missing:
        smallest = min(filter(None, table.values()))
        table.update(dict.fromkeys(missing, smallest))
        log.info("%s has no estimate at positions %s, which get its smallest, %.3g.", path, missing, smallest)


def _propensity_of(record: Record, column: str, may_be_zero: bool) -> float:
    if may_be_zero and record[column] in (None, ""):
        return 0.0
    text = str(record[column])
    try:
        value = float(text.replace(",", "."))  # a spreadsheet may write a decimal comma
    except ValueError:
        value = math.nan
    if may_be_zero and value == 0:
        return 0.0
    if not 0 < value < math.inf:
        raise DataError(f"{record.place}: a propensity is a number above 0, such as 0.25, not {shorten(text)!r}.")
    return value


def write_propensities(path: Path, table: Mapping[int, float]) -> None:
    lines = ["position,propensity"]
    for position, value in table.items():
        lines.append(f"{position},{value:.6g}")
    write_lines(path, lines)
