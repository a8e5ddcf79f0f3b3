"""Tools for click logs. See recipes/ranking."""

import sys

from recipes.ranking.tools import main
from utils.errors import run_script

if __name__ == "__main__":
    sys.exit(run_script(main))
