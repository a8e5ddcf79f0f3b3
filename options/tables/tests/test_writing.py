"""Predictions as Parquet and as an Excel workbook."""

import openpyxl
import pyarrow.parquet
import pytest

from utils.errors import UserError
from utils.publish.predictions import write_predictions

ROWS = [
    {"id": "007", "note": "=1+1", "n": 1, "big": 2**60, "mixed": 1, "prediction": ["a", "b"], "p": {"a": 0.25}},
    {"id": " 1e5", "note": "#N/A\x01", "n": 2, "big": 1, "mixed": "x", "prediction": [], "p": {"a": 0.5}, "late": True},
]


def test_parquet_keeps_types_and_text(tmp_path):
    assert write_predictions(tmp_path / "a.parquet", iter(ROWS)) == 2
    expected = [{key: value for key, value in entry.items() if key != "p"} | {"p.a": entry["p"]["a"]} for entry in ROWS]
    expected[0] |= {"mixed": "1", "late": None}
    assert pyarrow.parquet.read_table(tmp_path / "a.parquet").to_pylist() == expected


def test_a_workbook_has_no_formula_and_loses_no_digit(tmp_path):
    write_predictions(tmp_path / "a.xlsx", iter(ROWS))
    header, first, second = openpyxl.load_workbook(tmp_path / "a.xlsx").active.iter_rows()
    assert [cell.value for cell in header] == ["id", "note", "n", "big", "mixed", "prediction", "p.a", "late"]
    assert [cell.value for cell in first] == ["007", "=1+1", 1, str(2**60), 1, '["a", "b"]', 0.25, None]
    assert [openpyxl.utils.escape.unescape(cell.value) for cell in second[:2]] == [" 1e5", "#N/A\x01"]
    assert {cell.data_type for cell in first[:2] + second[:2]} == {"s"}


@pytest.mark.parametrize("name", ["a.parquet", "a.xlsx"])
def test_a_failure_leaves_the_earlier_file(tmp_path, name):
    def failing():
        yield from ROWS
        raise UserError("a bad row")

    (tmp_path / name).write_text("earlier")
    with pytest.raises(UserError):
        write_predictions(tmp_path / name, failing())
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "earlier")]
