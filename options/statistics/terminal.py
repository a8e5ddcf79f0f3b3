"""A report's table as plain text."""

from utils.errors import printable, shorten
from utils.publish.sections import Table, is_number_column, number_text


def as_text(table: Table) -> str:
    cells = [[_cell(value) for value in row] for row in [table.columns, *table.rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligners = [str.rjust if is_number_column(table, column) else str.ljust for column in range(len(widths))]
    lines = [f"{table.title}:"]
    for row in cells:
        aligned = [align(cell, width) for align, cell, width in zip(aligners, row, widths, strict=True)]
        lines.append("  " + "  ".join(aligned).rstrip())
    if table.note:
        lines.append(table.note)
    return printable("\n".join(lines))


def _cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return number_text(value)
    return shorten(" ".join(str(value).split()))
