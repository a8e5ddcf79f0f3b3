"""The rows that a teacher has been trained on, which its student must not be scored on."""

import weakref

import numpy as np

import data_loader as module_data
from base.base_data_loader import as_loader
from base.experiment import Experiment
from base.seen_rows import NO_KEYS
from options.distillation.quiet import silenced
from options.distillation.teacher_file import KEY, kept_teacher
from utils.config.paths import value_at
from utils.errors import ConfigError, UserError, one_line
from utils.isolation import isolated

# A run asks several times. This has its last answer, by the teacher's name.
_answers: weakref.WeakKeyDictionary[Experiment, dict[str, np.ndarray]] = weakref.WeakKeyDictionary()


def seen_by_teacher(config: Experiment) -> np.ndarray:
    """Return their keys. A resumed run has them in its own checkpoint, and a named model does not say."""
    name = value_at(config.config, KEY)
    if config.checkpoint or not name:
        return NO_KEYS
    path = str(kept_teacher(config) or name)
    if path not in _answers.get(config, {}):
        with isolated(), silenced():
            _answers[config] = {path: _read_keys(config, path)}
    return _answers[config][path]


def _read_keys(config: Experiment, path: str) -> np.ndarray:
    try:
        teacher = Experiment(None, path, training=False, extra=config.extra)
    except UserError:  # loading the teacher will say what is wrong
        return NO_KEYS
    if "seen" in teacher.stored:
        return teacher.history().seen

    # An older checkpoint lacks them, so its training data is read, which must be as it was.
    try:
        loader = as_loader(teacher.init_obj("data_loader", module_data), teacher["seed"])
        before, now = teacher.stored.get("data_files", {}), loader.fingerprints()
        if set(before.get("train", {}).values()) <= set(now.get("train", {}).values()):
            return loader.trained_keys()
        cause = "its training data has changed"
    except UserError as error:
        cause = f"its training data cannot be read ({one_line(error)})"
    if value_at(config.config, "data_loader.args.score_trained_rows"):
        return NO_KEYS
    raise ConfigError(
        f"{KEY}: {path} is too old to say which rows it trained on, and {cause}. Put that data back, or if the teacher "
        "has seen none of the rows to be scored, set data_loader.args.score_trained_rows to true."
    )
