"""GRPO, whole: sample a group of replies to each prompt, reward them, and make the better ones of each likelier."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Annotated, SupportsFloat

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from base.batching import MicroBatch, cut
from base.contracts import Batch, Losses
from base.evaluation import eval_mode
from base.experiment import Experiment
from recipes.grpo.loader import GRPOLoader
from recipes.grpo.model import GRPOModel
from recipes.grpo.reference import Reference
from recipes.grpo.replies import Reply, count_tokens, own_micro_batches, split_into_passes
from recipes.grpo.scoring import RewardError, Rewards
from recipes.grpo.watching import NoSignal, WatchedIntervals, Watcher
from trainer import Trainer
from utils.errors import ConfigError
from utils.hardware.processes import all_gather
from utils.seeding import derive_seed
from utils.types import Json, JsonObject
from utils.validation import Fraction


@dataclass(eq=False)
class GRPOLoss:
    """A mean over the tokens of all a step's replies. In validation and testing, it is minus the mean reward."""

    rewards: Annotated[list[str | JsonObject], Field(min_length=1)]
    group_size: Annotated[int, Field(ge=2)] = 8
    temperature: PositiveFloat = 1.0
    scale_rewards: bool = True
    unfinished_reward: float | None = 0.0
    kl_weight: NonNegativeFloat = 0.0
    updates_per_batch: PositiveInt = 1
    clip: Fraction = 0.2
    clip_high: NonNegativeFloat | None = None

    def __post_init__(self) -> None:
        self.judge = Rewards(self.rewards, self.unfinished_reward)

    def advantages(self, scores: np.ndarray) -> np.ndarray:
        """Return how much better than its group each reply is, from scores [replies, rewards] with NaN for None."""
        is_scored = ~np.isnan(scores)
        means = np.nansum(scores, 0) / np.maximum(is_scored.sum(0), 1)
        advantages = self.judge.total(scores - means)
        advantages[np.abs(advantages) < 1e-9] = 0  # equal scores may round away from their mean
        deviation = np.sqrt(np.sum(advantages**2) / max(is_scored.any(1).sum() - 1, 1))
        return advantages / (deviation + 1e-4) if self.scale_rewards else advantages

    def count(self, target: JsonObject) -> dict[str, int]:
        if "rows" in target:
            return {"loss": len(target["rows"])}
        return dict.fromkeys(["policy", "kl"], len(target["advantages"]))

    def __call__(self, output: Json, target: JsonObject) -> Losses:
        """Return sums, over the tokens of sampled replies or over the rows of prompts."""
        if "rows" in target:
            return {"loss": -torch.tensor(self.judge.sum_over_rows(output, target["rows"]))}

        # With one update a batch, the policy is the one that sampled: the ratio is 1, and only its gradient counts.
        log_probs: Tensor = output
        sampled = target["sampled_log_probs"] if self.updates_per_batch > 1 else log_probs.detach()
        ratio = (log_probs - sampled).exp()
        clipped = ratio.clamp(1 - self.clip, 1 + (self.clip if self.clip_high is None else self.clip_high))
        losses = {"policy": -torch.minimum(ratio * target["advantages"], clipped * target["advantages"]).sum()}
        if self.kl_weight:
            gap = target["reference_log_probs"] - log_probs
            losses["kl"] = self.kl_weight * (ratio * (gap.exp() - gap - 1)).sum()
        return losses


