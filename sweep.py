"""Train many settings of one config, and choose among them on validation data. See options/sweeps."""

import sys
from collections.abc import Sequence

from train import build_trainer
from utils.errors import run_script
from utils.options import load_option


def main(argv: Sequence[str] | None = None) -> None:
    load_option("sweeps", "sweep.py").main(argv, build_trainer)


if __name__ == "__main__":
    sys.exit(run_script(main))
