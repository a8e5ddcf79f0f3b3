"""Score a checkpoint on test data (-r), or the model as a config builds it, without training (-c)."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import data_loader as module_data
import model as module_model
from base import BaseDataLoader
from base.plain_loader import as_loader
from parse_config import ConfigParser
from trainer.dry_run import try_scoring
from trainer.evaluation import Evaluation, evaluate
from trainer.losses import LossFunction
from trainer.precision import scoring_autocast
from utils.config.weights import load_weights
from utils.errors import UserError, run_script
from utils.files import to_json
from utils.hardware.devices import kernel_settings, prepare_device
from utils.hardware.processes import is_main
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
from utils.publish.sections import Section
from utils.run.checkpoint import with_arrays
from utils.run.description import warn_about_changed_data
from utils.text_files import local_path, locate
from utils.types import JsonObject


def choose_data(config: ConfigParser, file: str | None) -> tuple[BaseDataLoader, str]:
    """The loader of `file`, or else of the test split, or else of the validation split; and what to call its data."""
    loader = config.init_test_loader(module_data, file and locate(file))
    if loader is not None:
        loader = as_loader(loader, config["seed"]).for_evaluation()
        trained_on = (config.checkpoint or {}).get("data_files", {}).get("train", {})
        if file and is_among(loader, trained_on):
            log.warning("This run was trained on %s, so these scores flatter it.", file)
        return loader, file_names(loader.fingerprints().get("test", [])) or "test"

    training_loader = config.init_obj("data_loader", module_data)
    if hasattr(training_loader, "split_validation"):
        loader = training_loader.split_validation()
    if loader is None:
        raise UserError("The config has no test or validation data. Give a labelled file with --data.")
    log.warning("The config has no test data, so these are scores on the validation data.")
    loader = as_loader(loader, config["seed"]).for_evaluation()
    warn_about_changed_data(loader, config.checkpoint, "Only rows that the run held out are scored.")
    return loader, "validation (test.py)"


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
    device, _ = prepare_device(config["n_gpu"])
    loader, data_name = choose_data(config, args.data)
    loader.micro_limits = config.micro_limits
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
        result = evaluate(model, loader, device, precision, loss_fn, metrics, predict=True)

    if is_main():
        sections = [*getattr(model, "report", list)(), *loader.report(result.predictions)]
        for place, index in enumerate(result.examples):
            result.predictions[place] = with_other_columns(result.predictions[place], loader.other_columns(index))
        tested = what_was_tested(config.checkpoint or {}, config.config)
        tested |= {"data": data_name, "sha256": digests_of(loader)}
        if not args.output:
            move_other_results_aside(folder, json.loads(to_json(tested)))
        write_results(folder, config, result, tested, sections)
        print(to_json(result.scores, indent=2))


def digests_of(loader: BaseDataLoader) -> list[str]:
    return [digest for files in loader.fingerprints().values() for digest in files.values()]


def check_results_folder(folder: Path, config: ConfigParser, loader: BaseDataLoader, data: str | None) -> None:
    inputs = [Path(name) for files in loader.fingerprints().values() for name in files]
    if data:
        inputs.append(local_path(data))
    for name in TEST_RESULTS:
        check_is_none_of(folder / name, inputs, "the data that is being tested")
        check_spares_run(folder / name, config.found, config.config)


def write_results(
    folder: Path, config: ConfigParser, result: Evaluation, tested: JsonObject, sections: list[Section]
) -> None:
    write_output_lines(folder / "metrics.json", [to_json(result.scores, indent=2)])
    write_output_lines(folder / "predictions.jsonl", map(to_json, result.predictions))
    write_output_lines(folder / "tested.json", [to_json(tested, indent=2)])  # for the model card

    if run_dir := config.found.run_dir:
        sections = [*training_curves(run_dir.path), *sections]
    weights = "With no training"
    if config.checkpoint:
        weights = f"Step {tested['step']:,}"
    about = f"{weights}, on {len(result.predictions):,} rows. Data: {tested['data']}."
    write_report(folder / "report.html", config["name"], about, result.scores, sections)
    log.info("Wrote metrics.json, predictions.jsonl and report.html to %s", folder)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-r", "--resume", metavar="CKPT", help="a checkpoint, or a run folder for its best one")
    parser.add_argument("-c", "--config", help="a JSON config")
    parser.add_argument("-d", "--device", metavar="0,1", help="the GPUs that may be used")
    parser.add_argument("-o", "--output", metavar="DIR", help="where results go (default: test/ in the run folder)")
    parser.add_argument("--data", metavar="FILE", help="a labelled file, in place of the config's test data")
    parser.add_argument("--set", action="append", metavar="KEY=VALUE", help="override a config value")
    args = parser.parse_args(argv)
    if args.output and local_path(args.output).is_file():
        parser.error(f"-o takes a folder, and {args.output} is a file")
    with isolated(), ConfigParser.from_args(args, training=False) as config:
        test(config, args)


if __name__ == "__main__":
    sys.exit(run_script(main))
