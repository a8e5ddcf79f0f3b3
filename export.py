"""Write a checkpoint as a folder that others can load, with a model card, and perhaps upload it to the Hub."""

import argparse
import shlex
import sys
import tempfile
from collections.abc import Sequence

import data_loader as module_data
import model as module_model
from base import BaseModel
from parse_config import ConfigParser
from utils.errors import run_script
from utils.files import is_free, new_folder
from utils.hardware.processes import on_main
from utils.log import log
from utils.publish import hub
from utils.publish.model_card import model_card
from utils.run.checkpoint import load_weights
from utils.text_files import local_path


def export(config: ConfigParser, args: argparse.Namespace) -> None:
    checkpoint = config.checkpoint
    assert checkpoint and config.resume
    loader = config.init_input_loader(module_data)
    model = config.init_obj("model", module_model)
    load_weights(model, checkpoint)
    tested = (config.found.home.path if config.found.home else config.resume.parent) / "test"

    def write() -> None:
        with tempfile.TemporaryDirectory() as scratch:
            output = local_path(args.output or f"{scratch}/model")
            with new_folder(output) as folder:
                getattr(type(model), "export", BaseModel.export)(model, folder, config.model_arguments)
                if hasattr(getattr(loader, "tokenizer", None), "save_pretrained"):
                    loader.tokenizer.save_pretrained(folder)
                card = model_card(checkpoint, config.config, tested, args.push or output.resolve().name, model, loader)
                (folder / "README.md").write_text(card, encoding="utf-8", errors="replace")
            log.info("Exported %s (step %d)%s.", config.resume, checkpoint["step"], f" to {output}" * bool(args.output))
            if args.push:
                changes = [f"--set={change}" for change in args.set or []]
                retry = shlex.join(["python", "export.py", "-r", args.resume, *changes, "--push", args.push])
                hub.push(output, args.push, args.public, retry)

    on_main(write)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "-r", "--resume", required=True, metavar="CKPT", help="a checkpoint, or a run folder for its best"
    )
    parser.add_argument("-o", "--output", metavar="DIR", help="a new or empty folder")
    parser.add_argument("--push", metavar="OWNER/NAME", help="upload to this Hugging Face repository, made private")
    parser.add_argument("--public", action="store_true", help="let --push publish the model")
    parser.add_argument("--set", action="append", metavar="KEY=VALUE", help="override a config value")
    args = parser.parse_args(argv)
    if not args.push and (args.public or not args.output):
        parser.error("--public needs --push" if args.public else "give -o DIR, --push OWNER/NAME, or both")
    if args.output and not is_free(local_path(args.output)):
        parser.error(f"{args.output} already holds something. Give -o a new or empty folder")
    if args.push:
        hub.check_can_push(args.push, "--push")
    with ConfigParser.from_args(args, training=False) as config:
        export(config, args)


if __name__ == "__main__":
    sys.exit(run_script(main))
