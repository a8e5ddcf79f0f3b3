"""Batches of pairs: a prompt with the answer that was chosen, and with the one that was rejected."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from base.batching import MicroBatch
from base.evaluation import Evaluator
from base.experiment import Experiment
from base.seen_rows import token_key
from data_loader.text_loader import note_truncated
from recipes.dpo.pairs import PairReader, PreferencePair
from recipes.dpo.reference import ReferenceModel, folder_of
from recipes.generation.chat_loader import ChatLoader, _Example, _Examples
from recipes.generation.chat_template import common_length
from recipes.generation.conversations import Conversation
from recipes.generation.loader import Generated
from recipes.generation.turns import is_learnt
from utils.errors import ConfigError, DataError
from utils.log import log
from utils.options import load_option
from utils.tensors import host_copy
from utils.types import Json, JsonObject, Nested

_Item = TypeVar("_Item")


@dataclass
class _PairExample(_Example):
    """The chosen answer's example, with the other's."""

    rejected: _Example = field(kw_only=True)
    reference_log_probs: Sequence[float] | None = None  # of the two answers: see reference.py

    @property
    def sides(self) -> tuple[_Example, _Example]:
        return self, self.rejected

    @property
    def key(self) -> int:
        """A hash of all that those depend on."""
        return token_key(np.concatenate([np.r_[side.ids, -1, side.is_learnt, -1] for side in self.sides]))


class _BaselineScorer(Protocol):
    """What options/statistics gives `baselines`."""

    evaluator: Evaluator

    def of_outputs(self, make: Callable[[MicroBatch], Nested], /) -> dict[str, float]: ...


class PreferenceLoader(ChatLoader):
    """The data is as ChatLoader's, with two rows for each pair: the chosen answer's and then the rejected one's.

    The target has the answers' "lengths" and their "reference" log-probabilities, each [pairs, 2].
    """

    takes_pseudo_targets = False

    def __init__(self, chosen_column: str = "chosen", rejected_column: str = "rejected", **options: Json) -> None:
        for name in ("target_column", "generate_limit"):
            if options.get(name):
                raise ConfigError(f"data_loader.args.{name} is for the chat recipe, and has no effect on pairs.")
        self.answer_columns = chosen_column, rejected_column
        super().__init__(**options)

    def read_splits(self, read: Callable[[str], list[_Item]]) -> dict[str, list[_Item]]:
        self.reader = PairReader(**vars(self.reader), answer_columns=self.answer_columns)
        return super().read_splits(read)

    # Tokenizing

    def _examples(self, conversations: list[Conversation], split: str) -> _Examples:
        examples = _Examples()
        lengths = []
        left_out = []
        truncated = 0
        for pair in cast(list[PreferencePair], conversations):
            if not (self._has_reply(pair) and self._has_reply(pair.rejected)):
                left_out.append(pair.place)
                continue
            (chosen, rejected), is_truncated = self._tokenize([pair, pair.rejected])
            truncated += is_truncated
            if np.array_equal(chosen.ids, rejected.ids):
                left_out.append(pair.place)
                continue
            examples.append(_PairExample(**vars(chosen), rejected=rejected))
            shared = common_length(chosen.ids.tolist(), rejected.ids.tolist())  # which the model reads once
            lengths.append(len(chosen.ids) + len(rejected.ids) - shared)

        reason = f"no two answers that differ within {self.max_length} tokens (data_loader.args.max_length)"
        if not examples:
            raise DataError(f"{left_out[0]}: this pair, like all in {split}, has {reason}.")
        if left_out:
            count = f"{len(left_out)} of {len(conversations)} pairs"
            log.info(f"{split}: {count} are left out, as they have {reason}. The first is at {left_out[0]}.")
        note_truncated(split, truncated, len(conversations), "max_length", self.max_length)
        if sample := [example for example in examples[:1000] if len(example.ids) < self.max_length]:
            texts = (message["content"] for example in sample for message in example.conversation.messages)
            self.check_tokens(split, texts, (example.ids for example in sample))

        examples.lengths = np.array(lengths)
        examples.row_keys = self._row_keys([example.conversation for example in examples])
        return examples

    def _tokenize(self, sides: list[Conversation]) -> tuple[list[_Example], bool]:
        """Return an example for each answer, and whether they are truncated."""
        renderings = [self.format.render(side, self.max_length) for side in sides]
        tokens = [(rendering.ids, rendering.is_learnt) for rendering in renderings]
        turn = list(map(is_learnt, sides[0].messages)).index(True)

        # Both get one shorter prompt, which gives way to the answers down to half the room. Then they lose their ends.
        is_long = max(len(ids) for ids, _ in tokens) > self.max_length
        if is_long:
            starts = [learnt.index(True) for _, learnt in tokens]
            answers = [(ids[start:], learnt[start:]) for (ids, learnt), start in zip(tokens, starts, strict=True)]
            room = max(self.max_length - max(len(ids) for ids, _ in answers), self.max_length // 2)
            prompt, _ = self.format.prompt(sides[0], turn, room)
            tokens = [(prompt + ids, [False] * len(prompt) + learnt) for ids, learnt in answers]

        question = sides[0].messages[turn - 1]["content"]
        examples = []
        for side, rendering, (ids, learnt) in zip(sides, renderings, tokens, strict=True):
            kept_ids, kept_learnt = np.array(ids[: self.max_length], np.int32), np.array(learnt[: self.max_length])
            examples.append(_Example(side, kept_ids, kept_learnt, question, rendering.last_reply))
        return examples, is_long

    def _add_prompts(self, examples: list[_Example], turns: list[int], source: str) -> None:
        """Pairs are scored, and only inputs to predict on are replied to."""
        if source == "input":
            super()._add_prompts(examples, turns, source)

    def collate(self, examples: list[_Example]) -> tuple[dict[str, Tensor], dict[str, Nested]]:
        pairs = [example for example in examples if isinstance(example, _PairExample)]
        if not pairs:
            return super().collate(examples)
        data, _ = super().collate([side for pair in pairs for side in pair.sides])
        lengths = [[int(side.is_learnt.sum()) for side in pair.sides] for pair in pairs]
        target: dict[str, Nested] = {"lengths": torch.tensor(lengths)}
        if all(pair.reference_log_probs for pair in pairs):
            target["reference"] = torch.tensor([pair.reference_log_probs for pair in pairs])
        return data, target

    def show_example(self) -> str:
        pair = cast(_PairExample, self.dataset[self.sampler[0]])
        chosen, rejected = (ChatLoader.show_example(self.for_evaluation([side])) for side in pair.sides)
        return f"Chosen: {chosen}\nRejected: {rejected}"

    # Testing and predicting

    def prepare_scoring(self, evaluator: Evaluator, config: Experiment) -> None:
        """Give the pairs that test.py scores their reference. A model that has taken no step is its own."""
        if not isinstance(self.dataset[0], _PairExample):
            return
        reference = ReferenceModel(folder_of(config))
        if is_trained := bool(config.checkpoint and config.checkpoint["step"]):
            reference.load_state_dict(config.stored["stateful"]["reference"])
        for indices in (self.sampler, range(len(self.dataset))):  # those that are left out get predictions too
            reference.add_to_pairs(evaluator, indices, is_trained)

    def by_example(self, output: Nested, batch: MicroBatch) -> Sequence[tuple[Nested, Nested]]:
        split_by_rows = load_option("statistics").split_by_rows
        pairs = len(batch.indices)
        return list(zip(split_by_rows(output, [2] * pairs), split_by_rows(batch.target, [1] * pairs), strict=True))

    def baselines(self, scorer: _BaselineScorer) -> dict[str, dict[str, float]]:
        """Return the accuracy of a rule that reads neither answer."""

        def shorter_is_better(batch: MicroBatch) -> Nested:
            target = batch.to(scorer.evaluator.device).target
            return {"answers": (target["reference"] - target["lengths"]).flatten()}

        scores = scorer.of_outputs(shorter_is_better)
        return {"the shorter answer wins": {name: scores[name] for name in scores.keys() & {"reward_accuracy"}}}

    def readable(self, output: list[Generated] | Mapping[str, Tensor], batch: MicroBatch) -> list[JsonObject | None]:
        """An input's prediction is the reply to it, and a pair's is the answer with the higher reward."""
        if not isinstance(output, Mapping):
            return super().readable(output, batch)
        rows: list[JsonObject | None] = []
        for index, log_probs in zip(batch.indices, host_copy(output["answers"]).view(-1, 2).tolist(), strict=True):
            pair = cast(_PairExample, self.dataset[index])
            chosen, rejected = np.subtract(log_probs, pair.reference_log_probs or math.nan).tolist()
            rows.append(
                {
                    "text": pair.question,
                    "prediction": pair.reference if chosen > rejected else pair.rejected.reference,
                    "chosen_log_prob": log_probs[0],
                    "rejected_log_prob": log_probs[1],
                    "chosen_log_ratio": chosen,
                    "rejected_log_ratio": rejected,
                }
            )
        return rows