class GRPOTrainer(Trainer):
    criterion: GRPOLoss
    data_loader: GRPOLoader
    model: GRPOModel

    @classmethod
    def prepare_loader(cls, config: Experiment, loader: Iterable[Batch], device: torch.device) -> GRPOLoader:
        if not isinstance(loader, GRPOLoader) or not isinstance(config.loss, GRPOLoss):
            raise ConfigError('GRPOTrainer needs data_loader.type "GRPOLoader" and loss.type "GRPOLoss".')
        loader.repeats = config.loss.updates_per_batch
        return loader

    def __init__(self, *args: Json, **kwargs: Json) -> None:
        super().__init__(*args, **kwargs)
        if not isinstance(self.model, GRPOModel) or self.model.mixes_rows:
            raise ConfigError('GRPOTrainer needs model.type "GRPOModel", with output_router_logits off.')
        self.criterion.judge.extra = self.config.extra
        self.watcher = Watcher(self.config, self.model, self.data_loader, self.criterion.judge)
        self.intervals = WatchedIntervals(self.settings, self.state, self.steps_per_epoch, self.watcher)
        self.reference = Reference()
        self.batch: dict[str, list[JsonObject]] = {"replies": []}  # while it has updates to come
        self.stateful["watcher"] = self.watcher
        self.stateful["reference"] = self.reference.weights
        self.stateful["batch"] = self.batch

    def train_step(self, micro_batches: list[MicroBatch]) -> dict[str, SupportsFloat]:
        """Take one update, on new replies to these prompts or on those of the step before."""
        replies = [Reply(**fields) for fields in self.batch["replies"]] or self.new_replies(micro_batches)
        is_last_update = (self.state.epoch_step + 1) % self.criterion.updates_per_batch == 0
        self.batch["replies"] = [] if is_last_update else list(map(asdict, replies))

        # A reply with no advantage and no KL term has no gradient, so it is not run. Its tokens count all the same.
        learnt = [reply for reply in replies if reply.advantage or self.criterion.kl_weight]
        share = count_tokens(learnt) / count_tokens(replies)
        learnt = [replace(reply, advantage=reply.advantage * share) for reply in learnt]
        batches = own_micro_batches(learnt, self.model, self.data_loader, self.criterion.temperature)
        return super().train_step(batches) | self.watcher.summary(replies)

    def new_replies(self, micro_batches: list[MicroBatch]) -> list[Reply]:
        """Return the scored replies of all processes. If the run cannot go on, they all save it and raise."""
        own = self.sample([index for batch in micro_batches if batch.weight for index in batch.indices])
        failure = ""
        try:
            self.reward(own)
        except RewardError as error:
            failure = str(error)
        shares, failures = zip(*all_gather((own, failure)), strict=True)
        replies = sorted((reply for share in shares for reply in share), key=lambda reply: reply.index)
        try:
            if any(failures):
                raise RewardError(max(failures))
            self.watcher.show_samples(replies, self.writer, self.state.step + 1)
            self.watcher.check_signal(replies, self.total_steps)
        except (RewardError, NoSignal):
            if self.checkpoints.has_unsaved_work:
                self.save_checkpoint()
            raise
        return replies

    def sample(self, indices: list[int]) -> list[Reply]:
        """Return a group for each of these prompts. A reply's draws follow from the seed, the step and its row."""
        temperature = self.criterion.temperature
        members = range(self.criterion.group_size)
        replies = []
        with self.parallel.whole_model() as model, eval_mode([model]):
            assert isinstance(model, GRPOModel)
            for part in cut(np.array(indices), None, self.data_loader.micro_limits[0], None):
                prompts = {index: self.data_loader.dataset[index].prompt or [] for index in part.tolist()}
                seeds = [
                    [derive_seed(self.config["seed"], self.state.step, row, n) for n in members] for row in prompts
                ]
                with self.autocast:
                    samples = iter(model.write(list(prompts.values()), seeds, temperature))
                replies += [Reply(row, prompts[row], **vars(next(samples))) for row in prompts for _ in members]

            if self.criterion.kl_weight:
                self.reference.add_trained_weights(self.model, model)
                for some in split_into_passes(replies, model, self.data_loader):
                    with self.autocast:
                        self.reference.score(model, some, temperature, self.device)
        return replies

    def reward(self, replies: list[Reply]) -> None:
        """Give each reply its rewards and its advantage."""
        for start in range(0, len(replies), self.criterion.group_size):
            group = replies[start : start + self.criterion.group_size]
            row = self.data_loader.row(self.data_loader.dataset[group[0].index])
            scores = self.criterion.judge.of_group([self.model.text_of(reply.tokens) for reply in group], row)
            for reply, rewards, advantage in zip(group, scores, self.criterion.advantages(scores), strict=True):
                reply.rewards = rewards.tolist()
                reply.advantage = float(advantage)
