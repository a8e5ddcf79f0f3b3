"""Compare runs: the settings that differ, their scores and curves, and whether a difference on test data is real."""

import argparse
from collections.abc import Sequence

from options.statistics.compared_runs import find_runs
from options.statistics.comparison import Comparison
from options.statistics.terminal import as_text
from utils.files import to_json
from utils.log import log, start_logging
from utils.publish.outputs import check_is_none_of, write_output_lines
from utils.publish.report import write_report
from utils.publish.sections import Section
from utils.text.files import local_path


def compare(args: argparse.Namespace) -> None:
    start_logging(main_process=True)
    runs = find_runs([local_path(name) for name in args.runs])
    folder = local_path(args.output)
    reports = [place / "report.html" for run in runs for place in run.folders()]
    check_is_none_of(folder / "report.html", reports)

    comparison = Comparison(runs)
    tables = comparison.tables()
    print("\n\n".join([*map(as_text, tables), *comparison.notices]))
    sections: list[Section] = [*tables, *comparison.curves(), *comparison.disagreement_tables()]
    about = " ".join([f"{len(runs)} runs.", *comparison.notices])
    write_report(folder / "report.html", "Comparison", about, {}, sections)
    write_output_lines(folder / "disagreements.jsonl", map(to_json, comparison.disagreements()))
    log.info("Wrote report.html and disagreements.jsonl to %s", folder)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    about = "a run's folder or checkpoint, a folder of runs, or a folder that test.py wrote. The first is the baseline"
    parser.add_argument("runs", nargs="+", metavar="RUN_OR_FOLDER", help=about)
    parser.add_argument("-o", "--output", default="saved/comparison", metavar="DIR", help="(default: %(default)s)")
    args = parser.parse_args(argv)
    if local_path(args.output).is_file():
        parser.error(f"-o takes a folder, and {args.output} is a file")
    compare(args)
