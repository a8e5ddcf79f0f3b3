"""Whether a teacher fits its student."""

import re

import numpy as np
import torch
from torch import nn

from base import BaseDataLoader
from base.batching import longest_first
from base.builder import describe
from options.distillation.divergences import predicted_count, predicted_logits
from options.distillation.hooks import is_for_encoder_decoder
from options.distillation.quiet import silenced
from options.distillation.teacher import LABEL_ARGUMENTS, Teacher
from options.distillation.unlabelled import tokens_at
from utils.errors import ConfigError, format_names, is_out_of_memory, one_line
from utils.log import log
from utils.seeding import preserve_generators
from utils.tensors import call


def label_columns(teacher: Teacher, loader: BaseDataLoader, given_names: list[str] | None) -> list[int] | None:
    """For each of the student's labels, the teacher's output of that name. None where outputs have no names."""
    description = describe(loader)
    wanted = next((description[name] for name in LABEL_ARGUMENTS if name in description), None)
    if not wanted or not teacher.label_names:
        return None
    names = given_names or [re.sub(r"^LABEL_(\d+)$", r"\1", name) for name in teacher.label_names]
    if len(names) != len(teacher.label_names):
        raise ConfigError(f"trainer.teacher.label_names has {len(names)} names for {len(teacher.label_names)} outputs.")
    if len(names) == len(wanted) == 1:  # a number, which is called after its column
        return [0]

    columns = {name.casefold(): column for column, name in enumerate(names)}
    columns |= {name: column for column, name in enumerate(teacher.label_names) if not given_names}
    columns |= {name: column for column, name in enumerate(names)}
    if missing := [name for name in wanted if name not in columns and name.casefold() not in columns]:
        raise ConfigError(
            f"trainer.teacher: it has no output for {format_names(missing)}. "
            f"Its labels are {format_names(teacher.label_names)}. "
            "If those are yours by other names, list yours in that order as trainer.teacher.label_names."
        )
    chosen = [columns.get(name, columns.get(name.casefold(), 0)) for name in wanted]
    if unused := [name for column, name in enumerate(names) if column not in chosen]:
        if "O" in wanted and any(re.match(r"[SELU]-", name) for name in unused):
            raise ConfigError(
                f"trainer.teacher: its tags, such as {format_names(unused, 3)}, are not BIO as the student's "
                "outputs are. Fine-tune it here, and give that run as checkpoint."
            )
        log.info("The student lacks the teacher's labels %s, so those outputs are left out.", format_names(unused))
    return chosen


def check_reads_same_tokens(teacher: Teacher, loader: BaseDataLoader) -> None:
    """To be compared token by token, the teacher is given the student's batches."""
    writes_text = loader.takes_pseudo_targets
    remedy = "Give the student the teacher's tokenizer."
    if writes_text:
        remedy = "To learn from its texts alone, set trainer.teacher.weight to 0 and pseudo_targets to true."
    if _vocabulary(teacher.loader) != _vocabulary(loader):
        raise ConfigError(f"trainer.teacher: token-level distillation needs one vocabulary, and its differs. {remedy}")
    if is_for_encoder_decoder(teacher.loader) != is_for_encoder_decoder(loader):
        raise ConfigError(f"trainer.teacher: of it and the student, only one is an encoder-decoder. {remedy}")
    if writes_text and not loader.history.checkpoint and _sample_prompt(teacher.loader) != _sample_prompt(loader):
        raise ConfigError(
            "trainer.teacher: it would be given the student's prompts, but has another prompt or chat template. "
            f"Give the student the teacher's, in data_loader.args. {remedy}"
        )


def _vocabulary(loader: BaseDataLoader) -> dict[str, int] | None:
    if loader.tokenizer is None:
        return None
    return loader.tokenizer.get_vocab()


def _sample_prompt(loader: BaseDataLoader) -> list[int]:
    with silenced():
        return tokens_at(loader.for_inputs(["a"]), 0).tolist()


def check_has_logits(teacher: nn.Module, student: nn.Module, loader: BaseDataLoader, device: torch.device) -> None:
    """On the longest example: that the teacher gives a distribution for each thing that is predicted."""
    indices = longest_first(np.asarray(loader.sampler), loader.lengths)[:1]
    batch = loader.load(indices, epoch=1).to(device)
    problem = f"trainer.teacher cannot teach a {type(student).__name__}: it needs logits for each row or labelled token"
    try:
        with torch.no_grad(), preserve_generators():
            logits = predicted_logits(call(teacher, batch.data), batch)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        problem += f", and enough positions for the longest example, of {batch.tokens} tokens"
        raise ConfigError(f"{problem}. {one_line(error)}") from None
    if logits.ndim != 2 or len(logits) != predicted_count(batch) or logits.shape[1] < 2:
        raise ConfigError(f"{problem}, and gave {list(logits.shape)} for one example.")
