"""Knowing the rows that a model's weights have seen, so that none of them is scored as held out.

A row is known by hashes: one of its text, and one of the token ids that the model gets, which copies share if the
tokenizer cannot tell them apart. A checkpoint keeps them for every row that its weights or teachers have seen.
"""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np

LEFT_OUT = "trained_rows_left_out"  # the name under which the scores give their number
NO_KEYS = np.zeros(0, dtype=np.int64)


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little", signed=True)


def text_key(*texts: str) -> int:
    """Return a signed 64-bit hash, the same on every machine."""
    return _hash("\0".join(texts).encode(errors="surrogatepass"))


def token_key(ids: Sequence[int] | np.ndarray) -> int:
    return _hash(np.asarray(ids, dtype="<i4").tobytes())


def row_keys(text_keys: Iterable[int], token_ids: Iterable[Sequence[int] | np.ndarray]) -> np.ndarray:
    """Return int64 [rows, 2], for a data set's attribute of this name."""
    return np.stack([np.fromiter(text_keys, np.int64), np.fromiter(map(token_key, token_ids), np.int64)], axis=1)


def is_seen(keys: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Return for each row of `keys` whether any of them is among `seen`."""
    return np.asarray(np.isin(keys, seen).any(1))
