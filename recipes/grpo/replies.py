"""A step's sampled replies, and their cutting into micro-batches."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from base.batching import MicroBatch
from data_loader.text_loader import pad
from recipes.generation.chat_template import common_length
from recipes.grpo.loader import GRPOLoader
from recipes.grpo.model import GRPOModel
from utils.hardware.processes import rank, world_size
from utils.tensors import IGNORE

MOST_TOKENS = 4096  # in a pass, where trainer.micro_batch_tokens sets no limit: a prefix tree's mask has their square


@dataclass
class Reply:
    """It is plain data, as a checkpoint between two updates on one batch holds it."""

    index: int  # of its prompt in the data set
    prompt: list[int]
    tokens: list[int]
    log_probs: list[float]  # of each token, when it was sampled
    entropy: float = 0.0  # summed over the tokens
    reference_log_probs: list[float] = field(default_factory=list)  # if there is a KL term
    rewards: list[float] = field(default_factory=list)  # NaN for None
    advantage: float = 0.0


def count_tokens(replies: Sequence[Reply]) -> int:
    return sum(len(reply.tokens) for reply in replies)


def split_into_passes(replies: Sequence[Reply], model: GRPOModel, loader: GRPOLoader) -> list[list[Reply]]:
    """Return lists that keep to the trainer's limits. A shared beginning counts once, and a first prompt is free."""
    most_prompts, most_tokens = loader.micro_limits
    is_shared = model.shares_prefixes(max((len(reply.prompt + reply.tokens) for reply in replies), default=0))
    passes: list[list[Reply]] = []
    tokens = 0
    before: list[int] = []
    for reply in sorted(replies, key=_sequence):  # which puts it beside the one that it shares most with
        sequence = _sequence(reply)
        tokens += len(sequence) - (common_length(before, sequence) if is_shared else 0)
        prompts = {reply.index, *(other.index for last in passes[-1:] for other in last)}
        if not passes or tokens > (most_tokens or MOST_TOKENS) or len(prompts) > (most_prompts or len(prompts)):
            passes.append([])
            tokens = len(reply.tokens)
        passes[-1].append(reply)
        before = sequence
    return passes


def _sequence(reply: Reply) -> list[int]:
    return reply.prompt + reply.tokens


def own_micro_batches(
    replies: Sequence[Reply], model: GRPOModel, loader: GRPOLoader, temperature: float
) -> list[MicroBatch]:
    """Return this process's part of a step's replies."""
    ordered = sorted(replies, key=_sequence)
    shares = [[ordered[place] for place in places] for places in np.array_split(range(len(ordered)), world_size())]
    passes = [split_into_passes(share, model, loader) for share in shares]
    batches = [as_micro_batch(own, temperature) for own in passes[rank()]]

    # Every process must take part in the step's last backward pass, and under FSDP in every one.
    needed = max(1, *map(len, passes)) if loader.pad_micro_batches else 1
    filler = Reply(0, [0], [0], [0.0], reference_log_probs=[-1e6])  # so that no exponential in its loss overflows
    while len(batches) < needed:
        batches.append(as_micro_batch([filler], temperature, weight=0.0))
    return batches


def as_micro_batch(replies: Sequence[Reply], temperature: float, weight: float = 1.0) -> MicroBatch:
    """Each position predicts the next token. The target has a number for each token of each reply."""
    inputs = [_sequence(reply)[:-1] for reply in replies]
    data = {
        "input_ids": pad(inputs, 0),
        "attention_mask": pad([[1] * len(ids) for ids in inputs], 0),
        "targets": pad([[IGNORE] * (len(reply.prompt) - 1) + reply.tokens for reply in replies], IGNORE),
        "temperature": temperature,
    }
    target = {
        "advantages": torch.tensor([reply.advantage for reply in replies for _ in reply.tokens]),
        "sampled_log_probs": torch.tensor([value for reply in replies for value in reply.log_probs]),
        "reference_log_probs": torch.tensor([value for reply in replies for value in reply.reference_log_probs]),
    }
    tokens = sum(map(len, inputs)) if weight else 0
    return MicroBatch(data, target, [reply.index for reply in replies], tokens, weight)
