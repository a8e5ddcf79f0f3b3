"""Score a checkpoint on test data (-r), or the model as a config builds it, without training (-c)."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

import data_loader as module_data
import model as module_model
from base.plain_loader import as_loader
from parse_config import ConfigParser
from trainer.evaluation import evaluate
from utils.errors import UserError, run_script
from utils.files import to_json, write_json, write_lines
from utils.hardware.devices import autocast, prepare_device
from utils.hardware.processes import is_main
from utils.log import log
from utils.publish.model_card import file_names, what_was_tested
from utils.publish.report import training_curves, write_report
from utils.run.checkpoint import load_weights
from utils.run.description import warn_about_changed_data
from utils.text_files import local_path, locate


def choose_data(config: ConfigParser, file: str | None) -> tuple[Any, str]:
    """The loader, and what to call its data."""
    loader, name = config.init_test_loader(module_data, file and locate(file)), "test"
    if loader is None:
        loader = config.init_obj("data_loader", module_data)
        loader = loader.split_validation() if hasattr(loader, "split_validation") else None
        if loader is None:
            raise UserError("The config has no test or validation data. Give a labelled file with --data.")
        name = "validation (test.py)"
        log.warning("The config has no test data, so these are scores on the validation data.")
        warn_about_changed_data(loader, config.checkpoint, "Rows that were trained on may now be among those scored.")
    loader = as_loader(loader, config["seed"]).for_evaluation()
    files = loader.fingerprints().get("test") if name == "test" else None
    return loader, file_names(files) if files else name


def test(config: ConfigParser, args: argparse.Namespace) -> None:
    device, _ = prepare_device(config["n_gpu"])
    loader, data = choose_data(config, args.data)
    loader.micro_limits = config.settings.micro_limits
    criterion = config.init_loss(module_model) if "loss" in config else None
    metrics = config.init_metrics(module_model, "metrics", "test_metrics")
    model = config.init_obj("model", module_model)
    if config.checkpoint:
        load_weights(model, config.checkpoint)
        log.info("Testing %s (step %d).", config.resume, config.checkpoint["step"])

    precision = autocast(device, config.settings.precision)
    result = evaluate(model.to(device), loader, device, precision, criterion, metrics, predict=True)

    if args.output:
        folder = local_path(args.output)
    elif config.resume and not config.found.home:
        folder = config.resume.parent / "test"
    else:
        folder = config.save_dir / "test"
        config.run.is_unused = False
    if is_main():
        print(to_json(result.scores, indent=2))
        write_json(folder / "metrics.json", result.scores)
        write_lines(folder / "predictions.jsonl", map(to_json, result.predictions))
        tested = what_was_tested(config.checkpoint or {}, config.config)
        write_json(folder / "tested.json", tested | {"data": data})  # for the model card
        curves = training_curves(config.found.home.path) if config.found.home else []
        sections = [*curves, *getattr(model, "report", list)(), *loader.report(result.predictions)]
        weights = f"Step {tested['step']:,}" if config.checkpoint else "With no training"
        about = f"{weights}, on {len(result.predictions):,} rows. Data: {data}."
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
    with ConfigParser.from_args(args, training=False) as config:
        test(config, args)


if __name__ == "__main__":
    sys.exit(run_script(main))
