"""How far a student's outputs are from its teacher's.

A classifier is compared over its classes, a multi-label one over yes and no for each label, and a model that predicts
tokens at each labelled token. A regression takes the squared error, on the scale of mse_loss and with no temperature.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from base.batching import MicroBatch, Unlabelled
from utils.tensors import IGNORE, labels_of, logits_of, on_host, take
from utils.types import Nested


def divergence(student: Tensor, teacher: Tensor, temperature: float, problem_type: str | None) -> Tensor:
    """Logits, each [rows, outputs] -> a mean over the rows. T² keeps the gradient's size the same at any T."""
    student = student.float()
    teacher = teacher.float()
    if problem_type == "regression":
        return F.mse_loss(student, teacher)
    if problem_type == "multi_label_classification":  # each label is a choice between yes and no
        student = _as_two_classes(student)
        teacher = _as_two_classes(teacher)
    student_log_probs = (student / temperature).log_softmax(1)
    teacher_probs = (teacher / temperature).softmax(1)
    total = F.kl_div(student_log_probs, teacher_probs, reduction="sum")  # KL(teacher ‖ student)
    return temperature**2 * total / max(len(student), 1)


def _as_two_classes(logits: Tensor) -> Tensor:
    """[rows, labels] -> [rows x labels, 2], whose softmax is the sigmoid and its complement."""
    return torch.stack([logits.flatten(), torch.zeros_like(logits.flatten())], dim=1)


def _predicted_positions(batch: MicroBatch) -> Tensor | None:
    """bool [batch, length] where each token has a label, and None where each row has one."""
    target = batch.target.placeholder if isinstance(batch.target, Unlabelled) else batch.target
    labels = on_host(labels_of(target))
    if labels.ndim != 2 or labels.is_floating_point():
        return None
    return labels != IGNORE


def predicted_count(batch: MicroBatch) -> int:
    positions = _predicted_positions(batch)
    if positions is None:
        return len(batch.indices)
    return int(positions.sum())


def predicted_logits(output: Nested, batch: MicroBatch) -> Tensor:
    """[predicted_count, outputs], from a model that gives just those or one that gives [batch, length, outputs]."""
    logits = logits_of(output)
    positions = _predicted_positions(batch)
    if positions is None or logits.ndim == 2:
        return logits
    return take(logits, positions)
