"""The README.md of an exported model. It is meant to be shared, so it holds no local paths."""

import html
import json
import math
import re
from collections.abc import Collection
from pathlib import Path, PurePath

from utils.config.paths import args_of
from utils.errors import format_names, printable, shorten
from utils.files import to_json
from utils.log import log
from utils.templates import template
from utils.types import Calibration, Checkpoint, Config, JsonObject

# Loader settings that cannot change a prediction.
_NO_EFFECT = re.compile(r"data_dir|sha256|encoding|skip_rows|num_workers|eval_.*")


def what_was_tested(checkpoint: Checkpoint, config: Config, calibration: Calibration | None = None) -> JsonObject:
    """The weights, and the settings that decide what they predict."""
    args = args_of(config, "data_loader")
    tested = {
        "run": checkpoint.get("run", {}).get("id"),
        "step": checkpoint.get("step"),
        "model": config["model"],
        "data_loader": {key: value for key, value in args.items() if not _NO_EFFECT.fullmatch(key)},
    }
    if calibration:
        tested["calibration"] = calibration.record()
    return tested


def file_names(paths: Collection[str]) -> str:
    return format_names((PurePath(path).name for path in paths), 5)


def model_card(
    checkpoint: Checkpoint,
    config: Config,
    tested: Path,
    calibration: Calibration | None,
    metadata: JsonObject,
    loader_settings: JsonObject,
    source: str,
    code: str,
) -> str:
    """Fill in model_card.md.jinja. `tested` is test.py's folder, and `source` the name that `code` loads it by."""
    return template("model_card.md.jinja", text=_as_text, code=_as_code, names=file_names, python=repr).render(
        checkpoint=checkpoint,
        config=config,
        calibration=calibration,
        metadata=metadata,
        loader_settings=loader_settings,
        scores=_scores(checkpoint, config, tested, calibration),
        source=source,
        code=calibration.usage(code, checkpoint.get("data_loader", {})) if calibration else code,
    )


def _as_text(name: object) -> str:
    """A name on one line, with nothing in it that Markdown or HTML would act on."""
    text = printable(" ".join(shorten(str(name), 300).split()))
    # An underscore inside a word is safe, and so is a colon or a dot that starts no link.
    marks = r"[\\`*\[\]|#!~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\."
    return re.sub(marks, r"\\\g<0>", html.escape(text, quote=False))


def _as_code(value: object) -> str:
    """JSON that cannot end its code span or its table cell."""
    return re.sub("[`|<>\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", to_json(value))


def _scores(
    checkpoint: Checkpoint, config: Config, tested: Path, calibration: Calibration | None
) -> list[tuple[str, str, float]]:
    """Return (data, name, value) for the scores that were measured on these very weights, with these settings."""
    exported = what_was_tested(checkpoint, config, calibration)
    scores = []
    is_current = checkpoint.get("scores_step") == checkpoint["step"]  # a save between validations holds older scores
    if is_current and exported == what_was_tested(checkpoint, checkpoint["config"]):
        for name, value in checkpoint.get("scores", {}).items():
            if name.startswith("val_"):
                scores.append(("validation", name.removeprefix("val_"), value))
    scores += _test_scores(tested, exported)

    return [(data, name, value) for data, name, value in scores if value is not None and math.isfinite(value)]


def _test_scores(folder: Path, exported: JsonObject) -> list[tuple[str, str, float]]:
    """What test.py left in `folder`, as (data, name, value), if it scored this very model."""
    try:
        tested = json.loads((folder / "tested.json").read_bytes())
        scores = json.loads((folder / "metrics.json").read_bytes())
    except (OSError, ValueError):
        log.info("The model card has no test scores. Run test.py on this checkpoint first to add them.")
        return []
    if any(tested.get(key) != exported.get(key) for key in [*exported, "calibration"]):
        log.info("The scores in %s are of another step or other settings, so the card leaves them out.", folder)
        return []
    if list(scores) == ["trained_rows_left_out"]:  # --fit has used every row
        return []
    return [(tested["data"], name, value) for name, value in scores.items()]
