"""Run a checkpoint on texts or on an unlabelled file. Gives one JSON object per input, in order."""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import data_loader as module_data
import model as module_model
from base.base_data_loader import BaseDataLoader
from base.base_model import model_hook
from base.evaluation import Evaluator
from base.inference import Inference
from data_loader.memory import is_table, json_lines
from data_loader.sources import find_files
from parse_config import ConfigParser
from utils.config.command_line import Option, with_options
from utils.config.lookup import Definition
from utils.errors import DataError, UserError, run_script, shorten
from utils.files import to_json
from utils.hardware.devices import prepare_device
from utils.hardware.processes import is_main
from utils.hardware.tuning import tune_process
from utils.isolation import isolated
from utils.log import log
from utils.options import has_option, load_option
from utils.publish.outputs import check_spares_run
from utils.publish.predictions import check_can_write, with_other_columns, write_predictions
from utils.text.files import local_path, locate
from utils.text.pipes import as_file, is_piped
from utils.types import Json, JsonObject

# Flags that are short for --set TARGET=VALUE.
OPTIONS = [
    Option(["--top-k"], int, "data_loader.args.top_k"),  # give only so many of the likeliest labels or tokens
    Option(["--num-return-sequences"], int, "model.args.generation.num_return_sequences"),
]


class Predictor:
    """A checkpoint that is ready to predict. `model` is in eval mode, and `tokenizer` is None if there is none."""

    def __init__(self, config: ConfigParser) -> None:
        self.device, _ = prepare_device(config["n_gpu"])
        self.loader = config.init_input_loader(module_data)
        self.inference = Inference(config, module_model, self.device)
        self.model = self.inference.model
        self.tokenizer = self.loader.tokenizer or model_hook(self.model, "tokenizer")

    def predict(self, texts: Json) -> list[JsonObject]:
        """Return the rows that predict.py gives for these texts, or for a table with the run's columns."""
        if is_table(texts):
            with tempfile.TemporaryDirectory() as folder:
                (file := Path(folder, "table.jsonl")).write_bytes(json_lines(texts))
                return self.predict_file(file)
        if isinstance(texts, str):
            texts = [texts]
        inputs = list(texts)
        for text in inputs:
            if self.tokenizer and not isinstance(text, self.loader.input_types):
                raise DataError(
                    f"predict takes strings, not {shorten(repr(text))}. "
                    "List the texts of a pair one after the other, or use predict_file."
                )
        if not inputs:
            return []
        return list(map(_as_json, self._run(inputs)))

    def predict_file(self, path: str | Path) -> list[JsonObject]:
        """The rows that predict.py --data gives."""
        return list(self.stream_file(path))

    def stream_file(self, path: str | Path) -> Iterator[JsonObject]:
        """The same rows, with only a few thousand in memory at a time. "-" is the standard input."""
        return map(_as_json, self.rows_of(path))

    def rows_of(self, path: str | Path) -> Iterator[JsonObject]:
        with as_file(str(path), self.loader.input_columns()) as file:
            yield from self.loader.in_input_order(self._run_on_file(locate(file)))

    def converse(self) -> None:
        """Hold a conversation at the terminal, if the loader knows how."""
        if type(self.loader).converse is BaseDataLoader.converse:
            raise UserError("Give either texts or --data FILE.")
        with self.inference.evaluator(self.loader.for_inputs(["Hello"])) as evaluator, evaluator.autocast:
            self.loader.converse(self.model, self.device)

    def _run_on_file(self, path: str) -> Iterator[JsonObject]:
        stream = self.loader.stream_inputs(path)
        parts = load_option("fast_paths").in_parts(self.loader, stream) if has_option("fast_paths") else [list(stream)]
        inputs = ()
        for part in filter(None, parts):
            inputs, others = zip(*part, strict=True)
            rows = self._run(list(inputs))
            yield from map(with_other_columns, rows, others) if len(rows) == len(part) else rows
        if not inputs:
            raise DataError(f"{path} has no rows.")

    def _run(self, inputs: Sequence[object]) -> list[JsonObject]:
        with isolated(), self.inference.evaluator(self.loader.for_inputs(inputs)) as evaluator:
            run = load_option("fast_paths").run_predictions if has_option("fast_paths") else Evaluator.run
            return run(evaluator).predictions


def _as_json(row: JsonObject) -> JsonObject:
    return json.loads(to_json(row))


def load(
    path: str | Path, changes: Mapping[str, object] | None = None, *, extra: Sequence[Definition] = ()
) -> Predictor:
    """A checkpoint, or a run folder's best one. `extra` lists a model or loader class from outside the project."""
    with isolated():
        config = ConfigParser(None, path, changes, training=False, extra=extra)
        config.log_destination.verbosity = 0
        return Predictor(config)


def check_output(config: ConfigParser, output: Path, data: str | None) -> None:
    check_can_write(output)
    files = find_files(None, locate(data)) if data and data != "-" else []
    in_folders = [file for folder in files for file in folder.glob("**/*")]
    check_spares_run(output, config.source, config.config, files + in_folders)


def predict(config: ConfigParser, args: argparse.Namespace) -> None:
    if args.output:
        check_output(config, local_path(args.output), args.data)
    predictor = Predictor(config)
    if not args.texts and not args.data:
        predictor.converse()
        return
    rows: Iterable[JsonObject]
    if args.texts:
        rows = predictor.predict(args.texts)
    else:
        if has_option("fast_paths"):
            load_option("fast_paths").freeze_for_prediction(predictor.model, config.settings)
        rows = predictor.rows_of(args.data)

    if args.output and is_main():
        count = write_predictions(local_path(args.output), rows)
        log.info("Wrote %d predictions to %s", count, args.output)
        return
    for row in rows:  # every process goes through them, as each does its share
        if is_main():
            print(to_json(row))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="*", metavar="TEXT", help="one input each")
    parser.add_argument("-r", "--resume", required=True, metavar="CKPT", help="a checkpoint, or a run folder")
    parser.add_argument("-d", "--device", metavar="0,1", help="the GPUs that may be used")
    parser.add_argument("-o", "--output", metavar="FILE", help="write JSON Lines, .csv, .tsv, .parquet or .xlsx here")
    parser.add_argument("--data", metavar="FILE", help="a file of inputs, or - for the standard input")
    parser.add_argument("--set", action="append", metavar="KEY=VALUE", help="override a config value")
    args = with_options(parser, OPTIONS).parse_intermixed_args(argv)
    if not args.texts and not args.data and is_piped():
        args.data = "-"
    may_converse = not args.texts and not args.output and sys.stdin is not None and sys.stdin.isatty()
    if bool(args.texts) == bool(args.data) and not may_converse:
        parser.error("give either texts or --data FILE")
    if args.output and local_path(args.output).is_dir():
        parser.error(f"-o takes a file, and {args.output} is a folder")
    # An ASCII locale hands other characters over as escaped bytes.
    args.texts = [text.encode(errors="surrogateescape").decode(errors="replace") for text in args.texts]
    with isolated(), ConfigParser.from_args(args, OPTIONS, training=False) as config:
        tune_process(config["n_gpu"])  # for speed: mainly its memory allocator
        predict(config, args)


if __name__ == "__main__":
    sys.exit(run_script(main))
