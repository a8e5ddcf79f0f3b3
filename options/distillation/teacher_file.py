"""Which file is the teacher. saved/best.pth moves on to each new run, and a run's own files change as it trains."""

from pathlib import Path

from base.experiment import Experiment
from options.distillation.quiet import silenced
from utils.config.paths import value_at
from utils.errors import ConfigError
from utils.files import atomic_link, sha256_of
from utils.run.checkpoint import peek
from utils.run.folder import BEST, LATEST
from utils.run.resume import CheckpointSource, find_for_inference
from utils.text.files import local_path
from utils.types import Config

KEY = "trainer.teacher.checkpoint"
KEPT = "teacher.pth"  # in the student's run folder: a hard link to the teacher's checkpoint, or a copy


def pin_teacher(config: Experiment | Config) -> None:
    """Where the teacher is given as saved/best.pth or saved/ckpt.pth, name the file that this stands for now."""
    teacher = config["trainer"].get("teacher") or {}
    name = teacher.get("checkpoint")
    if not isinstance(name, str) or not _is_link(local_path(name)):
        return
    if isinstance(config, Experiment) and name == value_at(config.source.saved_config(), KEY):
        return  # an older run, whose checkpoint says what the link stood for

    with silenced():
        source = find_for_inference(local_path(name))
    linked = source.saved_config()
    its_teacher = value_at(linked, KEY) or value_at(linked, "trainer.teacher.name")
    if not its_teacher:
        teacher["checkpoint"] = str(_own_file(source))
    elif isinstance(config, Experiment) and _continues(config, source):
        teacher["checkpoint"] = its_teacher
    else:
        student = source.run_dir.path if source.run_dir else "a copy of it"
        raise ConfigError(
            f"{KEY}: {name} now stands for a student. Name its teacher, {its_teacher}, "
            f"or to learn from that student, {student}."
        )


def _is_link(path: Path) -> bool:
    return path.name in (BEST, LATEST) and all(path.with_name(name).is_file() for name in (BEST, LATEST))


def _continues(config: Experiment, source: CheckpointSource) -> bool:
    """Return whether -r or --run-id names the run that wrote `source`."""
    if not source.run_dir:
        return False
    if config.source.run_dir:
        return config.source.run_dir.path.samefile(source.run_dir.path)
    return source.run_dir.path.parts[-2:] == (config["name"], config.run_id)


def _own_file(source: CheckpointSource) -> Path:
    """Return the linked checkpoint's name in its run folder. If that is gone, it gets one beside the link."""
    assert source.path and source.checkpoint
    step = source.checkpoint["step"]
    if source.run_dir:
        for path in (source.run_dir.best, source.run_dir.checkpoint_path(step)):
            if peek(path).get("step") == step:
                return path
    path = source.path.with_name(f"teacher-{sha256_of(source.path)[:12]}.pth")
    atomic_link(source.path.resolve(), path)
    return path


def kept_teacher(config: Experiment) -> Path | None:
    """Return the copy of its teacher that a resumed run has, unless the command names another."""
    if not config.source.run_dir or KEY in config.changes:
        return None
    path = config.source.run_dir.path / KEPT
    return path if path.is_file() else None
