"""Metrics and losses against scikit-learn, scipy and torch."""

import json
import math

import numpy as np
import pytest
import scipy.stats
import torch
import torch.nn.functional as F
from sklearn import metrics as sk
from sklearn.utils.class_weight import compute_class_weight
from torch.utils.data import TensorDataset

from base import BaseDataLoader
from base.evaluation import Evaluator
from base.step.losses import LossFunction
from model import loss, metric
from options import statistics
from utils.errors import ConfigError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
BY_AVERAGE = [(metric.precision, sk.precision_score), (metric.recall, sk.recall_score), (metric.f1, sk.f1_score)]


def draw(seed, *shape):
    """Coarse values, so that there are ties."""
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).mul(2).round()


def scores_of(output, target, metrics, batch_size):
    loader = BaseDataLoader(TensorDataset(output, target), batch_size).for_evaluation()
    precision = torch.autocast("cpu", enabled=False)
    return (
        Evaluator(
            torch.nn.Identity(), loader, torch.device("cpu"), precision, LossFunction(loss.cross_entropy), metrics
        )
        .run()
        .scores
    )


def test_three_rows_in_batches_of_two():
    output, target = torch.tensor([[2.0, 0], [0, 1], [3, 0]]), torch.tensor([0, 1, 1])
    scores = scores_of(output, target, [metric.accuracy, metric.macro_f1], batch_size=2)
    assert scores["accuracy"] == 2 / 3
    assert scores["macro_f1"] == pytest.approx(sk.f1_score([0, 1, 1], [0, 1, 0], average="macro"))
    assert scores["loss"] == pytest.approx(F.cross_entropy(output, target).item())


def test_a_scikit_learn_function_is_called_once_on_the_whole_set():
    output, target, calls = draw(0, 23, 4), draw(1, 23, 4).argmax(1), []

    def kappa(output, target):
        calls.append(target)
        return sk.cohen_kappa_score(target, output.argmax(1))

    scores = scores_of(output, target, [kappa], batch_size=5)
    assert json.dumps(scores["kappa"]) == json.dumps(float(sk.cohen_kappa_score(target, output.argmax(1))))
    assert [call.tolist() for call in calls] == [target.tolist()]


@pytest.mark.parametrize("seed", range(20))
def test_single_label(seed):
    classes = 2 + seed % 5
    output, target = draw(seed, 4 + 3 * seed, classes), draw(seed + 100, 4 + 3 * seed, classes).argmax(1)
    chosen = output.argmax(1)
    assert metric.accuracy(output, target) == pytest.approx(sk.accuracy_score(target, chosen))
    assert statistics.matthews(output, target) == pytest.approx(sk.matthews_corrcoef(target, chosen))
    assert metric.macro_f1(output, target) == pytest.approx(sk.f1_score(target, chosen, average="macro"))
    assert metric.micro_f1(output, target) == pytest.approx(sk.f1_score(target, chosen, average="micro"))
    for ours, theirs in BY_AVERAGE:
        for average in ["macro", "micro", "weighted"] + ["binary"] * (classes == 2):
            assert ours(output, target, average) == pytest.approx(theirs(target, chosen, average=average))
    if classes > 2:
        expected = sk.top_k_accuracy_score(target, output, k=2, labels=range(classes))
        assert metric.top_k_acc(output, target, k=2) == pytest.approx(expected)
    if len(target.unique()) == classes:
        probabilities = output.double().softmax(1)
        expected = sk.roc_auc_score(target, probabilities[:, 1] if classes == 2 else probabilities, multi_class="ovr")
        assert statistics.roc_auc(output, target) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(10))
def test_multi_label(seed):
    output, target = draw(seed, 30, 3), (draw(seed + 100, 30, 3) > 0).float()
    assert statistics.roc_auc(output, target) == pytest.approx(sk.roc_auc_score(target, output))
    output[:, 2], target[:, 2] = output[:, 2] - 99 * (seed % 2), target[:, 2] * (seed % 3 > 0)  # an unused label
    assert metric.accuracy(output, target) == pytest.approx(sk.accuracy_score(target, output > 0))
    for ours, theirs in BY_AVERAGE:
        for average in ("macro", "micro", "weighted"):
            assert ours(output, target, average) == pytest.approx(theirs(target, output > 0, average=average))


@pytest.mark.parametrize("seed", range(10))
def test_regression(seed):
    output, target = draw(seed, 25, 1), draw(seed + 100, 25)
    assert statistics.pearson(output, target) == pytest.approx(scipy.stats.pearsonr(output[:, 0], target)[0], abs=1e-6)
    assert statistics.spearman(output, target) == pytest.approx(scipy.stats.spearmanr(output[:, 0], target)[0])
    assert metric.rmse(output, target) == pytest.approx(sk.root_mean_squared_error(target, output))
    assert loss.mse_loss(output, target).item() == pytest.approx(sk.mean_squared_error(target, output))


def test_scores_that_are_undefined():
    assert math.isnan(statistics.roc_auc(draw(0, 4, 2), torch.zeros(4, dtype=torch.long)))
    assert math.isnan(statistics.pearson(torch.ones(4, 1), draw(0, 4)))
    assert statistics.matthews(torch.ones(4, 2), torch.tensor([0, 1, 0, 1])) == 0


