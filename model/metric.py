"""Each is called once, on the whole evaluation set.

`output` is logits [rows, classes]. `target` is class indices [rows], or 0/1 [rows, classes] for multi-label data.
"""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from utils.config.arguments import Positive
from utils.errors import ConfigError

Average = Literal["macro", "micro", "weighted", "binary"]


def _is_multi_label(output: Tensor, target: Tensor) -> bool:
    if target.is_floating_point() and (target.shape != output.shape or not ((target == 0) | (target == 1)).all()):
        raise ConfigError("metrics: this one needs class labels. For regression, use pearson, spearman or rmse.")
    if target.shape not in (output.shape, output.shape[:1]):
        raise ConfigError(
            f"metrics: this one cannot pair outputs {list(output.shape)} with targets {list(target.shape)}."
        )
    return target.shape == output.shape


def _need_classes(output: Tensor, target: Tensor, metric: str) -> None:
    if _is_multi_label(output, target):
        raise ConfigError(f"metrics: {metric} needs one class per row.")


def _tally(output: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each class, the rows that are (right, predicted, actual)."""
    if _is_multi_label(output, target):
        chosen, actual = output > 0, target > 0
        return (chosen & actual).sum(0).double(), chosen.sum(0).double(), actual.sum(0).double()
    chosen, classes = output.argmax(1), output.shape[1]
    right, predicted, actual = (
        x.bincount(minlength=classes).double() for x in (target[chosen == target], chosen, target)
    )
    return right, predicted, actual


def _average(output: Tensor, target: Tensor, average: Average, recall_weight: float) -> float:
    """Precision, F1 and recall are all right / a blend of the predicted and the actual count."""
    right, predicted, actual = _tally(output, target)
    blend = (1 - recall_weight) * predicted + recall_weight * actual
    if average == "micro":
        return (right.sum() / blend.sum()).nan_to_num().item()
    scores = (right / blend).nan_to_num()
    if average == "binary":
        if len(scores) != 2:
            raise ConfigError(f'metrics: average "binary" needs two classes, not {len(scores)}.')
        return scores[1].item()
    if average == "weighted":
        return (scores @ actual / actual.sum()).nan_to_num().item()
    # As in scikit-learn, a single-label class that is neither present nor predicted does not count.
    return (scores if target.shape == output.shape else scores[predicted + actual > 0]).mean().item()


def accuracy(output: Tensor, target: Tensor) -> float:
    """For multi-label data, the share of rows with every label right."""
    right = ((output > 0) == (target > 0)).all(1) if _is_multi_label(output, target) else output.argmax(1) == target
    return right.double().mean().item()


def top_k_acc(output: Tensor, target: Tensor, k: Positive = 3) -> float:
    _need_classes(output, target, "top_k_acc")
    top = output.argsort(dim=1, stable=True)[:, -k:]
    return (top == target[:, None]).any(1).double().mean().item()


def precision(output: Tensor, target: Tensor, average: Average = "macro") -> float:
    return _average(output, target, average, 0.0)


def recall(output: Tensor, target: Tensor, average: Average = "macro") -> float:
    return _average(output, target, average, 1.0)


def f1(output: Tensor, target: Tensor, average: Average = "macro") -> float:
    return _average(output, target, average, 0.5)


def macro_f1(output: Tensor, target: Tensor) -> float:
    return f1(output, target, "macro")


def micro_f1(output: Tensor, target: Tensor) -> float:
    return f1(output, target, "micro")


def matthews(output: Tensor, target: Tensor) -> float:
    _need_classes(output, target, "matthews")
    right, predicted, actual = _tally(output, target)
    rows = len(target)
    spread = (rows**2 - predicted @ predicted) * (rows**2 - actual @ actual)
    return ((right.sum() * rows - predicted @ actual) / spread.sqrt()).item() if spread else 0.0


def _ranks(values: Tensor) -> Tensor:
    """From 1, with ties sharing the mean of their ranks."""
    _, inverse, counts = values.unique(return_inverse=True, return_counts=True)
    return (counts.cumsum(0) - (counts.double() - 1) / 2)[inverse].masked_fill(values.isnan(), torch.nan)


def roc_auc(output: Tensor, target: Tensor) -> float:
    """One against the rest, averaged over the classes that have both positive and negative rows."""
    if not _is_multi_label(output, target):
        output, target = output.double().softmax(1), F.one_hot(target, output.shape[1])
    areas = []
    for scores, positive in zip(output.T, target.T > 0, strict=True):
        count, others = int(positive.sum()), int((~positive).sum())
        if count and others:  # the Mann-Whitney statistic
            areas.append((_ranks(scores)[positive].sum().item() - count * (count + 1) / 2) / (count * others))
    return sum(areas) / len(areas) if areas else float("nan")


def _numbers(output: Tensor, target: Tensor) -> Tensor:
    if output.numel() != target.numel():
        raise ConfigError("metrics: pearson, spearman and rmse are for regression, with one output per row.")
    return torch.stack([output.double().flatten(), target.double().flatten()])


def pearson(output: Tensor, target: Tensor) -> float:
    return _numbers(output, target).corrcoef()[0, 1].item()


def spearman(output: Tensor, target: Tensor) -> float:
    return pearson(*map(_ranks, _numbers(output, target)))


def rmse(output: Tensor, target: Tensor) -> float:
    return _numbers(output, target).diff(dim=0).square().mean().sqrt().item()
