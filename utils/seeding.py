"""Seeds derived from where the run is, so that no generator state ever needs saving."""

import contextlib
import hashlib
import random
from collections.abc import Iterator

import numpy as np
import torch


def derive_seed(*place: int | str) -> int:
    """A 64-bit seed that is the same on every machine, and unrelated for neighbouring places."""
    key = "/".join(map(str, place)).encode()
    digest = hashlib.blake2b(key, digest_size=8).digest()
    return int.from_bytes(digest, "little")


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


@contextlib.contextmanager
def preserve_cpu_generators() -> Iterator[None]:
    """Whatever the block seeds or draws, the generators that `seed_cpu` sets go on from where they were."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


@contextlib.contextmanager
def preserve_generators() -> Iterator[None]:
    """The same, for the GPUs' generators too."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(preserve_cpu_generators())
        # Reading their state would start CUDA, after which CUDA_VISIBLE_DEVICES has no effect.
        if torch.cuda.is_initialized():
            stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        elif torch.accelerator.is_available() and torch.backends.mps.is_available():
            stack.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        yield
