"""What a person sees of a run: a bar on a terminal or plain lines elsewhere, and a summary at its end."""

import math
import shlex
import time
from typing import Any

import torch
from tqdm import tqdm

from utils.hardware.devices import peak_memory
from utils.hardware.processes import is_main
from utils.log import log, show_bars


def format_scores(scores: dict[str, float]) -> str:
    return "  ".join(f"{name} {value:.4g}" if name == "lr" else f"{name} {value:.4f}" for name, value in scores.items())


class Progress:
    def __init__(self, step: int, total: int) -> None:
        self.first, self.step, self.total = step, step, total
        self.started = time.monotonic()
        self.tokens = self.busy = 0.0  # of the steps alone, leaving out validation and saving
        self.bar = tqdm(total=total, initial=step, unit="step", disable=not show_bars(), leave=False, smoothing=0.05)

    def advance(self, epoch: int, loss: float, tokens: float, seconds: float) -> None:
        self.step, self.tokens, self.busy = self.step + 1, self.tokens + tokens, self.busy + seconds
        self.bar.set_description(f"epoch {epoch}", refresh=False)
        self.bar.set_postfix_str(f"loss {loss:.4f}", refresh=False)
        self.bar.update()

    def line(self, epoch: int, values: dict[str, float]) -> None:
        rate = (self.step - self.first) / max(time.monotonic() - self.started, 1e-9)
        left = tqdm.format_interval((self.total - self.step) / rate) if rate else "?"
        text = f"epoch {epoch}  step {self.step}/{self.total}  {format_scores(values)}  {rate:.2f} steps/s  {left} left"
        log.info(text, extra={"file_only": not self.bar.disable})

    def close(self, device: torch.device) -> None:
        self.bar.close()
        if self.step > self.first:
            speed = f"{self.tokens / self.busy:,.0f} tokens/s, " if self.tokens else ""
            elapsed = tqdm.format_interval(time.monotonic() - self.started)
            memory = peak_memory(device) / 2**20
            log.info(f"{self.step - self.first} steps in {elapsed}: {speed}peak memory {memory:,.0f} MiB.")


def print_summary(trainer: Any, already: bool = False) -> None:
    """The result, where the model is and what to run next. `already` means that there was nothing left to train."""
    if not is_main():
        return
    state, settings, run = trainer.state, trainer.settings, trainer.config.run
    source = shlex.quote(str(trainer.config.resume if run.is_unused else run.path))
    early = f"stopped early, after {state.stale} validations with no improvement" if trainer.out_of_patience else ""
    subject = "This run has already" if already else "Training"
    print(f"{subject} {early or 'finished'} (step {state.step}, epoch {state.epoch}).")
    if state.best is not None:
        print(f"Best {trainer.monitor.name}: {state.best:.4f}, at step {state.best_step}.")
    if not run.is_unused:
        print(f"Model: {run.best if run.best.exists() else run.checkpoint_path(state.step)}")
    if already:
        more = {
            "epochs": state.epoch + 1 if state.epoch >= (settings.epochs or math.inf) else None,
            "max_steps": 2 * state.step if state.step >= (settings.max_steps or math.inf) else None,
            "early_stop": 2 * state.stale if early else None,
        }
        flags = " ".join(f"--set trainer.{key}={value}" for key, value in more.items() if value)
        print(f"To train it further: python train.py -r {source} {flags}")
    print(f"Next: python test.py -r {source}")
