"""What the log says of a step's replies, and noticing that they teach nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import PositiveInt

from base.experiment import Experiment
from recipes.grpo.loader import GRPOLoader
from recipes.grpo.model import GRPOModel
from recipes.grpo.replies import Reply, count_tokens
from recipes.grpo.scoring import Rewards
from utils.errors import RunError, shorten
from utils.log import log
from utils.run.intervals import Intervals
from utils.run.logs import RunLog
from utils.types import JsonObject, State, Unfinished
from utils.validation import validate


class NoSignal(RunError):
    pass


class Watcher:
    def __init__(self, config: Experiment, model: GRPOModel, loader: GRPOLoader, rewards: Rewards) -> None:
        self.model = model
        self.loader = loader
        self.rewards = rewards
        patience = config["trainer"].get("signal_patience", 30)
        samples_every = config["trainer"].get("samples_every", 10)
        self.patience = validate(patience, PositiveInt | None, "trainer.signal_patience") or math.inf
        self.samples_every = validate(samples_every, PositiveInt | None, "trainer.samples_every")
        self.idle_batches = 0  # in a row, in which no group had any signal
        self.has_had_signal = False

    def summary(self, replies: Sequence[Reply]) -> dict[str, float]:
        """Return what to log. A reward's mean leaves out the replies for which it is None."""
        scores = np.array([reply.rewards for reply in replies])
        means = {
            name: float(np.nanmean(column))
            for name, column in zip(self.rewards.sections, scores.T, strict=True)
            if not np.isnan(column).all()
        }
        groups = {reply.index for reply in replies}
        with_signal = {reply.index for reply in replies if reply.advantage}
        unfinished = sum(isinstance(self.model.text_of(reply.tokens), Unfinished) for reply in replies)
        return {
            "reward": float(self.rewards.total(scores).mean()),
            **means,
            "reply_length": count_tokens(replies) / len(replies),
            "entropy": sum(reply.entropy for reply in replies) / count_tokens(replies),
            "no_signal": 1 - len(with_signal) / len(groups),
            "unfinished": unfinished / len(replies),
        }

    def show_samples(self, replies: Sequence[Reply], writer: RunLog, step: int) -> None:
        """Write the replies that `step` learns from, if that is due, and log the one with the highest advantage."""
        if not self.samples_every or (step - 1) // self.loader.repeats % self.samples_every:
            return
        rows: list[JsonObject] = []
        for reply in replies:
            text = self.model.text_of(reply.tokens)
            row: JsonObject = {"text": self.loader.dataset[reply.index].question, "reply": text}
            row["rewards"] = dict(zip(self.rewards.sections, reply.rewards, strict=True))
            rows.append(row | {"advantage": reply.advantage, "unfinished": isinstance(text, Unfinished)})
        writer.write_predictions("train", step, rows)
        best = max(rows, key=lambda row: row["advantage"])
        log.info("A sample at step %d: %r -> %r", step, shorten(best["text"], 100), shorten(best["reply"], 100))

    def check_signal(self, replies: Sequence[Reply], total_steps: int) -> None:
        """Count the batches with none. After trainer.signal_patience the run ends. One that never has any raises."""
        idle_batches = 0 if any(reply.advantage for reply in replies) else self.idle_batches + 1
        self.has_had_signal |= not idle_batches
        problem = f"For {idle_batches} batches, no reply has had a higher reward than another to the same prompt"
        is_whole_run = idle_batches * self.loader.repeats >= total_steps
        if idle_batches >= self.patience or (is_whole_run and self.patience < math.inf):
            advice = "To go on all the same, resume with --set trainer.signal_patience=null."
            message = f"{problem}, so training stops. {self._cause(replies)} {advice}"
            if not self.has_had_signal:
                raise NoSignal(message)
            log.warning("%s", message)
        elif is_whole_run:
            log.warning("%s, so this run has learnt nothing. %s", problem, self._cause(replies))
        self.idle_batches = idle_batches

    def _cause(self, replies: Sequence[Reply]) -> str:
        summary = self.summary(replies)
        if summary["unfinished"] > 0.5:
            return f"{summary['unfinished']:.0%} hit the length limit: raise model.args.generation.max_new_tokens."
        means = [f"{name} {summary[name]:.3g}" for name in self.rewards.sections if name in summary]
        if not means:
            return "Every one of loss.args.rewards returns None."
        found = f"The last batch's means are: {', '.join(means)}."
        if len({(reply.index, *reply.tokens) for reply in replies}) == len({reply.index for reply in replies}):
            return (
                f"{found} Each prompt gets the same reply every time. Unless it is right, raise loss.args.temperature."
            )
        return (
            f"{found} Unless the task is solved, add a reward for coming close to loss.args.rewards, "
            "or first train on examples with the chat recipe."
        )

    def state_dict(self) -> State:
        return {"idle_batches": self.idle_batches, "has_had_signal": self.has_had_signal}

    def load_state_dict(self, state: State) -> None:
        self.idle_batches = state["idle_batches"]
        self.has_had_signal = state["has_had_signal"]


@dataclass
class WatchedIntervals(Intervals):
    """A run whose signal has run out, as when its task is solved, is validated and saved like any finished one."""

    watcher: Watcher

    @property
    def finished(self) -> bool:
        return super().finished or (self.watcher.has_had_signal and self.watcher.idle_batches >= self.watcher.patience)
