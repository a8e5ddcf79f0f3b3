"""The README.md of an exported model. It is meant to be shared, so it holds no local paths."""

import dataclasses
import html
import json
import math
import re
from collections.abc import Collection
from pathlib import Path, PurePath

from utils.errors import printable, shorten
from utils.files import to_json
from utils.log import log
from utils.run.calibration import Calibration
from utils.types import Checkpoint, Config, JsonObject

# Loader settings that cannot change a prediction.
_NO_EFFECT = re.compile(r"data_dir|sha256|encoding|skip_rows|num_workers|eval_.*")


def what_was_tested(checkpoint: Checkpoint, config: Config, calibration: Calibration | None = None) -> JsonObject:
    """The weights, and the settings that decide what they predict."""
    args = config["data_loader"].get("args") or {}
    tested = {
        "run": checkpoint.get("run", {}).get("id"),
        "step": checkpoint.get("step"),
        "model": config["model"],
        "data_loader": {key: value for key, value in args.items() if not _NO_EFFECT.fullmatch(key)},
    }
    if calibration:
        tested["calibration"] = dataclasses.asdict(calibration)
    return tested


def file_names(paths: Collection[str]) -> str:
    names = [PurePath(path).name for path in paths]
    shown = ", ".join(names[:5])
    if len(names) > 5:
        shown += " and more"
    return shown


def model_card(
    checkpoint: Checkpoint,
    config: Config,
    tested: Path,
    source: str,
    model: object,
    loader: object,
    calibration: Calibration | None = None,
    adapter_code: str | None = None,
) -> str:
    """`tested` is test.py's folder. `source` is what a reader will load it by: its Hub name, or its folder's."""
    sections = [
        _header(checkpoint, model, is_adapter=bool(adapter_code)),
        _introduction(checkpoint, config),
        _calibration(calibration),
        _scores(checkpoint, config, tested, calibration),
        _usage(source, model, loader, adapter_code),
        _training(config, loader),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"


def _as_text(name: object) -> str:
    """A name on one line, with nothing in it that Markdown or HTML would act on."""
    text = printable(" ".join(shorten(str(name), 300).split()))
    # An underscore inside a word is safe, and so is a colon or a dot that starts no link.
    marks = r"[\\`*\[\]|#!~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\."
    return re.sub(marks, r"\\\g<0>", html.escape(text, quote=False))


def _as_code(value: object) -> str:
    """JSON that cannot end its code span or its table cell."""
    return re.sub("[`|<>\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", to_json(value))


def _header(checkpoint: Checkpoint, model: object, is_adapter: bool) -> list[str]:
    """The YAML that the Hub reads. JSON values are valid YAML."""
    fields: JsonObject = {"tags": ["pytorch"]}
    if hasattr(model, "card_metadata"):
        fields |= model.card_metadata()
    if is_adapter:
        fields["library_name"] = "peft"
    fields["base_model"] = checkpoint.get("base_model")
    return ["---", *(f"{key}: {_as_code(value)}" for key, value in fields.items() if value), "---"]


def _introduction(checkpoint: Checkpoint, config: Config) -> list[str]:
    sentence = f"A {_as_text(config['model']['type'])}"
    if base_model := checkpoint.get("base_model"):
        sentence += f" that started from {_as_text(base_model)}"
    sentence += f", trained for {checkpoint['step']:,} steps"
    if training_files := checkpoint.get("data_files", {}).get("train"):
        sentence += f" on {_as_text(file_names(training_files))}"
    return [f"# {_as_text(config['name'])}", "", f"{sentence}."]


def _calibration(calibration: Calibration | None) -> list[str]:
    if not calibration:
        return []
    text = f"Its last layer includes {calibration}, fitted on validation data."
    if calibration.thresholds:
        text += " A score above 0.5 means that a label is past its threshold, and is no calibrated probability."
    return [text]


def _scores(checkpoint: Checkpoint, config: Config, tested: Path, calibration: Calibration | None) -> list[str]:
    """Only those measured on these very weights, with these settings."""
    exported = what_was_tested(checkpoint, config, calibration)
    scores = []
    is_current = checkpoint.get("scores_step") == checkpoint["step"]  # a save between validations holds older scores
    if is_current and exported == what_was_tested(checkpoint, checkpoint["config"]):
        for name, value in checkpoint.get("scores", {}).items():
            if name.startswith("val_"):
                scores.append(("validation", name.removeprefix("val_"), value))
    scores += _test_scores(tested, exported)

    rows = []
    for data, name, value in scores:
        if value is not None and math.isfinite(value):
            rows.append(f"| {_as_text(data)} | {_as_text(name)} | {value:.4g} |")
    if not rows:
        return ["## Scores", "", "None were measured at this step, with these settings."]
    return ["## Scores", "", "| Data | Score | Value |", "| --- | --- | --- |", *rows]


def _test_scores(folder: Path, exported: JsonObject) -> list[tuple[str, str, float]]:
    """What test.py left in `folder`, as (data, name, value), if it scored this very model."""
    try:
        tested = json.loads((folder / "tested.json").read_bytes())
        scores = json.loads((folder / "metrics.json").read_bytes())
    except (OSError, ValueError):
        log.info("The model card has no test scores. Run test.py on this checkpoint first to add them.")
        return []
    if any(tested.get(key) != exported.get(key) for key in [*exported, "calibration"]):
        log.warning("The scores in %s are of another step or other settings, so the card leaves them out.", folder)
        return []
    return [(tested["data"], name, value) for name, value in scores.items()]


def _usage(source: str, model: object, loader: object, code: str | None) -> list[str]:
    if not code and hasattr(loader, "usage"):
        code = loader.usage(model)
    if not code:
        return []
    return ["## Use", "", "```python", f"NAME = {source!r}", "", code.strip(), "```"]


def _training(config: Config, loader: object) -> list[str]:
    settings = {key: config.get(key) for key in ("seed", "optimizer", "lr_scheduler", "loss")}
    for key in ("batch_size", *getattr(loader, "decides", ())):
        settings[key] = getattr(loader, key, None)
    rows = [f"| {key} | `{_as_code(value)}` |" for key, value in settings.items() if value is not None]
    return ["## Training", "", "| Setting | Value |", "| --- | --- |", *rows]
