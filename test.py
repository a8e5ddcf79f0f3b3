"""Score a checkpoint on test data (-r), or the model as a config builds it, without training (-c)."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import torch
from torch import nn

import data_loader as module_data
import model as module_model
from base import BaseDataLoader
from base.plain_loader import as_loader
from parse_config import ConfigParser
from trainer.calibration import calibrate, fit_and_calibrate
from trainer.dry_run import try_scoring
from trainer.evaluation import Evaluation, evaluate
from trainer.intervals import RESAMPLES, bootstrap, scores_by_value
from trainer.losses import LossFunction
from trainer.precision import scoring_autocast
from trainer.tested_rows import check_columns, column_values, digests_of, rows_digest
from utils.config.weights import load_weights
from utils.errors import UserError, run_script
from utils.files import to_json
from utils.hardware.devices import kernel_settings, prepare_device
from utils.hardware.processes import is_main, run_on_rank_zero
from utils.hardware.tuning import tune_process
from utils.isolation import isolated
from utils.log import log
from utils.publish.model_card import file_names, what_was_tested
from utils.publish.outputs import (
    TEST_RESULTS,
    check_is_none_of,
    check_spares_run,
    move_other_results_aside,
    write_output_lines,
)
from utils.publish.predictions import with_other_columns
from utils.publish.report import training_curves, write_report
from utils.publish.scores import Scores
from utils.publish.sections import Section
from utils.publish.terminal import as_text
from utils.run.calibration import Calibration, load_calibration, save_calibration
from utils.run.checkpoint import with_arrays
from utils.run.description import warn_about_changed_data
from utils.text_files import local_path, locate
from utils.types import JsonObject

VALIDATION = "validation (test.py)"  # what the data is called when there is no test split
# Of the flags that a caller of test() may leave out.
DEFAULTS: JsonObject = {"by": [], "fit": None, "resamples": RESAMPLES}


def choose_data(config: ConfigParser, file: str | None) -> tuple[BaseDataLoader, str]:
    """The loader of `file`, or else of the test split, or else of the validation split; and what to call its data."""
    loader = config.init_test_loader(module_data, file and locate(file))
    if loader is not None:
        loader = as_loader(loader, config["seed"]).for_evaluation()
        trained_on = (config.checkpoint or {}).get("data_files", {}).get("train", {})
        if file and is_among(loader, trained_on):
            log.warning("This run was trained on %s, so these scores flatter it.", file)
        return loader, file_names(loader.fingerprints().get("test", [])) or "test"

    loader = validation_loader(config)
    if loader is None:
        raise UserError("The config has no test or validation data. Give a labelled file with --data.")
    log.warning("The config has no test data, so these are scores on the validation data.")
    return loader, VALIDATION


def validation_loader(config: ConfigParser) -> BaseDataLoader | None:
    training_loader = config.init_obj("data_loader", module_data)
    loader = getattr(training_loader, "split_validation", lambda: None)()
    if loader is None:
        return None
    loader = as_loader(loader, config["seed"]).for_evaluation()
    warn_about_changed_data(loader, config.checkpoint, "Only rows that the run held out are scored.")
    return loader


def is_among(loader: BaseDataLoader, files: dict[str, str]) -> bool:
    """Whether it scores the whole of one of `files`, known by its sha256 or, if it has been edited, by its path."""
    if hasattr(loader, "holds_other_splits") and loader.holds_other_splits():
        return False
    paths = {Path(name).resolve() for name in files}
    tested = [file for split in loader.fingerprints().values() for file in split.items()]
    return any(digest in files.values() or Path(name).resolve() in paths for name, digest in tested)


def build_loss(config: ConfigParser) -> LossFunction | None:
    """With what it learnt in training, unless --set names another."""
    if "loss" not in config:
        return None
    loss_fn = LossFunction(config.init_loss(module_model))
    if config.checkpoint and config.checkpoint["config"].get("loss") == config["loss"]:
        loss_fn.load_state_dict(with_arrays(config.checkpoint.get("loss") or loss_fn.state_dict()))
    return loss_fn


def test(config: ConfigParser, args: argparse.Namespace) -> None:
    args = argparse.Namespace(**DEFAULTS | vars(args))
    device, _ = prepare_device(config["n_gpu"])
    loader, data_name = choose_data(config, args.data)
    loader.micro_limits = config.micro_limits_on(device.type)
    folder = local_path(args.output or config.test_dir)
    check_results_folder(folder, config, loader, args.data)
    loss_fn = build_loss(config)
    metrics = config.init_metrics(module_model, "metrics", "test_metrics")
    model = config.init_obj("model", module_model)
    if config.checkpoint:
        load_weights(model, config.checkpoint)
        log.info("Testing %s (step %d).", config.resume, config.checkpoint["step"])
    if loss_fn:
        loss_fn.module.to(device)

    precision = scoring_autocast(model.to(device), loader, device, config.settings.precision, config.left_fp16)
    with kernel_settings(precision, config.settings.deterministic):
        try_scoring(model, loader, device, precision, loss_fn, metrics)
        if args.by:
            sample = evaluate(model, loader, device, precision, predict=True, max_batches=1)
            check_columns(args.by, loader, sample, config.config)
        calibration = choose_calibration(config, args.fit, model, device, precision)
        rescore: Literal["sample", "all"] | None = None
        if args.by:
            rescore = "all"
        elif args.resamples:
            rescore = "sample"
        result = evaluate(model, loader, device, precision, loss_fn, metrics, predict=True, rescore=rescore)
    if not is_main():
        return

    scores = Scores(result.scores, loader.n_samples, rows_digest(loader, config.config, data_name == VALIDATION))
    if calibration and calibration.fitted_on == scores.rows:
        log.warning("These are the rows on which %s had been fitted, so the scores flatter the model.", calibration)
    add_details(scores, result, loader, config, args)
    sections = [*getattr(model, "report", list)(), *loader.report(result.predictions), *scores.column_tables()]
    add_other_columns(result, loader)
    tested = what_was_tested(config.checkpoint or {}, config.config, calibration)
    tested |= {"data": data_name, "sha256": digests_of(loader), "loss": config["loss"]}
    if not args.output:
        move_other_results_aside(folder, json.loads(to_json(tested)))
    write_results(folder, config, scores, result.predictions, tested, sections)
    print(to_json(result.scores, indent=2))


def choose_calibration(
    config: ConfigParser, fit: list[str] | None, model: nn.Module, device: torch.device, precision: torch.autocast
) -> Calibration | None:
    """Give the model what --fit asks for, or else what was fitted before."""
    calibration = None
    if not fit:
        calibration = load_calibration(config.found)
        calibrate(model, calibration)
        return calibration
    if fit != ["none"]:
        loader = validation_loader(config)
        if loader is None:
            raise UserError("--fit needs validation data, and this run has none.")
        loader.micro_limits = config.micro_limits_on(device.type)
        calibration = fit_and_calibrate(model, loader, device, precision, fit)
        calibration.fitted_on = rows_digest(loader, config.config, is_validation=True)
    run_on_rank_zero(lambda: save_calibration(config.found, calibration))
    return calibration


def add_details(
    scores: Scores, result: Evaluation, loader: BaseDataLoader, config: ConfigParser, args: argparse.Namespace
) -> None:
    """The intervals and the scores by column, which are also shown."""
    if args.resamples and scores.examples > 1:  # every resample of one example is the same
        scores.resamples = bootstrap(result.scores, result.rescorers, scores.examples, args.resamples)
        log.info("%s", as_text(scores.interval_table()))
    for column in args.by:
        values = column_values(column, loader, result, config.config)
        scores.by_column[column] = scores_by_value(column, values, result.rescorers)
    for table in scores.column_tables():
        log.info("%s", as_text(table))


def add_other_columns(result: Evaluation, loader: BaseDataLoader) -> None:
    for place, index in enumerate(result.examples):
        result.predictions[place] = with_other_columns(result.predictions[place], loader.other_columns(index))


def validation_predictions(config: ConfigParser) -> list[JsonObject]:
    """For sweep.py, which keeps those of each fold."""
    device, _ = prepare_device(config["n_gpu"])
    loader = validation_loader(config)
    assert loader is not None and config.checkpoint
    loader.micro_limits = config.micro_limits_on(device.type)
    model = config.init_obj("model", module_model)
    load_weights(model, config.checkpoint)
    precision = scoring_autocast(model.to(device), loader, device, config.settings.precision, config.left_fp16)
    with kernel_settings(precision, config.settings.deterministic):
        result = evaluate(model, loader, device, precision, predict=True)
    add_other_columns(result, loader)
    return result.predictions


def check_results_folder(folder: Path, config: ConfigParser, loader: BaseDataLoader, data: str | None) -> None:
    inputs = [Path(name) for files in loader.fingerprints().values() for name in files]
    if data:
        inputs.append(local_path(data))
    for name in TEST_RESULTS:
        check_is_none_of(folder / name, inputs, "the data that is being tested")
        check_spares_run(folder / name, config.found, config.config)


def write_results(
    folder: Path,
    config: ConfigParser,
    scores: Scores,
    predictions: list[JsonObject],
    tested: JsonObject,
    sections: list[Section],
) -> None:
    scores.write(folder)
    write_output_lines(folder / "predictions.jsonl", map(to_json, predictions))
    write_output_lines(folder / "tested.json", [to_json(tested, indent=2)])  # for the model card

    if run_dir := config.found.run_dir:
        sections = [*training_curves(run_dir.path), *sections]
    weights = "With no training"
    if config.checkpoint:
        weights = f"Step {tested['step']:,}"
    about = f"{weights}, on {len(predictions):,} rows. Data: {tested['data']}."
    if "calibration" in tested:
        about += f" With {Calibration(**tested['calibration'])}, fitted on validation data."
    write_report(folder / "report.html", config["name"], about, scores.values, sections, scores.intervals())
    log.info("Wrote metrics.json, predictions.jsonl and report.html to %s", folder)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-r", "--resume", metavar="CKPT", help="a checkpoint, or a run folder for its best one")
    parser.add_argument("-c", "--config", help="a JSON config")
    parser.add_argument("-d", "--device", metavar="0,1", help="the GPUs that may be used")
    parser.add_argument("-o", "--output", metavar="DIR", help="where results go (default: test/ in the run folder)")
    parser.add_argument("--data", metavar="FILE", help="a labelled file, in place of the config's test data")
    parser.add_argument("--set", action="append", metavar="KEY=VALUE", help="override a config value")
    parser.add_argument("--by", action="append", metavar="COLUMN", help="also score each value of this column")
    parser.add_argument("--resamples", type=int, metavar="N", help=f"for the intervals ({RESAMPLES}; 0 for none)")
    parser.add_argument(
        "--fit",
        action="extend",
        nargs="+",
        choices=["temperature", "thresholds", "none"],
        help="fit these on the validation data, for this test, predict.py and export.py",
    )
    parser.set_defaults(**DEFAULTS)
    args = parser.parse_args(argv)
    if args.resamples and args.resamples < 100:
        parser.error("--resamples takes 100 or more, or 0 for no intervals")
    if args.fit and not args.resume:
        parser.error("--fit needs a checkpoint: give -r")
    if args.fit and "none" in args.fit and len(args.fit) > 1:
        parser.error("--fit none cannot go with temperature or thresholds")
    if args.output and local_path(args.output).is_file():
        parser.error(f"-o takes a folder, and {args.output} is a file")
    with isolated(), ConfigParser.from_args(args, training=False) as config:
        tune_process(config["n_gpu"])  # for speed: mainly its memory allocator
        test(config, args)


if __name__ == "__main__":
    sys.exit(run_script(main))