def test_balanced_class_weights_with_smoothing():
    output, target = draw(0, 9, 3), torch.tensor([0, 0, 0, 0, 0, 0, 1, 1, 2])
    weights = torch.tensor(compute_class_weight("balanced", classes=np.arange(3), y=target.numpy())).float()
    named = {"weights": dict(zip("abc", weights.tolist(), strict=True)), "label_names": list("abc")}
    for options in ({"label_counts": [6, 2, 1]}, named):
        ours = loss.WeightedCrossEntropy(label_smoothing=0.1, **options)
        mean = ours(output, target)["classes"] / ours.count(target)["classes"]
        torch.testing.assert_close(mean, F.cross_entropy(output, target, weights, label_smoothing=0.1))


@pytest.mark.parametrize(
    "function, output, target",
    [
        (loss.cross_entropy, torch.ones(4, 1), torch.ones(4)),  # torch would give a loss of 0
        (loss.cross_entropy, torch.ones(4, 3), torch.ones(4, 3)),  # or take these as soft labels
        (loss.mse_loss, torch.ones(3, 3), torch.ones(3, dtype=torch.long)),  # or broadcast
        (loss.binary_cross_entropy, torch.ones(4, 3), torch.ones(4, dtype=torch.long)),
        (metric.accuracy, torch.ones(4, 1), torch.rand(4)),
        (statistics.matthews, torch.ones(4, 3), torch.ones(4, 3)),
        (statistics.pearson, torch.ones(4, 3), torch.ones(4, dtype=torch.long)),
    ],
)
def test_the_wrong_kind_of_target_is_refused(function, output, target):
    with pytest.raises(ConfigError):
        function(output, target)


CLASSES, SCORES = draw(1, 30, 4).argmax(1), draw(0, 30, 4)
NUMBERS, ESTIMATES = draw(2, 30), draw(3, 30, 1)
FLAGS = (draw(4, 30, 4) > 0).float()
CHOSEN = SCORES.argmax(1)


@pytest.mark.parametrize(
    "function, logits, labels, expected",
    [
        (metric.accuracy, SCORES, CLASSES, sk.accuracy_score(CLASSES, CHOSEN)),
        (metric.top_k_acc, SCORES, CLASSES, sk.top_k_accuracy_score(CLASSES, SCORES, k=3)),
        (metric.precision, SCORES, CLASSES, sk.precision_score(CLASSES, CHOSEN, average="macro")),
        (metric.recall, SCORES, CLASSES, sk.recall_score(CLASSES, CHOSEN, average="macro")),
        (metric.f1, SCORES, FLAGS, sk.f1_score(FLAGS, SCORES > 0, average="macro")),
        (metric.macro_f1, SCORES, CLASSES, sk.f1_score(CLASSES, CHOSEN, average="macro")),
        (metric.micro_f1, SCORES, CLASSES, sk.f1_score(CLASSES, CHOSEN, average="micro")),
        (statistics.matthews, SCORES, CLASSES, sk.matthews_corrcoef(CLASSES, CHOSEN)),
        (statistics.roc_auc, SCORES, FLAGS, sk.roc_auc_score(FLAGS, SCORES)),
        (statistics.pearson, ESTIMATES, NUMBERS, scipy.stats.pearsonr(ESTIMATES[:, 0], NUMBERS)[0]),
        (statistics.spearman, ESTIMATES, NUMBERS, scipy.stats.spearmanr(ESTIMATES[:, 0], NUMBERS)[0]),
        (metric.rmse, ESTIMATES, NUMBERS, sk.root_mean_squared_error(NUMBERS, ESTIMATES)),
    ],
)
def test_metrics_take_dicts(function, logits, labels, expected):
    output = {"hidden": torch.ones(30, 7), "logits": logits}
    target = {"weight": torch.arange(30.0), "labels": labels}
    assert function(output, target) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    "function, logits, labels, expected",
    [
        (loss.cross_entropy, SCORES, CLASSES, F.cross_entropy(SCORES, CLASSES)),
        (loss.nll_loss, SCORES.log_softmax(1), CLASSES, F.cross_entropy(SCORES, CLASSES)),
        (loss.binary_cross_entropy, SCORES, FLAGS, F.binary_cross_entropy_with_logits(SCORES, FLAGS)),
        (loss.mse_loss, ESTIMATES, NUMBERS, F.mse_loss(ESTIMATES[:, 0], NUMBERS)),
        (
            loss.WeightedCrossEntropy([2, 2, 2, 2]),
            SCORES,
            CLASSES,
            {"classes": 2 * F.cross_entropy(SCORES, CLASSES, reduction="sum")},
        ),
    ],
)
def test_losses_take_a_dict_output_and_refuse_a_dict_target(function, logits, labels, expected):
    torch.testing.assert_close(function({"hidden": torch.ones(30, 7), "logits": logits}, labels), expected)
    with pytest.raises(ConfigError, match=r"dict of labels, weight.*write a loss"):
        function(logits, {"labels": labels, "weight": torch.ones(30)})


def test_a_count_refuses_a_dict_target():
    with pytest.raises(ConfigError, match="write a loss"):
        loss.WeightedCrossEntropy([1, 1, 1, 1]).count({"labels": CLASSES, "weight": torch.ones(30)})
