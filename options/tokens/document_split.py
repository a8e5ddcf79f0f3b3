"""Holding out documents from a corpus that is too large to list them.

A document is held out by the hash of its text, or of its group. The run keeps the rule and the seed of the hash, so a
text that it has trained on is never held out, wherever in the corpus it then stands.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from base.holding_out import WAY_OUT, check_columns
from utils.errors import ConfigError
from utils.log import log
from utils.types import JsonObject, State

_CHUNK = 2**16  # documents looked at together

# From a seed to int64 [documents, 2]: the hash of each one's text, and of its group or else of its text again.
Hashes = Callable[[int], np.ndarray]


class DocumentSplit:
    """`earlier` is the record of the run that is being resumed or tested, and `record` is the one to keep now.

    A record holds one of four rules:

    threshold   the hashes up to this one are held out
    groups      the hashes that are held out, where there are groups or some documents cannot be chosen
    spacing     evenly spaced documents, as checkpoints of format 1 have them
    keys        the hashes of those evenly spaced documents, which take over once the corpus has changed

    With a group column, `keys` lists the held-out texts as well, as a group can be renamed.
    """

    def __init__(
        self,
        hashes: Hashes,
        columns: Sequence[str],
        amount: float,
        split_seed: int,
        earlier: State | None,
        seen: np.ndarray | None,
    ) -> None:
        """`columns` is the text column, and then any group column. `seen` marks documents that cannot be chosen."""
        if earlier:
            split_seed = earlier.get("split_seed", split_seed)
        self.hashes = hashes(split_seed)
        self.record: State = {"split_seed": split_seed, "columns": list(columns)}
        has_groups = len(columns) > 1

        if not earlier:
            self._choose(amount, has_groups, seen)
        elif "format_1" in earlier:
            self._space_evenly(earlier["format_1"]["amount"] or amount)
        elif "spacing" in earlier and earlier["digest"] == self._digest():
            self.record = dict(earlier)
        else:
            check_columns(earlier, columns)
            self.record = {name: value for name, value in earlier.items() if name not in ("spacing", "digest")}

        if has_groups and not earlier:
            self._fix_held_out_texts()

    def sides(self) -> Iterator[str]:
        """For each document "train", "valid", or "" if it is left out."""
        for start, chunk in self._chunks():
            is_held_out = self._is_held_out(start, chunk)
            sides = np.where(is_held_out, "valid", "train")
            if "keys" in self.record and "spacing" not in self.record:
                sides[is_held_out] = ""  # a held-out group's other texts may have been trained on
                sides[is_in(chunk[:, 0], self.record["keys"].numpy())] = "valid"
            yield from sides.tolist()

    def cache_key(self) -> JsonObject:
        key = {}
        for name, value in self.record.items():
            if isinstance(value, torch.Tensor):
                value = hashlib.sha256(value.numpy().tobytes()).hexdigest()
            key[name] = value
        return key

    def _chunks(self) -> Iterator[tuple[int, np.ndarray]]:
        for start in range(0, len(self.hashes), _CHUNK):
            yield start, self.hashes[start : start + _CHUNK]

    def _is_held_out(self, start: int, chunk: np.ndarray) -> np.ndarray:
        if "threshold" in self.record:
            return chunk[:, 1] <= self.record["threshold"]
        if "groups" in self.record:
            return is_in(chunk[:, 1], self.record["groups"].numpy())
        if "spacing" in self.record:  # one is held out whenever the rounded running total goes up
            totals = np.rint(np.arange(start, start + len(chunk) + 1) * self.record["spacing"])
            return np.diff(totals) > 0
        return is_in(chunk[:, 0], self.record["keys"].numpy())

    def _digest(self) -> str:
        digest = hashlib.sha256()
        for _, chunk in self._chunks():
            digest.update(chunk[:, 0].tobytes())
        return digest.hexdigest()

    def _choose(self, amount: float, has_groups: bool, seen: np.ndarray | None) -> None:
        count = len(self.hashes)
        wanted = int(amount)
        if amount < 1:
            wanted = max(1, round(count * amount))
        if wanted >= count:
            raise ConfigError(
                f"data_loader.args.validation_split: cannot hold out {amount} of {count} documents. "
                "By default, a document is a line or a row."
            )

        candidates = self.hashes[:, 1]
        if seen is not None:
            candidates = candidates[~is_in(candidates, np.unique(candidates[seen]))]
        if not len(candidates):
            raise ConfigError(
                "data_loader.args.validation_split: no document can be held out. Those that --init or a teacher has "
                f"trained on do not count, nor do their groups, unless score_trained_rows is true. {WAY_OUT}"
            )

        has_all = len(candidates) == count
        lowest = int(candidates.min())
        highest = int(candidates.max()) - has_all  # something must be left to train on
        if lowest > highest and has_groups:
            raise ConfigError("data_loader.args.group_column: all the documents are in one group.")
        if lowest > highest:  # every document is the same text, which only score_trained_rows will score
            self._space_evenly(amount)
        elif has_all and not has_groups:
            self.record["threshold"] = _find_threshold(candidates, wanted, lowest, highest)
        else:
            threshold = _find_threshold(candidates, wanted, lowest, highest)
            self.record["groups"] = torch.tensor(np.unique(candidates[candidates <= threshold]))

    def _space_evenly(self, amount: float) -> None:
        if amount >= 1:  # a number of documents
            amount /= len(self.hashes)
        self.record["spacing"] = amount
        self.record["digest"] = self._digest()
        held_out, is_trained = self._held_out_texts()
        self.record["keys"] = torch.tensor(held_out[~is_trained])

    def _fix_held_out_texts(self) -> None:
        """Those of the held-out groups, but for any that a training group has too."""
        held_out, is_trained = self._held_out_texts()
        if shared := is_trained.sum():
            log.info("%d held-out texts are left out, as they also occur in groups for training.", shared)
        self.record["keys"] = torch.tensor(held_out[~is_trained])

    def _held_out_texts(self) -> tuple[np.ndarray, np.ndarray]:
        """Their sorted hashes, and whether each is also that of a training document."""
        parts = [chunk[self._is_held_out(start, chunk), 0] for start, chunk in self._chunks()]
        held_out = np.unique(np.concatenate(parts))
        is_trained = np.zeros(len(held_out), dtype=bool)
        for start, chunk in self._chunks():
            trained = chunk[~self._is_held_out(start, chunk), 0]
            shared = trained[is_in(trained, held_out)]
            is_trained[np.searchsorted(held_out, shared)] = True
        return held_out, is_trained


def _find_threshold(hashes: np.ndarray, wanted: int, low: int, high: int) -> int:
    """Return the number from `low` to `high` with most nearly `wanted` of the hashes at or below it."""
    best = low
    best_error = len(hashes) + wanted
    while low <= high and best_error:
        middle = (low + high) // 2
        count = int(np.count_nonzero(hashes <= middle))
        if count and abs(count - wanted) < best_error:
            best = middle
            best_error = abs(count - wanted)
        if count < wanted:
            low = middle + 1
        else:
            high = middle - 1
    return best


def is_in(values: np.ndarray, sorted_keys: np.ndarray) -> np.ndarray:
    """np.isin, which would sort the keys again for every chunk."""
    return np.searchsorted(sorted_keys, values, "right") > np.searchsorted(sorted_keys, values, "left")
