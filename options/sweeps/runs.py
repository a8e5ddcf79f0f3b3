"""What a sweep does to a run's folder: reading its curve, and dropping the state that only training needs."""

from pathlib import Path

from options.statistics.curves import read_records
from options.sweeps.plan import Goal
from utils.files import remove_unless_in_use
from utils.run.checkpoint import can_resume, load_checkpoint, save_checkpoint, without_training_state
from utils.run.folder import RunFolder
from utils.run.result import read_result


def curve_of(folder: Path, goal: Goal, up_to_step: int) -> list[float | None]:
    """The score at each validation after step 0. A run that was killed may have logged past its checkpoint."""
    records = (record for record in read_records(folder) if 0 < record["step"] <= up_to_step)
    return [record[goal.name] for record in records if goal.name in record]


def drop_training_state(folder: Path, keeps_all_steps: bool) -> None:
    """Leave the weights of the best checkpoint, or of all of them."""
    run = RunFolder(folder)
    kept = {read_result(run, None).best}
    if keeps_all_steps:
        kept.update(run.checkpoints())
    for path in kept:
        checkpoint = load_checkpoint(path)
        if can_resume(checkpoint):
            save_checkpoint(path, without_training_state(checkpoint))
    for path in set(run.checkpoints()) - kept:
        remove_unless_in_use(path)
