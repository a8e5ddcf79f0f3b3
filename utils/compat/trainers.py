"""The trainers' methods as earlier releases named them, for subclasses that call or override those."""

import sys

from utils import compat
from utils.run.state import StepLoss
from utils.types import Built


class OldBaseTrainer:
    def __init_subclass__(cls: Built) -> None:
        own = vars(cls).keys()
        if "run_epochs" in own and not hasattr(cls, "_train_step"):  # so this is Trainer itself
            for name in ("_train_epoch", "_train_step", "_evaluate"):
                setattr(cls, name, vars(OldTrainer)[name])
            if cls.__module__ == "trainer.trainer":
                vars(sys.modules[cls.__module__])["__getattr__"] = compat.old_names_of(cls.__module__)
        elif own & {"_train_epoch", "_train_step", "_evaluate"}:  # it gets the loop that calls these
            cls.run_epochs = cls._run_whole_epochs
        if "_save_checkpoint" in own:
            cls.save_checkpoint = lambda self: self._save_checkpoint()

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
        sys.modules["base.base_trainer"].BaseTrainer.save_checkpoint(self)


class OldTrainer:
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
