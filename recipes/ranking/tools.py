"""Simulate a click log from graded judgments, or write out the position bias that a ranker has learnt."""

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from pydantic import PositiveInt

from data_loader.data_files import DataFiles
from recipes.ranking.cross_encoder import LEARNS_EXAMINATION, examination_curve
from recipes.ranking.logs import TEXT_FIELDS, Columns, Result, gather_lists, read_results
from recipes.ranking.propensities import write_propensities
from recipes.ranking.simulation import ClickSimulator, write_results
from utils.config.check import check_config
from utils.errors import DataError, UserError, suggest
from utils.log import log, start_logging
from utils.publish.outputs import check_spares_run
from utils.run.resume import find_for_inference
from utils.text.files import local_path
from utils.validation import validate

# The fields of ClickSimulator, each with the help text of its flag.
SETTINGS = {
    "top": "results shown",
    "eta": "a position is examined with probability 1 / position^eta",
    "click_noise": "the probability of a click on an examined document of grade 0",
    "ranking_noise": "the logging ranker's lasting error, in grades",
    "showing_noise": "its further error at each showing",
    "seed": "of the ranker and the clicks",
}


def simulate(args: argparse.Namespace) -> None:
    """Write a click log, and perhaps its true propensities, from a file of judgments."""
    simulator = _make_simulator(args)
    showings = validate(args.showings, PositiveInt, "--showings")
    columns = _parse_columns(args.column)
    files = DataFiles({"test": args.judgments}, data_dir=None, sha256=None, skip_empty=False, encoding=args.encoding)

    outputs = [args.output]
    if args.propensities:
        outputs.append(args.propensities)
    _check_outputs(outputs, inputs=files.paths("test"))

    judged = _read_judgments(files, columns)
    if not any(result.grade for results in judged for result in results):
        raise DataError(f"{args.judgments} has no grade above 0.")

    write_results(args.output, simulator.simulate(judged, range(showings)))
    if args.propensities:
        write_propensities(args.propensities, simulator.propensities())
    log.info("Wrote %d showings of each of %d queries to %s", showings, len(judged), args.output)


def _flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def _make_simulator(args: argparse.Namespace) -> ClickSimulator:
    """Each flag is checked against its field's annotation, as a config value would be."""
    hints = {field.name: field.type for field in dataclasses.fields(ClickSimulator)}
    settings = {}
    for key in SETTINGS:
        settings[key] = validate(getattr(args, key), hints[key], _flag(key))
    return ClickSimulator(**settings)


def _parse_columns(assignments: list[str]) -> Columns:
    """Each is FIELD=NAME. For the id and the abstract, an empty NAME says that the file has no such column."""
    columns: Columns = {field: field for field in (*TEXT_FIELDS, "grade")}
    for assignment in assignments:
        field, _, name = assignment.partition("=")
        lacks_name = not name and field not in ("query_id", "abstract")
        if field not in columns or lacks_name:
            raise UserError(f"--column {field}: write it as FIELD=NAME. {suggest(field, columns)}")
        columns[field] = name or None
    return columns


def _check_outputs(outputs: list[Path], inputs: list[Path]) -> None:
    outputs = [path.resolve() for path in outputs]
    taken = {path.resolve() for path in inputs}
    for path in outputs:
        if path in taken:
            raise UserError("The judgments, -o and --propensities must be different files.")
        taken.add(path)
    if any(path.suffix.lower() != ".csv" for path in outputs):
        raise UserError("-o and --propensities are written as CSV, so end their names with .csv.")


def _read_judgments(files: DataFiles, columns: Columns) -> list[list[Result]]:
    try:
        return list(gather_lists(read_results(files, "test", columns)))
    except DataError as error:
        message = str(error)
        if "data_loader.args" in message:  # the readers' advice is for training
            message += "\nThis command reads no config: see its --column and --encoding."
        raise DataError(message) from None


def propensities(args: argparse.Namespace) -> None:
    """Write the position bias in a checkpoint, in the form that the IPS objectives read."""
    source = find_for_inference(args.resume)
    checkpoint = source.checkpoint
    assert checkpoint
    check_spares_run(args.output, source, check_config(checkpoint["config"]))
    description = checkpoint.get("data_loader") or {}
    if description.get("objective") not in LEARNS_EXAMINATION:
        raise UserError(f"{source.path} has learnt no position bias. Train with the objective two_tower or dla.")
    if args.output.suffix.lower() != ".csv":
        raise UserError("-o: the propensities are written as CSV, so end the name with .csv.")

    logits = checkpoint["state_dict"]["examination"]
    curve = examination_curve(logits, description["shown_positions"])
    largest = max(curve.values())  # as a propensity is a probability
    write_propensities(args.output, {position: value / largest for position, value in curve.items()})
    log.info("Wrote the propensities of %d positions to %s", len(curve), args.output)


def _make_parser() -> argparse.ArgumentParser:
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
        clicks.add_argument(_flag(key), type=type(default), default=default, help=f"{meaning} (default: {default})")

    bias = commands.add_parser("propensities", help="write a two-tower or DLA model's position bias as CSV")
    bias.add_argument("-r", "--resume", type=local_path, required=True, metavar="CKPT", help="or a run folder")
    bias.add_argument("-o", "--output", type=local_path, required=True, metavar="FILE.csv")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    args = _make_parser().parse_args(argv)
    start_logging(main_process=True)
    if args.command == "simulate":
        simulate(args)
    else:
        propensities(args)
