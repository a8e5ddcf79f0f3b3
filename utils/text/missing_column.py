"""When a column is missing: showing the file's first rows."""

from collections.abc import Sequence

from utils.errors import DataError, format_names, shorten

SAMPLE_ROWS = 30  # looked at to find a table's header, and to tell what each column holds

Sample = Sequence[Sequence[object]]  # the first rows


class MissingColumn(DataError):
    """`rows` starts with the file's column names. In a table that is its first row, which may be data."""

    def __init__(self, place: str, name: str, rows: Sample, in_table: bool = False):
        super().__init__(
            f"{place}: there is no column {name!r}. The columns found are: {format_names(map(repr, rows[0]), 20)}. "
            f"The first rows are:\n{preview(rows)}\n"
            "Name yours in the *_column keys of data_loader.args, as in --set data_loader.args.text_column=NAME. "
            "If a table has no header row, list the names of its columns in data_loader.args.columns. "
            "A file for each column needs options/layouts (firelighter update --with layouts)."
        )
        self.rows = rows
        self.in_table = in_table

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return DataError, (str(self),)


def preview(rows: Sample) -> str:
    cells = [[shorten(" ".join(str(value)[:200].split()), 40) for value in row[:8]] for row in rows[:3]]
    return "\n".join("  " + " | ".join(row) for row in cells)
