"""trainer.teacher: learning from a larger model as well as from the labels. See docs/distillation.md."""

from trainer.distillation.distillation import Distillation

__all__ = ["Distillation"]
