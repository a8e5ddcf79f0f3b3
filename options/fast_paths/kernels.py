"""trainer.compile and trainer.use_kernels: code that is built or fetched for the device."""

import os
import shutil
import sys

import torch
from torch import nn

from utils.errors import ConfigError, one_line


def check_can_compile(device: torch.device) -> None:
    """torch builds C++ for a CPU, and a small C launcher for a GPU's kernels."""
    variable, names = "CXX", ["g++"]
    if sys.platform == "darwin":
        names = ["clang++"]
    elif sys.platform == "win32":
        names = ["cl"]
    elif device.type == "cuda":
        variable, names = "CC", ["gcc", "clang"]
    if variable in os.environ:
        names = [os.environ[variable]]
    if not any(map(shutil.which, names)):
        remedy = f"Install one or name it in {variable}, or set trainer.compile to false"
        raise ConfigError(f"trainer.compile needs a compiler, and there is no {names[0]} here. {remedy}.")


def use_hub_kernels(model: nn.Module) -> None:
    """Here and not when the model is loaded, so that a resumed run has them too."""
    transformer = next((module for module in model.modules() if hasattr(module, "set_use_kernels")), None)
    if transformer is None:
        raise ConfigError("trainer.use_kernels: no part of this model is one of transformers'.")
    try:
        transformer.train().set_use_kernels(True)  # type: ignore[operator]
    except Exception as error:  # the kernels package has classes of its own
        raise ConfigError(f"trainer.use_kernels needs the kernels package and the Hub: {one_line(error)}") from None
