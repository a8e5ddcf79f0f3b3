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
from utils.templates import template


def format_scores(scores: dict[str, float]) -> str:
    return "  ".join(f"{name} {value:{'.4g' if name == 'lr' else '.4f'}}" for name, value in scores.items())


class Progress:
    def __init__(self, step: int, total: int) -> None:
        self.first_step = self.step = step
        self.total = total
        self.started = self.step_started = time.monotonic()
        # Of the steps alone, leaving out validation and saving.
        self.tokens = self.seconds = 0.0
        self.bar = progress_bar("", total, "step", initial=step, smoothing=0.05)

    def start_clock(self) -> None:
        """Call as the work on a step begins."""
        self.step_started = time.monotonic()

    def advance(self, epoch: int, loss: float, tokens: float) -> None:
        self.step += 1
        self.tokens += tokens
        self.seconds += time.monotonic() - self.step_started
        self.bar.set_description(f"epoch {epoch}", refresh=False)
        self.bar.set_postfix_str(f"loss {loss:.4f}", refresh=False)
        self.bar.update()

    def line(self, epoch: int, values: dict[str, float]) -> None:
        """Where there is a bar, the line goes to train.log alone."""
        speed = (self.step - self.first_step) / (self.seconds or 1)
        left = ProgressBar.format_interval((self.total - self.step) / speed)
        place = f"epoch {epoch}  step {self.step}/{self.total}"
        text = f"{place}  {format_scores(values)}  {speed:.2f} steps/s  {left} left"
        log.info("%s", text, extra={"file_only": not self.bar.disable})

    def close(self, device: torch.device) -> None:
        self.bar.close()
        if self.seconds:
            elapsed = ProgressBar.format_interval(time.monotonic() - self.started)
            speed = f"{self.tokens / self.seconds:,.0f} tokens/s, " if self.tokens else ""
            memory = peak_memory(device) / 2**20
            log.info(f"{self.step - self.first_step} steps in {elapsed}: {speed}peak memory {memory:,.0f} MiB.")


def print_result(
    intervals: Intervals, monitored: str | None, run: RunFolder, resumed_from: Path | None, already: bool
) -> None:
    """The result, where the model is and what to run next. `already` means that there was nothing left to train."""
    if not is_main():
        return
    page = template("result.txt.jinja", quote=shell.quote)
    model = run.best if run.best.exists() else run.checkpoint_path(intervals.state.step)
    source = resumed_from if run.is_unused else run.path  # the first is a lone checkpoint of a finished run
    print(
        printable(
            page.render(
                run=intervals,
                monitored=monitored,
                model=None if run.is_unused else model,
                source=source,
                already=already,
            )
        )
    )
