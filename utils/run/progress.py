"""What a person sees of a run: a bar on a terminal or plain lines elsewhere, and a summary at its end."""

import time
from pathlib import Path

import torch

from utils import shell
from utils.errors import printable
from utils.hardware.devices import peak_memory
from utils.hardware.processes import is_main
from utils.log import ProgressBar, log, progress_bar
from utils.run.folder import RunFolder
from utils.run.intervals import Intervals


def format_scores(scores: dict[str, float]) -> str:
    return "  ".join(f"{name} {value:{'.4g' if name == 'lr' else '.4f'}}" for name, value in scores.items())


class Progress:
    def __init__(self, step: int, total: int) -> None:
        self.first_step = step
        self.step = step
        self.total = total
        self.started = time.monotonic()
        self.stepping_since = self.step_started = self.started
        # Of the steps alone, leaving out validation and saving.
        self.tokens = 0.0
        self.seconds = 0.0
        self.bar = progress_bar("", total, "step", initial=step, smoothing=0.05)

    def start_clock(self) -> None:
        """Call as the work on a step begins."""
        self.step_started = time.monotonic()

    def advance(self, epoch: int, loss: float, tokens: float) -> None:
        if self.step == self.first_step:  # the checks and the validation before it say nothing of the time left
            self.stepping_since = self.step_started
        self.step += 1
        self.tokens += tokens
        self.seconds += time.monotonic() - self.step_started
        self.bar.set_description(f"epoch {epoch}", refresh=False)
        self.bar.set_postfix_str(f"loss {loss:.4f}", refresh=False)
        self.bar.update()

    def line(self, epoch: int, values: dict[str, float]) -> None:
        """Where there is a bar, the line goes to train.log alone."""
        elapsed = max(time.monotonic() - self.stepping_since, 1e-9)
        speed = (self.step - self.first_step) / elapsed
        left = "?"
        if speed:
            left = ProgressBar.format_interval((self.total - self.step) / speed)
        text = f"epoch {epoch}  step {self.step}/{self.total}  {format_scores(values)}  {speed:.2f} steps/s"
        log.info(f"{text}  {left} left", extra={"file_only": not self.bar.disable})

    def close(self, device: torch.device) -> None:
        self.bar.close()
        steps = self.step - self.first_step
        if not steps:
            return
        elapsed = ProgressBar.format_interval(time.monotonic() - self.started)
        figures = f"peak memory {peak_memory(device) / 2**20:,.0f} MiB"
        if self.tokens and self.seconds:
            figures = f"{self.tokens / self.seconds:,.0f} tokens/s, {figures}"
        log.info(f"{steps} steps in {elapsed}: {figures}.")


def print_result(
    intervals: Intervals, monitored: str | None, run: RunFolder, resumed_from: Path | None, already: bool
) -> None:
    """The result, where the model is and what to run next. `already` means that there was nothing left to train."""
    if not is_main():
        return
    state = intervals.state
    subject = "Training"
    if already:
        subject = "This run has already"
    outcome = "finished"
    if intervals.out_of_patience:
        outcome = f"stopped early, after {state.bad_validations} validations with no improvement"
    print(f"{subject} {outcome} (step {state.step}, epoch {state.epoch}).")
    if state.best is not None:
        print(printable(f"Best {monitored}: {state.best:.4f}, at step {state.best_step}."))
    if state.best_step == 0:
        print("Training did not beat the model that it started from, so that is the one kept as the best.")

    source = printable(shell.quote(run.path))
    if run.is_unused:  # a lone checkpoint of a finished run
        source = shell.quote(resumed_from)
    elif run.best.exists():
        print(printable(f"Model: {run.best}"))
    else:
        print(printable(f"Model: {run.checkpoint_path(state.step)}"))
    if already:
        print(f"To train it further: python train.py -r {source} {_flags_to_go_on(intervals)}")
    print(f"Next: python test.py -r {source}")


def _flags_to_go_on(intervals: Intervals) -> str:
    state = intervals.state
    flags = []
    if intervals.settings.epochs and state.epoch >= intervals.settings.epochs:
        flags.append(f"--set trainer.epochs={state.epoch + 1}")
    if intervals.out_of_steps:
        flags.append(f"--set trainer.max_steps={2 * state.step}")
    if intervals.out_of_patience:
        flags.append(f"--set trainer.early_stop={2 * state.bad_validations}")
    return " ".join(flags)
