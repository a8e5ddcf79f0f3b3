"""Seeds derived from where the run is, so that no generator state ever needs saving."""

import hashlib
import random

import numpy as np
import torch


def derive_seed(*place: int | str) -> int:
    """A 64-bit seed that is the same on every machine, and unrelated for neighbouring places."""
    key = "/".join(map(str, place)).encode()
    return int.from_bytes(hashlib.blake2b(key, digest_size=8).digest(), "little")


def generator(*place: int | str) -> np.random.Generator:
    return np.random.default_rng(derive_seed(*place))


def seed_cpu(seed: int) -> None:
    """Seed the global generators of Python, NumPy and torch. Cheap enough to call for each example."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def seed_everything(seed: int) -> None:
    seed_cpu(seed)
    if torch.accelerator.is_available():
        torch.manual_seed(seed)
