"""Write a checkpoint as a folder that others can load, with a model card, and perhaps upload it to the Hub."""

import argparse
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

import data_loader as module_data
import model as module_model
from base.base_model import model_hook
from base.inference import Inference, write_model
from parse_config import ConfigParser
from utils.config.lookup import Definition
from utils.errors import run_script
from utils.files import is_free, new_folder
from utils.hardware.processes import run_on_rank_zero
from utils.isolation import isolated
from utils.log import log
from utils.options import has_option, load_option
from utils.publish.model_card import model_card
from utils.stored_tokenizer import is_savable
from utils.text.files import local_path


def write_export(config: ConfigParser, output: Path, name: str, args: argparse.Namespace) -> None:
    """Write the model, its tokenizer and its card. `name` is what the card tells readers to load."""
    loader = config.init_input_loader(module_data)
    if has_option("lazy_weights") and not args.onnx:
        config.wants_lazy_weights = load_option("lazy_weights").suits_export(config, module_model)
    inference = Inference(config, module_model, torch.device("cpu"))
    model = inference.model
    if args.onnx:
        load_option("onnx", "--onnx").check_model(inference)

    model_hook(model, "prepare_export")()
    with new_folder(output) as folder:
        dtype = "float32"
        metadata = model_hook(model, "card_metadata")()
        if args.adapter:
            code = load_option("lora", "--adapter").export_adapter(model, folder)
            metadata["library_name"] = "peft"
        else:
            write = load_option("lazy_weights").write_model if config.wants_lazy_weights else write_model
            dtype = write(inference, folder, args.dtype)
            code = "" if model_hook(model, "export_needs_its_class") else loader.usage(model)
        if is_savable(loader.tokenizer):
            # So that truncation=True truncates where training did. A generator's `lengths` are no limit of its model.
            description = loader.describe()
            if (limit := description.get("max_length")) and "lengths" not in description:
                loader.tokenizer.model_max_length = limit
            loader.tokenizer.save_pretrained(folder)

        settings = {key: getattr(loader, key, None) for key in ("batch_size", *loader.decides)}
        card = model_card(
            config.stored, config.config, config.test_dir, inference.calibration, metadata, settings, name, code
        )
        if dtype != "float32":
            card += f"\nThe weights here are rounded to {dtype}. The scores are from before that.\n"
        if args.onnx:
            card += load_option("onnx").add_to_export(inference, loader, folder, name, args.int8)
        (folder / "README.md").write_text(card, encoding="utf-8", errors="replace")
        for file in folder.glob("*.safetensors"):  # which only their owner could read
            shutil.copymode(folder / "README.md", file)


def export(config: ConfigParser, args: argparse.Namespace) -> None:
    def write(output: Path) -> None:
        write_export(config, output, args.push or output.resolve().name, args)
        log.info("Exported %s (step %d) to %s.", config.resume, config.stored["step"], args.output or "upload")

    if args.push:
        run_on_rank_zero(lambda: load_option("hub", "--push").push_export(write, args))
    else:
        run_on_rank_zero(lambda: write(local_path(args.output)))


def main(argv: Sequence[str] | None = None, extra: Sequence[Definition] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "-r", "--resume", required=True, metavar="CKPT", help="a checkpoint, or a run folder for its best"
    )
    parser.add_argument("-o", "--output", metavar="DIR", help="a new or empty folder")
    parser.add_argument("--adapter", action="store_true", help="for a LoRA run: only the adapter, and not merged")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="of the weights")
    parser.add_argument("--onnx", action="store_true", help="also write onnx/model.onnx")
    parser.add_argument("--int8", action="store_true", help="with --onnx: and onnx/model_int8.onnx, which is faster")
    parser.add_argument("--push", metavar="OWNER/NAME", help="upload to this Hugging Face repository, made private")
    parser.add_argument("--public", action="store_true", help="let --push publish the model")
    parser.add_argument("--set", action="append", metavar="KEY=VALUE", help="override a config value")
    args = parser.parse_args(argv)
    if args.int8 and not args.onnx:
        parser.error("--int8 needs --onnx")
    if args.adapter + args.onnx + (args.dtype not in (None, "float32")) > 1:
        parser.error("give only one of --adapter, --onnx and --dtype")
    if args.public and not args.push:
        parser.error("--public needs --push")
    if not args.output and not args.push:
        parser.error("give -o DIR, --push OWNER/NAME, or both")
    if args.output and not is_free(local_path(args.output)):
        parser.error(f"{args.output} already holds something. Give -o a new or empty folder")
    if args.push:
        load_option("hub", "--push").check_can_push(args.push, "--push")
    with isolated(), ConfigParser.from_args(args, training=False) as config:
        config.extra = list(extra)
        export(config, args)


if __name__ == "__main__":
    sys.exit(run_script(main))
