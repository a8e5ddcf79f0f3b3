"""report.html: one page with no scripts and nothing to fetch."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from utils.publish.charts import draw, escaped
from utils.publish.outputs import write_output_lines
from utils.publish.sections import Curves, Section
from utils.run.logs import read_records

STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1f2430; max-width: 1180px; margin: 2em auto; padding: 0 1em }
h1 { margin: 0 } h2 { font-size: 1.1em; margin: 1.6em 0 .3em } p { color: #586070; margin: .2em 0 .5em }
section { overflow-x: auto }
section.curves { display: inline-block; vertical-align: top; width: 380px; max-width: 100% }
table { border-collapse: collapse } th { text-align: left; font-weight: 600 }
td, th { padding: .25em .8em .25em 0; border-bottom: 1px solid #e3e6ec; vertical-align: top }
td { white-space: pre-wrap; word-break: keep-all; overflow-wrap: anywhere; min-width: 5em }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
.scores b { font-size: 1.7em; display: block; color: #1f2430 }
.scores span { display: inline-block; vertical-align: top; margin: .8em 2em 0 0 }
svg { max-width: 100%; height: auto } svg text { font-size: 11px; fill: #414857 } .key { margin-right: 1em }
"""


def _logged(folder: Path) -> dict[str, list[tuple[float, float]]]:
    """The (step, value) points of each score in a run's metrics.jsonl."""
    points: dict[str, list[tuple[float, float]]] = {}
    for record in read_records(folder):
        for key, value in record.items():
            if key not in ("step", "epoch", "lr", "grad_norm") and isinstance(value, int | float | None):
                points.setdefault(key, []).append((record["step"], record[key]))
    return points


def training_curves(folder: Path) -> list[Curves]:
    """A chart for each score, with a line for each split."""
    charts: dict[str, Curves] = {}
    for key, points in _logged(folder).items():
        split, name = "train", key
        if key.startswith(("val_", "test_")):
            split, _, name = key.partition("_")
        charts.setdefault(name, Curves(name, "step", {})).series[split] = points
    return list(charts.values())


def overlaid_curves(folders: Mapping[str, Path]) -> list[Curves]:
    """A chart for each score, with a line for each of these named runs."""
    charts: dict[str, Curves] = {}
    for run, folder in folders.items():
        for key, points in _logged(folder).items():
            charts.setdefault(key, Curves(key, "step", {})).series[run] = points
    return list(charts.values())


def write_report(
    path: Path,
    title: str,
    about: str,
    scores: dict[str, float],
    sections: Sequence[Section],
    intervals: Mapping[str, tuple[float, float]] | None = None,
) -> None:
    headlines = []
    for name, value in scores.items():
        caption = escaped(name)
        if intervals and name in intervals:
            low, high = intervals[name]
            caption += f"<br><small>95%: {escaped(low)} to {escaped(high)}</small>"
        headlines.append(f"<span><b>{escaped(value)}</b>{caption}</span>")

    page = [
        '<!doctype html><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
        f"<title>{escaped(title)}</title><style>{STYLE}</style><h1>{escaped(title)}</h1><p>{escaped(about)}</p>",
        '<p class="scores">',
        *headlines,
        "</p>",
    ]
    for section in sections:
        heading = f"<h2>{escaped(section.title)}</h2>"
        if section.note:
            heading += f"<p>{escaped(section.note)}</p>"
        page.append(f'<section class="{type(section).__name__.lower()}">{heading}{draw(section)}</section>')
    write_output_lines(path, page)
