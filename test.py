"""Score a checkpoint on test data (-r), or the model as a config builds it, without training (-c)."""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import replace

import torch

import data_loader as module_data
import model as module_model
from base.base_data_loader import BaseDataLoader, files_of, held_out_part
from base.base_model import model_hook
from base.inference import Inference, all_predictions, seen_keys, validation_loader
from base.step.losses import LossFunction
from parse_config import ConfigParser
from utils.errors import UserError, run_script
from utils.files import to_json
from utils.hardware.devices import prepare_device
from utils.hardware.processes import is_main
from utils.hardware.tuning import tune_process
from utils.isolation import isolated
from utils.log import log
from utils.options import has_option, load_option
from utils.publish.model_card import file_names, what_was_tested
from utils.publish.outputs import (
    TEST_RESULTS,
    check_spares_run,
    move_other_results_aside,
    write_output_lines,
)
from utils.publish.report import write_report
from utils.run.checkpoint import from_serializable
from utils.text.files import local_path, locate

VALIDATION = "validation (test.py)"  # what the data is called when there is no test split


def choose_data(config: ConfigParser, file: str | None) -> tuple[BaseDataLoader, str]:
    """Return the loader of `file`, or else of the test split, or else of the validation split, and its data's name."""
    loader = config.init_test_loader(module_data, file and locate(file))
    if loader is not None:
        return loader.for_evaluation(), file_names(loader.fingerprints().get("test", [])) or "test"

    loader = validation_loader(config, module_data)
    if loader is None:
        raise UserError("The config has no test or validation data. Give a labelled file with --data.")
    log.info("The config has no test data, so these are scores on the validation data.")
    return loader, VALIDATION


def build_loss(config: ConfigParser, device: torch.device) -> LossFunction | None:
    """With what it learnt in training, unless --set names another."""
    if "loss" not in config:
        return None
    loss_fn = LossFunction(config.init_loss(module_model))
    if config.stored.get("loss") and config.stored["config"].get("loss") == config["loss"]:
        loss_fn.load_state_dict(from_serializable(config.stored["loss"]))
    loss_fn.module.to(device)
    return loss_fn


def test(config: ConfigParser, args: argparse.Namespace) -> None:
    # Intervals, scores by column and --fit are an option's.
    statistics = None
    if has_option("statistics") or args.by or args.fit or args.resamples:
        statistics = load_option("statistics", "--by, --fit or --resamples").Statistics(args)

    device, _ = prepare_device(config["n_gpu"])
    whole, data_name = choose_data(config, args.data)
    loader = held_out_part(whole, seen_keys(config, module_data), "test")
    folder = local_path(args.output or config.test_dir)
    for name in TEST_RESULTS:
        check_spares_run(folder / name, config.source, config.config, map(local_path, files_of(loader)))

    loss_fn = build_loss(config, device)
    metrics = config.init_metrics(module_model, "metrics", "test_metrics")
    inference = Inference(config, module_model, device, calibrated=not args.fit)
    if config.checkpoint:
        log.info("Testing %s (step %d).", config.resume, config.checkpoint["step"])
    elif problem := model_hook(inference.model, "head_problem"):
        raise UserError(f"{problem}, so it cannot be scored without training. Give data with the labels that it has.")

    with inference.evaluator(loader) as evaluator:
        evaluator = replace(evaluator, loss_fn=loss_fn, metrics=metrics)
        if statistics:
            result = statistics.evaluate(inference, evaluator, module_data, is_validation=data_name == VALIDATION)
        else:
            result = evaluator.run()
        predictions = all_predictions(result, evaluator, whole)
    if not is_main():
        return

    # What was tested, for the model card.
    tested = what_was_tested(config.stored, config.config, inference.calibration)
    tested |= {"data": data_name, "sha256": list(files_of(loader).values()), "loss": config["loss"]}
    if not args.output:
        move_other_results_aside(folder, json.loads(to_json(tested)))
    write_output_lines(folder / "tested.json", [to_json(tested, indent=2)])
    write_output_lines(folder / "metrics.json", [to_json(result.scores, indent=2)])
    write_output_lines(folder / "predictions.jsonl", map(to_json, predictions))

    sections = [
        *model_hook(inference.model, "report")(),
        *loader.report(all_predictions(result, evaluator, evaluator.loader)),
    ]
    intervals = None
    if statistics:
        intervals, sections = statistics.write(folder, config.source, sections)
    about = f"Step {tested['step']:,}" if config.checkpoint else "With no training"
    about += f", on {len(result.predictions):,} rows. Data: {data_name}."
    if inference.calibration:
        about += f" {inference.calibration.sentence()}"
    write_report(folder / "report.html", config["name"], about, result.scores, sections, intervals)

    log.info("Wrote metrics.json, predictions.jsonl and report.html to %s", folder)
    print(to_json(result.scores, indent=2))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-r", "--resume", metavar="CKPT", help="a checkpoint, or a run folder for its best one")
    parser.add_argument("-c", "--config", help="a JSON config")
    parser.add_argument("-d", "--device", metavar="0,1", help="the GPUs that may be used")
    parser.add_argument("-o", "--output", metavar="DIR", help="where results go (default: test/ in the run folder)")
    parser.add_argument("--data", metavar="FILE", help="a labelled file, in place of the config's test data")
    parser.add_argument("--set", action="append", metavar="KEY=VALUE", help="override a config value")
    parser.add_argument("--by", action="append", metavar="COLUMN", help="also score each value of this column")
    parser.add_argument("--resamples", type=int, metavar="N", help="for the intervals (1000; 0 for none)")
    parser.add_argument("--fit", action="extend", nargs="+", help="fit temperature, thresholds or none, for good")
    parser.add_argument("--no-baselines", action="store_true", help="skip them and the search for label errors")
    args = parser.parse_args(argv)
    if args.output and local_path(args.output).is_file():
        parser.error(f"-o takes a folder, and {args.output} is a file")
    with isolated(), ConfigParser.from_args(args, training=False) as config:
        tune_process(config["n_gpu"])  # for speed: mainly its memory allocator
        test(config, args)


if __name__ == "__main__":
    sys.exit(run_script(main))
