"""The rows that a teacher has been trained on, which its student must not be scored on."""

import numpy as np

from base.builder import Builder
from base.seen_rows import NO_KEYS
from utils.run.checkpoint import peek
from utils.run.folder import RunFolder
from utils.text.files import local_path


def seen_by_teacher(config: Builder) -> np.ndarray:
    """Return their keys. A resumed run has them in its own checkpoint, and a named model does not say."""
    name = (config.settings.teacher or {}).get("checkpoint")
    if config.checkpoint or not isinstance(name, str):
        return NO_KEYS
    folder = RunFolder(local_path(name))
    for path in [folder.path, folder.best, *folder.checkpoints()]:
        if checkpoint := peek(path):  # loading the teacher will say what is wrong with any other
            return np.array(checkpoint.get("seen", NO_KEYS))
    return NO_KEYS
