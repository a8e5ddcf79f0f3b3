"""The folder that test.py writes, and that compare.py reads."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from base.seen_rows import LEFT_OUT
from options.statistics.summaries import bootstrap_interval
from utils.errors import UserError
from utils.files import to_json
from utils.publish.outputs import write_output_lines
from utils.publish.sections import Table
from utils.types import JsonObject


@dataclass
class Scores:
    values: dict[str, float]
    examples: int
    rows: str  # a digest of which examples those are
    resamples: dict[str, list[float]] = field(default_factory=dict)  # each score, on each resample of the examples
    by_column: dict[str, list[JsonObject]] = field(default_factory=dict)  # a row for each of the column's values
    groups: str = ""  # a digest of the groups that were resampled. Empty if single examples were.

    def interval(self, name: str) -> tuple[float, float] | None:
        """Return a score's 95% interval, if it has one."""
        interval = bootstrap_interval(self.values.get(name), self.resamples.get(name, []))
        if interval != (1, 1):
            return interval
        # Every resample of a perfect score is perfect, even by luck. So it takes Clopper and Pearson's interval.
        return None if self.groups else (0.025 ** (1 / max(self.examples, 1)), 1.0)

    def intervals(self) -> dict[str, tuple[float, float]]:
        return {name: interval for name in self.resamples if (interval := self.interval(name))}

    def interval_table(self) -> Table:
        intervals = self.intervals()
        rows = [
            [name, value, *intervals.get(name, (None, None))] for name, value in self.values.items() if name != LEFT_OUT
        ]
        return Table(f"Scores on {self.examples:,} examples, with 95% intervals", ["", "score", "from", "to"], rows)

    def column_tables(self) -> list[Table]:
        tables = []
        for column, groups in self.by_column.items():
            names = [name for name in self.values if name in groups[0]["scores"]]
            rows = [[group["value"], group["examples"], *map(group["scores"].get, names)] for group in groups]
            tables.append(Table(f"Scores by {column}", [column, "examples", *names], rows))
        return tables

    def write(self, folder: Path) -> None:
        details = {"examples": self.examples, "rows": self.rows, "intervals": self.intervals(), "by": self.by_column}
        details["groups"] = self.groups
        write_output_lines(folder / "intervals.json", [to_json(details, indent=2)])
        write_output_lines(folder / "resamples.json", [to_json(self.resamples)])

    @classmethod
    def read(cls, folder: Path) -> "Scores":
        """A folder with only metrics.json gives scores whose rows are not known."""
        try:
            values = dict(json.loads((folder / "metrics.json").read_bytes()))
            if not (folder / "intervals.json").exists():
                return cls(values, examples=0, rows="")
            details = json.loads((folder / "intervals.json").read_bytes())
            resamples = dict(json.loads((folder / "resamples.json").read_bytes()))
            return cls(
                values, details["examples"], details["rows"], resamples, details["by"], details.get("groups", "")
            )
        except (OSError, ValueError, TypeError, KeyError):
            raise UserError(f"{folder} does not hold whole results of test.py. Run that again.") from None
