"""What is tried before step 1. It leaves no trace on the weights or the generators."""

from base.base_trainer import BaseTrainer
from base.evaluation import ComputeLoss
from base.precision import overflows
from base.step.losses import LossFunction
from utils.options import has_option, load_option


def dry_run(trainer: BaseTrainer, loss_fn: LossFunction, compute_loss: ComputeLoss) -> None:
    """Have a mistake in any part show now, and leave fp16 if the model overflows in it."""
    if has_option("statistics"):
        load_option("statistics").try_training(trainer, loss_fn, compute_loss)
    if trainer.may_leave_fp16:
        with trainer.parallel.whole_model() as model:
            if overflows(model, trainer.data_loader, trainer.device, trainer.autocast):
                trainer.use_float32()
