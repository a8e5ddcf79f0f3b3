"""The trainers' methods as earlier releases named them, for subclasses that call or override those."""

import pkgutil

from utils.run.state import StepLoss
from utils.types import Built


class OldBaseTrainer:
    @property
    def out_of_patience(self: Built) -> bool:
        return self.timetable.out_of_patience

    def _end_step(
        self: Built, sums: dict[str, float], counts: dict[str, float], tokens: float = 0, **logged: float
    ) -> None:
        self.record({"loss": StepLoss(sums, counts, tokens), **logged})
        self._validate_and_save()

    def _last_good(self: Built) -> str:
        return self.last_good_checkpoint()

    def _save_checkpoint(self: Built) -> None:
        self.save_checkpoint()


class OldTrainer:
    def __init_subclass__(cls: Built) -> None:
        """A subclass that overrides one of these gets the loop that calls them."""
        if not vars(cls).keys() & {"_train_epoch", "_train_step", "_evaluate"}:
            return
        old_loop = pkgutil.resolve_name("base:BaseTrainer").train
        if "train" not in vars(cls):
            cls.train = old_loop
        elif "_train_epoch" not in vars(cls):
            raise TypeError(f"{cls.__name__}: override train_step and validate, not _train_step and _evaluate.")

    def _train_epoch(self: Built, epoch: int) -> None:
        self.model.train()
        for micro_batches in self.data_loader.steps(epoch, self.state.epoch_step):
            self._train_step(micro_batches)
            if self.finished:
                break

    def _train_step(self: Built, micro_batches: list[object]) -> None:
        self.start_step()
        self.record(self.train_step(micro_batches))
        self._validate_and_save()

    def _evaluate(self: Built, split: str) -> dict[str, float]:
        if split not in self.eval_loaders:
            return {}
        return self.score(split)
