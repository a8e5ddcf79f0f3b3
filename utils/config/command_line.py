"""Turning the scripts' flags into changes to a config."""

import argparse
from collections.abc import Sequence
from typing import NamedTuple

from utils.config.read import parse_override
from utils.errors import UserError
from utils.text.files import locate
from utils.types import JsonObject


class Option(NamedTuple):
    """A flag that is short for --set `target`=VALUE."""

    flags: list[str]
    type: type
    target: str


def with_options(parser: argparse.ArgumentParser, options: Sequence[Option]) -> argparse.ArgumentParser:
    for option in options:
        parser.add_argument(*option.flags, type=option.type, help=f"set {option.target}")
    return parser


def parse_arguments(
    parser: argparse.ArgumentParser | argparse.Namespace, options: Sequence[Option], argv: Sequence[str] | None
) -> JsonObject:
    """The flags by name. A script need not have them all."""
    if isinstance(parser, argparse.ArgumentParser):
        parser = with_options(parser, options).parse_args(argv)
    args = vars(parser)
    if not args.get("config") and not args.get("resume"):
        raise UserError("Give a config with -c, or a checkpoint or run folder with -r.")
    return args


def training_on(files: JsonObject) -> JsonObject:
    """Return the changes that put these files in place of the config's. With no valid one, a tenth is held out."""
    return {"data_loader.data_files": files, "data_loader.args.validation_split": 0.1, "data_loader.args.sha256": None}


def changes_from(args: JsonObject, options: Sequence[Option], training: bool) -> JsonObject:
    """Values by dotted path, in the order in which to set them."""
    changes: JsonObject = {}
    if args.get("data") and training:
        changes = training_on({"train": locate(args["data"])})
    elif args.get("data"):
        changes["data_loader.args.skip_rows"] = None  # it was about another file, and would drop rows of this one

    for text in args.get("set") or []:
        path, value = parse_override(text)
        changes.pop(path, None)  # so that the last one wins over any object set in between
        changes[path] = value

    for option in options:
        # argparse names a value after its first long flag.
        long_flags = [flag for flag in option.flags if flag.startswith("--")]
        name = (long_flags or option.flags)[0].lstrip("-").replace("-", "_")
        if args.get(name) is not None:
            changes[option.target] = args[name]
    return changes
