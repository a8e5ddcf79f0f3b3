"""Changes to the whole process that cannot be undone. The scripts make them, and train() and load() do not."""

import torch
from tqdm import tqdm

from utils.log import ProgressBar
from utils.options import has_option, load_option


def tune_process(n_gpu: int) -> None:
    # With its own lock, a library's progress bar would start a helper process, which SIGUSR1 would kill.
    tqdm.set_lock(ProgressBar.get_lock())
    if has_option("fast_paths") and not (n_gpu and torch.cuda.is_available()):
        load_option("fast_paths").tune_for_cpu()
