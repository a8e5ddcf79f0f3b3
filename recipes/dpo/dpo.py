"""Direct preference optimisation (Rafailov and others, 2023).

An answer's reward is beta * (its log-probability under the model - that under the reference, which is the model as the
run began). The loss raises the chosen answer's reward above the rejected one's.
"""

from collections.abc import Mapping
from typing import Annotated, Literal

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from utils.errors import ConfigError

Output = Mapping[str, Tensor]  # "answers" [2 x pairs]: the log-probability of each chosen and each rejected answer
Target = Mapping[str, Tensor]  # "reference" and "lengths" [pairs, 2]: the reference's, and the tokens of each


def _log_ratios(output: Output, target: Target) -> Tensor:
    """Return [pairs, 2]: how much likelier each answer has become."""
    if "reference" not in target:
        raise ConfigError('The pairs have no reference. Use PreferenceLoader, and set trainer.type to "DPOTrainer".')
    return output["answers"].view(-1, 2) - target["reference"]


class DPOLoss:
    """Gives sums and counts, so that each term is a mean over the whole step however the batch is split."""

    def __init__(
        self,
        beta: PositiveFloat = 0.1,
        loss_type: Literal["sigmoid", "robust", "ipo"] = "sigmoid",
        label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0,
        sft_weight: NonNegativeFloat = 0.0,
    ) -> None:
        """`label_smoothing` is the share of the pairs that are taken to be the wrong way round."""
        if label_smoothing and loss_type == "ipo":
            raise ConfigError('loss.args.label_smoothing has no effect on the loss_type "ipo".')
        self.beta = beta
        self.loss_type = loss_type
        self.label_smoothing = label_smoothing
        self.sft_weight = sft_weight

    def count(self, target: Target) -> dict[str, int]:
        return {"preference": len(target["lengths"]), "sft": int(target["lengths"][:, 0].sum())}

    def __call__(self, output: Output, target: Target) -> dict[str, Tensor]:
        losses = self.pair_losses(_log_ratios(output, target), target["lengths"])
        if "auxiliary_loss" in output:  # that of a mixture of experts
            losses = losses + output["auxiliary_loss"].mean()
        terms = {"preference": losses.sum()}
        if self.sft_weight:  # the chosen answers' cross-entropy, which keeps them likely
            terms["sft"] = -self.sft_weight * output["answers"][::2].sum()
        return terms

    def pair_losses(self, log_ratios: Tensor, lengths: Tensor) -> Tensor:
        """Each [pairs, 2] -> [pairs]."""
        if self.loss_type == "ipo":  # which aims at a fixed gap for each token (Azar and others, 2023)
            chosen, rejected = (log_ratios / lengths).unbind(1)
            return (chosen - rejected - 1 / (2 * self.beta)) ** 2

        chosen_reward, rejected_reward = (self.beta * log_ratios).unbind(1)
        margin = chosen_reward - rejected_reward
        as_labelled = -(1 - self.label_smoothing) * F.logsigmoid(margin)
        flipped = -self.label_smoothing * F.logsigmoid(-margin)
        if self.loss_type == "robust":  # which takes the wrong labels' part out (Chowdhury and others, 2024)
            return (as_labelled - flipped) / (1 - 2 * self.label_smoothing)
        return as_labelled + flipped

    def statistics(self, output: Output, target: Target) -> dict[str, Tensor]:
        """Return what the trainer logs the means of, each [pairs]."""
        chosen_reward, rejected_reward = (self.beta * _log_ratios(output, target)).unbind(1)
        chosen_length, rejected_length = target["lengths"].unbind(1)
        return {
            "reward_accuracy": _wins(output, target),
            "shorter_wins": ((rejected_length - chosen_length).sign() + 1) / 2,
            "chosen_reward": chosen_reward,
            "rejected_reward": rejected_reward,
            "reward_margin": chosen_reward - rejected_reward,
            "chosen_log_prob": output["answers"][::2],
            "rejected_log_prob": output["answers"][1::2],
        }


def _wins(output: Output, target: Target) -> Tensor:
    """Return [pairs]: 1 where the chosen answer has the higher reward, and a half where only rounding parts them."""
    chosen, rejected = _log_ratios(output, target).unbind(1)
    is_tie = (chosen - rejected).abs() <= 1e-6 * target["reference"].abs().sum(1)
    return torch.where(is_tie, 0.5, (chosen > rejected).float())


class reward_accuracy:  # in lower case like the other metrics, as the name is also the logged one
    """The share of the pairs whose chosen answer has the higher reward. A tie counts as half."""

    def statistics(self, output: Output, target: Target) -> tuple[Tensor, int]:
        return _wins(output, target).sum(), len(target["lengths"])

    def score(self, totals: np.ndarray) -> float:
        wins, pairs = totals
        return wins / pairs
