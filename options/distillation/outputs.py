"""What the teacher computes before training: a classifier's logits, or a generator's pseudo-targets.

Each batch's result is a file in the cache, named by all that decides it. So the work can be stopped and taken up
again, and other runs with the same teacher share it.
"""

import contextlib
import hashlib
import itertools
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor

from base import BaseDataLoader
from base.batching import MicroBatch
from base.builder import describe
from base.precision import scoring_autocast
from options.distillation.hooks import Generator
from options.distillation.rows import TaughtLoader
from options.distillation.teacher import Teacher
from utils.errors import ConfigError, DataError
from utils.files import atomic_write, cache_folder, to_json
from utils.hardware.devices import precision_of
from utils.hardware.processes import all_gather, world_size
from utils.log import log, progress_bar
from utils.seeding import derive_seed, preserve_generators, seed_everything
from utils.tensors import call, for_scoring, logits_of, tensors_in
from utils.types import Built, JsonObject, Unfinished

# The teacher's batches are the same on any hardware, as its samples depend on them.
BATCH_SIZE = 32
BATCH_TOKENS = 8192


def classifier_logits(teacher: Teacher, loader: TaughtLoader) -> Tensor:
    """[the loader's data set, the teacher's outputs], with zeros for the rows that are not trained on."""
    inputs = [item for index in loader.labelled for item in loader.own.inputs_at(index)]
    for unlabelled in loader.versions:
        inputs += [item for index in unlabelled.sampler for item in unlabelled.inputs_at(index)]
    rows = _for_each_input(teacher, inputs, "forward", seed=0)
    if len(rows) != loader.n_samples:
        raise ConfigError("trainer.teacher: of it and the student, only one reads pairs of texts.")
    logits = torch.zeros(len(loader.dataset), len(rows[0]))
    logits[loader.sampler] = torch.stack(rows)
    return logits


def inputs_to_write_for(
    loader: BaseDataLoader, rows: np.ndarray, unlabelled: BaseDataLoader | None, settings: bool | JsonObject | None
) -> list[object]:
    """Each distinct input of the unlabelled rows, and with trainer.teacher.pseudo_targets of the labelled ones."""
    inputs = []
    if settings not in (None, False):
        inputs += [item for index in rows for item in loader.inputs_at(index)]
    if unlabelled:
        inputs += [item for index in unlabelled.sampler for item in unlabelled.inputs_at(index)]
    return list({repr(item): item for item in inputs}.values())


def pseudo_targets(
    teacher: Teacher, inputs: Sequence[object], settings: bool | JsonObject | None, seed: int
) -> list[list[str]]:
    """For each of num_return_sequences, a text for each input."""
    if not inputs:
        return []
    model = cast(Generator, teacher.model)
    if settings and isinstance(settings, dict):
        model.decode_with(settings, "trainer.teacher.pseudo_targets")
    if not model.decoding["do_sample"]:
        seed = 0
    written = _for_each_input(teacher, inputs, "predict", seed, model.decoding)
    by_input = [[Unfinished(text) if is_cut else text for text, is_cut in texts] for texts in written]
    return [list(version) for version in zip(*by_input, strict=True)]


def _for_each_input(
    teacher: Teacher, inputs: Sequence[object], method: str, seed: int, settings: JsonObject | None = None
) -> list[Built]:
    """What the model's `method` gives for each, in order. Processes take batches in turn, and all get the result."""
    try:
        loader = teacher.loader.for_inputs(inputs)
    except DataError as error:
        raise DataError(f"trainer.teacher: {error}") from None
    loader.eval_batch_size = BATCH_SIZE
    loader.eval_max_tokens = BATCH_TOKENS
    autocast = scoring_autocast(teacher.model, loader, teacher.device, teacher.precision, left_fp16=False)
    key = [teacher.identity["checksum"], describe(teacher.model), method, settings, seed, precision_of(autocast)]
    folder = cache_folder("teacher") / hashlib.sha256(to_json(key).encode()).hexdigest()[:24]

    found: dict[int, object] = {}
    has_begun = False
    with progress_bar("teacher", len(loader), "batch", delay=1) as bar, preserve_generators():
        for (batch,) in loader.steps(0):
            path = folder / f"{_digest(batch)}.pt"
            results = _read(path)
            if results is None:
                if not has_begun:
                    _announce(loader, len(found), folder)
                has_begun = True
                seed_everything(derive_seed(seed, path.name))
                with torch.no_grad(), autocast:
                    results = _compute(teacher, batch, method)
                with atomic_write(path) as file:
                    torch.save(results, file)
            found.update(zip(batch.indices, results, strict=True))
            bar.update(world_size())
    everything = dict(itertools.chain.from_iterable(part.items() for part in all_gather(found)))
    return [everything[index] for index in range(loader.n_samples)]


def _announce(loader: BaseDataLoader, done: int, folder: Path) -> None:
    message = f"Running the teacher on {loader.n_samples:,} inputs"
    if done:
        message += f", of which {done * world_size():,} are done"
    log.info("%s. Its outputs are kept in %s, so the same command goes on from where this stops.", message, folder)


def _compute(teacher: Teacher, batch: MicroBatch, method: str) -> Tensor | list[list[tuple[str, bool]]]:
    """Logits, or for each input its texts and whether each was cut short."""
    data = batch.to(teacher.device).data
    if method == "forward":
        return for_scoring(logits_of(call(teacher.model, data)))
    written = [[texts] if isinstance(texts, str) else texts for texts in getattr(teacher.model, method)(data)]
    return [[(str(text), isinstance(text, Unfinished)) for text in texts] for texts in written]


def _digest(batch: MicroBatch) -> str:
    """Of the tokens, which stand for the texts, the tokenizer, the prompt and the length limit."""
    values = [tensor.tolist() for tensor in tensors_in(batch.data)]
    return hashlib.sha256(repr(values).encode()).hexdigest()[:24]


def _read(path: Path) -> Built:
    """None if it is missing or damaged."""
    with contextlib.suppress(Exception), zipfile.ZipFile(path) as archive:
        if not archive.testzip():  # torch.load does not verify the checksums that it wrote
            return torch.load(path, weights_only=True)
    return None
