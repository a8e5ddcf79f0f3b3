"""What is due after a step, by the trainer's settings."""

from dataclasses import dataclass

from utils.config.schema import TrainerSettings
from utils.run.state import RunState
from utils.validation import is_fraction


@dataclass
class Intervals:
    """Every answer follows from `state`, so all processes agree, and so does a resumed run."""

    settings: TrainerSettings
    state: RunState
    steps_per_epoch: int

    @property
    def epoch_ended(self) -> bool:
        return self.state.epoch_step >= self.steps_per_epoch

    @property
    def out_of_epochs(self) -> bool:
        epochs_done = self.state.epoch - (not self.epoch_ended)
        return 0 < (self.settings.epochs or 0) <= epochs_done

    @property
    def out_of_steps(self) -> bool:
        return 0 < (self.settings.max_steps or 0) <= self.state.step

    @property
    def out_of_patience(self) -> bool:
        return 0 < (self.settings.early_stop or 0) <= self.state.bad_validations

    @property
    def finished(self) -> bool:
        return self.out_of_epochs or self.out_of_steps or self.out_of_patience

    def log_is_due(self) -> bool:
        return self.finished or self.epoch_ended or self._completes(self.settings.log_every)

    def validation_is_due(self) -> bool:
        return self.state.step == 0 or self.finished or self._completes(self.settings.eval_every or 1.0)

    def test_is_due(self) -> bool:
        return self._completes_epochs(self.settings.test_period)

    def checkpoint_is_due(self) -> bool:
        if self.finished or self.state.best_step == self.state.step:
            return True
        return self._completes(self.settings.save_every) or self._completes_epochs(self.settings.save_period)

    def _completes(self, interval: float | None) -> bool:
        """Whether the last step completed that many steps, or that fraction of an epoch."""
        if not interval or not self.state.epoch_step:
            return False
        if not is_fraction(interval):
            return self.state.step % interval == 0
        span = interval * self.steps_per_epoch
        done = self.state.epoch_step + 1e-6  # absorbs rounding in `span`
        return self.epoch_ended or done // span > (done - 1) // span

    def _completes_epochs(self, period: int | None) -> bool:
        return bool(period and self.epoch_ended and self.state.epoch % period == 0)
