"""Simulate a click log from graded judgments, or write out the position bias that a ranker has learnt."""

import argparse
import dataclasses
import sys
from collections.abc import Sequence

from data_loader.ranking.logs import Result, gather_lists, read_results
from data_loader.ranking.propensities import write_propensities
from data_loader.ranking.simulation import ClickSimulator, write_results
from data_loader.text_loader import DataFiles
from model.ranking.cross_encoder import LEARNS_EXAMINATION, examination_curve
from utils.config.arguments import Positive, conform
from utils.errors import DataError, UserError, run_script, suggest
from utils.log import log, start_logging
from utils.run.resume import find_for_inference
from utils.text_files import local_path

SETTINGS = {
    "top": "results shown",
    "eta": "a position is examined with probability 1 / position^eta",
    "click_noise": "the chance of a click on an examined document of grade 0",
    "ranking_noise": "the logging ranker's lasting error, in grades",
    "showing_noise": "its further error at each showing",
    "seed": "of the ranker and the clicks",
}


def simulate(args: argparse.Namespace) -> None:
    hints = {field.name: field.type for field in dataclasses.fields(ClickSimulator)}
    settings = {key: conform(getattr(args, key), hints[key], f"--{key.replace('_', '-')}") for key in SETTINGS}
    simulator, showings = ClickSimulator(**settings), range(conform(args.showings, Positive, "--showings"))
    columns: dict[str, str | None] = {field: field for field in (*Result._fields[2:6], "grade")}
    for field, _, name in (text.partition("=") for text in args.column):
        if field not in columns or (not name and field not in ("query_id", "abstract")):
            raise UserError(f"--column {field}: write it as FIELD=NAME. {suggest(field, columns)}")
        columns[field] = name or None
    files = DataFiles({"test": args.judgments}, None, None, False, encoding=args.encoding)
    written = [path.resolve() for path in (args.output, args.propensities) if path]
    if len(set(written) - {path.resolve() for path in files.paths("test")}) < len(written):
        raise UserError("The judgments, -o and --propensities must be different files.")
    if any(path.suffix.lower() != ".csv" for path in written):
        raise UserError("-o and --propensities are written as CSV, so end their names with .csv.")
    try:
        judged = list(gather_lists(read_results(files, "test", columns)))
    except DataError as error:
        hint = "\nThis command reads no config: see its --column and --encoding." * ("data_loader.args" in str(error))
        raise DataError(f"{error}{hint}") from None
    if not any(result.grade for results in judged for result in results):
        raise DataError(f"{args.judgments} has no grade above 0.")
    write_results(args.output, simulator.simulate(judged, showings))
    if args.propensities:
        write_propensities(args.propensities, simulator.propensities())
    log.info("Wrote %d showings of each of %d queries to %s", len(showings), len(judged), args.output)


def propensities(args: argparse.Namespace) -> None:
    path, checkpoint, _ = find_for_inference(args.resume)
    facts = checkpoint.get("data_loader") or {}
    if facts.get("objective") not in LEARNS_EXAMINATION:
        raise UserError(f"{path} has learnt no position bias. Train with the objective two_tower or dla.")
    if args.output.suffix.lower() != ".csv":
        raise UserError("-o: the propensities are written as CSV, so end the name with .csv.")
    curve = examination_curve(checkpoint["state_dict"]["examination"], facts["shown_positions"])
    write_propensities(args.output, curve)
    log.info("Wrote the propensities of %d positions to %s", len(curve), args.output)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    clicks = commands.add_parser("simulate", help="turn graded judgments into a position-biased click log")
    clicks.add_argument("judgments", help="a file with query_id, query, title, abstract and grade")
    clicks.add_argument("-o", "--output", type=local_path, required=True, metavar="LOG.csv")
    clicks.add_argument("--propensities", type=local_path, metavar="FILE.csv", help="also write the true ones")
    clicks.add_argument("--column", action="append", default=[], metavar="FIELD=NAME", help="such as grade=label")
    clicks.add_argument("--encoding", help="of the judgments, if not UTF-8")
    clicks.add_argument("--showings", type=int, default=100, help="of each query (default: 100)")
    for key, meaning in SETTINGS.items():
        default = getattr(ClickSimulator, key)
        flag, meaning = f"--{key.replace('_', '-')}", f"{meaning} (default: {default})"
        clicks.add_argument(flag, type=type(default), default=default, help=meaning)

    bias = commands.add_parser("propensities", help="write a two-tower or DLA model's position bias as CSV")
    bias.add_argument("-r", "--resume", type=local_path, required=True, metavar="CKPT", help="or a run folder")
    bias.add_argument("-o", "--output", type=local_path, required=True, metavar="FILE.csv")

    args = parser.parse_args(argv)
    start_logging(True)
    {"simulate": simulate, "propensities": propensities}[args.command](args)


if __name__ == "__main__":
    sys.exit(run_script(main))
