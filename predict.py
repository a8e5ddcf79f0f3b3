"""Run a checkpoint on texts or on an unlabelled file. Gives one JSON object per input, in order."""

import argparse
import sys
from collections.abc import Sequence

import data_loader as module_data
import model as module_model
from base.plain_loader import as_loader
from parse_config import ConfigParser
from trainer.evaluation import evaluate
from utils.errors import DataError, run_script
from utils.files import to_json, write_lines
from utils.hardware.devices import autocast, prepare_device
from utils.hardware.processes import is_main
from utils.log import log
from utils.publish.spreadsheet import DELIMITERS, write_table
from utils.run.checkpoint import load_weights
from utils.text_files import local_path, locate


def predict(config: ConfigParser, args: argparse.Namespace) -> None:
    assert config.checkpoint
    device, _ = prepare_device(config["n_gpu"])
    loader = as_loader(config.init_input_loader(module_data), config["seed"])
    inputs = args.texts or loader.read_inputs(locate(args.data))
    if not inputs:
        raise DataError(f"{args.data} has no rows.")
    loader = loader.for_inputs(inputs)
    loader.micro_limits = config.settings.micro_limits
    model = config.init_obj("model", module_model)
    load_weights(model, config.checkpoint)

    result = evaluate(model.to(device), loader, device, autocast(device, config.settings.precision), predict=True)

    lines = map(to_json, result.predictions)
    if is_main() and args.output:
        path = local_path(args.output)
        write_table(path, result.predictions) if path.suffix.lower() in DELIMITERS else write_lines(path, lines)
        log.info("Wrote %d predictions to %s", len(result.predictions), args.output)
    elif is_main():
        print(*lines, sep="\n")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="*", metavar="TEXT", help="one input each")
    parser.add_argument("-r", "--resume", required=True, metavar="CKPT", help="a checkpoint, or a run folder")
    parser.add_argument("-d", "--device", metavar="0,1", help="the GPUs that may be used")
    parser.add_argument("-o", "--output", metavar="FILE", help="write JSON Lines here, or a .csv or .tsv table")
    parser.add_argument("--data", metavar="FILE", help="a file of inputs")
    parser.add_argument("--set", action="append", metavar="KEY=VALUE", help="override a config value")
    args = parser.parse_intermixed_args(argv)
    if bool(args.texts) == bool(args.data):
        parser.error("give either texts or --data FILE")
    if args.output and args.data and local_path(args.output).resolve() == local_path(args.data).resolve():
        parser.error("-o would overwrite the --data file")
    if args.output and local_path(args.output).is_dir():
        parser.error(f"-o takes a file, and {args.output} is a folder")
    if args.output and args.output.lower().endswith((".xlsx", ".xls", ".parquet", ".pth")):
        parser.error("-o writes JSON Lines, .csv or .tsv. A spreadsheet opens the last two")
    # An ASCII locale hands other characters over as escaped bytes.
    args.texts = [text.encode(errors="surrogateescape").decode(errors="replace") for text in args.texts]
    with ConfigParser.from_args(args, training=False) as config:
        predict(config, args)


if __name__ == "__main__":
    sys.exit(run_script(main))
