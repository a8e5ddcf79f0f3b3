"""trainer.wandb and trainer.mlflow."""

from options.trackers.trackers import Trackers
from options.trackers.trackers import wanted_trackers as check_settings

__all__ = ["Trackers", "check_settings"]
