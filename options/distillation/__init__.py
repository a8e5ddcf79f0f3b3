"""trainer.teacher and model.args.keep_layers: learning from a larger model as well as from the labels."""

from options.distillation.keep_layers import check_model, with_kept_layers
from options.distillation.seen import seen_by_teacher
from options.distillation.settings import check_settings
from options.distillation.teacher_file import pin_teacher
from options.distillation.trainer import DistillationTrainer

__all__ = [
    "DistillationTrainer",
    "check_model",
    "check_settings",
    "pin_teacher",
    "seen_by_teacher",
    "with_kept_layers",
]
