"""No row of a workbook, and no part of one, is lost or changed."""

import openpyxl
import pytest

from data_loader.readers import read_records
from utils.errors import DataError

HEADER = ["text", "label"]


@pytest.fixture
def read(tmp_path):
    def read(sheets, **settings):
        book = openpyxl.Workbook()  # whose first sheet stays empty
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "a.xlsx")
        return list(read_records(tmp_path / "a.xlsx", columns=HEADER, **settings))

    return read


def test_several_sheets_with_data_are_refused_until_one_or_all_are_chosen(read):
    sheets = {"May": [HEADER, ["a", "x"]], "June": [["A title"], HEADER[::-1], ["y", "b"]], "Blank": [[" "]]}
    with pytest.raises(DataError, match=r"May, June\..*data_loader.args.sheet"):
        read(sheets)
    assert read(sheets, sheet="june") == [{"text": "b", "label": "y"}]
    rows = read(sheets, sheet="*")
    assert [row["text"] for row in rows] == ["a", "b"]
    assert rows[1].place.endswith("sheet 'June', row 3")
    assert read({"May": sheets["May"], "Blank": []}) == rows[:1]


@pytest.mark.parametrize(("header", "column"), [(HEADER, 3), (["text", None, "label"], 2)])
def test_a_value_in_a_column_with_no_name_is_refused(read, header, column):
    with pytest.raises(DataError, match=f"row 2: .* column {column}, which has no name"):
        read({"Data": [header, ["well", "maybe not", "bad"]]})


def test_pandas_index_column_needs_no_name(read):
    assert read({"Data": [[None, *HEADER], [0, "a", "x"]]}) == [{"text": "a", "label": "x"}]


def test_excel_s_escapes_are_decoded_once(read):
    texts = {"one_x000D_\ntwo": "one\r\ntwo", "typed _x005F_x000D_": "typed _x000D_", "_xD83D__xDE00_": "😀"}
    texts["ax005F_b"] = "ax005F_b"
    assert [row["text"] for row in read({"Data": [HEADER, *([text, "x"] for text in texts)]})] == [*texts.values()]
