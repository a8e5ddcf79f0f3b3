"""Write a checkpoint as a folder that others can load, with a model card, and perhaps upload it to the Hub."""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import data_loader as module_data
import model as module_model
from base import BaseModel
from parse_config import ConfigParser
from trainer.calibration import calibrate
from utils import shell
from utils.config.lookup import Definition
from utils.config.weights import load_weights
from utils.errors import UserError, run_script
from utils.files import is_free, new_folder
from utils.hardware.processes import run_on_rank_zero
from utils.isolation import isolated
from utils.log import log
from utils.publish import hub
from utils.publish.model_card import model_card
from utils.run.calibration import load_calibration
from utils.text_files import local_path


def write_export(config: ConfigParser, output: Path, name: str, adapter: bool = False) -> None:
    """The model, its tokenizer and its card. `name` is what the card tells readers to load."""
    checkpoint = config.checkpoint
    assert checkpoint
    loader = config.init_input_loader(module_data)
    model = config.init_obj("model", module_model)
    load_weights(model, checkpoint)
    calibration = load_calibration(config.found)
    calibrate(model, calibration)
    with new_folder(output) as folder:
        code = None  # for the card, in place of the loader's
        if not adapter:
            export_model = getattr(type(model), "export", BaseModel.export)  # a plain nn.Module has none
            export_model(model, folder, config.model_arguments)
        elif hasattr(model, "export_adapter"):
            code = model.export_adapter(folder)
        else:
            raise UserError("--adapter is for a run with model.args.lora.")
        tokenizer = getattr(loader, "tokenizer", None)
        if tokenizer is not None and hasattr(tokenizer, "save_pretrained"):
            tokenizer.save_pretrained(folder)
        card = model_card(checkpoint, config.config, config.test_dir, name, model, loader, calibration, code)
        (folder / "README.md").write_text(card, encoding="utf-8", errors="replace")


def export(config: ConfigParser, args: argparse.Namespace) -> None:
    adapter = getattr(args, "adapter", False)

    def write_and_push() -> None:
        assert config.checkpoint
        with tempfile.TemporaryDirectory() as scratch:
            output = local_path(args.output or f"{scratch}/model")
            write_export(config, output, args.push or output.resolve().name, adapter)
            message = f"Exported {config.resume} (step {config.checkpoint['step']})"
            if args.output:
                message += f" to {output}"
            log.info("%s.", message)
            if args.push:
                changes = [f"--set={change}" for change in args.set or []]
                if adapter:
                    changes.append("--adapter")
                retry = shell.join(["python", "export.py", "-r", args.resume, *changes, "--push", args.push])
                hub.push(output, args.push, args.public, retry)

    run_on_rank_zero(write_and_push)


def push_to_hub(checkpoint: Path, repo: str, public: bool, extra: Sequence[Definition]) -> None:
    """For trainer.push_to_hub: export.py -r `checkpoint` --push `repo`."""
    args = argparse.Namespace(resume=str(checkpoint), output=None, push=repo, public=public, set=None)
    with ConfigParser(None, checkpoint, training=False, extra=extra) as config:
        export(config, args)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "-r", "--resume", required=True, metavar="CKPT", help="a checkpoint, or a run folder for its best"
    )
    parser.add_argument("-o", "--output", metavar="DIR", help="a new or empty folder")
    parser.add_argument("--adapter", action="store_true", help="for a LoRA run: only the adapter, and not merged")
    parser.add_argument("--push", metavar="OWNER/NAME", help="upload to this Hugging Face repository, made private")
    parser.add_argument("--public", action="store_true", help="let --push publish the model")
    parser.add_argument("--set", action="append", metavar="KEY=VALUE", help="override a config value")
    args = parser.parse_args(argv)
    if args.public and not args.push:
        parser.error("--public needs --push")
    if not args.output and not args.push:
        parser.error("give -o DIR, --push OWNER/NAME, or both")
    if args.output and not is_free(local_path(args.output)):
        parser.error(f"{args.output} already holds something. Give -o a new or empty folder")
    if args.push:
        hub.check_can_push(args.push, "--push")
    with isolated(), ConfigParser.from_args(args, training=False) as config:
        export(config, args)


if __name__ == "__main__":
    sys.exit(run_script(main))
