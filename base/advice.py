"""Warnings for settings that will train, but hardly as they were meant to."""

from utils.config.schema import TrainerSettings
from utils.log import log
from utils.run.monitor import Monitor
from utils.run.schedule import Schedule

_HIGHER_IS_BETTER = ("accuracy", "f1", "precision", "recall", "auc")


def warn_about_monitor(monitor: Monitor, settings: TrainerSettings) -> None:
    name = monitor.name or ""
    if not name and (settings.early_stop or 0) > 0:
        log.warning("trainer.early_stop has no effect, as nothing is monitored. Set trainer.monitor.")
    if (settings.early_stop or 0) < 0:
        log.warning("trainer.early_stop is negative, so the run will never stop early.")
    if monitor.mode == "max" and name.endswith(("loss", "perplexity")):
        log.warning(f'trainer.monitor will keep the highest {name} as the best. Did you mean "min {name}"?')
    if monitor.mode == "min" and name.endswith(_HIGHER_IS_BETTER):
        log.warning(f'trainer.monitor will keep the lowest {name} as the best. Did you mean "max {name}"?')


def warn_about_schedule(schedule: Schedule, steps: int) -> None:
    for group in schedule.optimizer.param_groups:
        for key in ("lr", "weight_decay"):
            if group.get(f"initial_{key}", group.get(key, 0)) < 0:
                log.warning("optimizer.groups: a group's %s is negative, which works against training.", key)
    warmup = getattr(schedule.scheduler, "warmup", None) or getattr(schedule.scheduler, "steps_up", None)
    if schedule.interval == "step" and isinstance(warmup, int) and warmup > steps:
        log.warning(f"lr_scheduler: the warm-up of {warmup} steps outlasts the run's {steps}, so lr is never reached.")
