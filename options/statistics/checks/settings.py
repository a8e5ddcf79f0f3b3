"""Trainer settings that are valid, and cannot be what was meant."""

import re

from base.base_trainer import BaseTrainer
from utils.errors import ConfigError
from utils.log import log
from utils.run.monitor import Monitor

_LOWER_IS_BETTER = r"(.*_)?(loss|perplexity|bits_per_byte|nll|r?mse|mae|error|error_rate|wer|cer)"
_HIGHER_IS_BETTER = (
    r"(.*_)?(acc|accuracy|f1|precision|recall|auc|matthews|pearson|spearman|exact_match|bleu|chrf|rouge\w*|n?dcg|mrr)"
    r"(@\d+)?"
)


def is_lower_better(name: str) -> bool:
    return bool(re.fullmatch(_LOWER_IS_BETTER, name))


def check_trainer(trainer: BaseTrainer) -> None:
    if not trainer.config.checkpoint:
        _check_direction(trainer.monitor)
    steps = trainer.total_steps
    warmup = getattr(trainer.schedule.scheduler, "warmup", None)
    if trainer.schedule.interval == "step" and isinstance(warmup, int) and warmup > steps and not trainer.config.debug:
        log.warning(f"lr_scheduler: the warm-up of {warmup} steps outlasts the run's {steps}, so lr is never reached.")


def _check_direction(monitor: Monitor) -> None:
    """Refuse to keep the worst model, where the name says which way is better."""
    wrong, right = ("max", "min") if is_lower_better(monitor.name or "") else ("min", "max")
    if monitor.mode == wrong and re.fullmatch(f"{_LOWER_IS_BETTER}|{_HIGHER_IS_BETTER}", monitor.name or ""):
        raise ConfigError(f'trainer.monitor would keep the worst model. Write "{right} {monitor.name}".')
