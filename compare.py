"""Compare runs: the settings that differ, their scores, and whether a difference is real. See options/statistics."""

import sys
from collections.abc import Sequence

from utils.errors import run_script
from utils.options import load_option


def main(argv: Sequence[str] | None = None) -> None:
    load_option("statistics", "compare.py").compare_runs(argv)


if __name__ == "__main__":
    sys.exit(run_script(main))
