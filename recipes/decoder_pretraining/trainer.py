"""The loop, with samples of the model's writing. It subclasses Trainer, and so has your edits to that too."""

from typing import cast

import numpy as np
import torch

from base.evaluation import eval_mode
from recipes.decoder_pretraining.loader import PretrainingLoader
from recipes.decoder_pretraining.model import DecoderLM
from trainer import Trainer
from utils.hardware.processes import is_main
from utils.log import log
from utils.seeding import derive_seed


class SamplingTrainer(Trainer):
    def validate(self) -> None:
        super().validate()
        prompts = cast(PretrainingLoader, self.data_loader).sample_prompts
        with self.parallel.whole_model() as model:  # which every process must enter
            if prompts and is_main():
                self.show_samples(cast(DecoderLM, model), list(prompts))

    @torch.no_grad()
    def show_samples(self, model: DecoderLM, prompts: list[str]) -> None:
        """Log a continuation of each. The random numbers are the same each time, so only the weights change them."""
        loader = self.data_loader.for_inputs(prompts)
        batch = loader.load(np.arange(len(prompts)), epoch=0).to(self.device)
        seeds = [derive_seed(loader.seed, "sample", number) for number in batch.indices]
        with eval_mode([model]), self.autocast:
            texts = model.sample(batch.data, seeds)
        rows = [{"text": prompt, "prediction": text} for prompt, text in zip(prompts, texts, strict=True)]
        self.writer.write_predictions("samples", self.state.step, rows)
        for row in rows:
            log.info("Sample: %r", row["text"] + row["prediction"])
