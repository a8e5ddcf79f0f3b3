"""Training speed beside transformers' Trainer, TRL and Lightning. Run it with python -m benchmarks.speed"""

import importlib
import logging
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor

from utils.types import Json


def _call(module: str, function: str, *args: object) -> Json:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    return getattr(importlib.import_module(f"benchmarks.speed.{module}"), function)(*args)


def in_new_process(*call: Json) -> Json:
    """So that each run has its own imports, allocator and peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_call, *call).result()
