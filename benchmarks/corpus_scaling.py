"""Time and memory to prepare a masked-LM corpus, at two sizes, on a first start and on a second.

The corpus is the lines of FILE with their words shuffled, over and over. Linux only, as it reads /proc.
Run from the project's folder: python -m benchmarks.corpus_scaling FILE
"""

import argparse
import multiprocessing
import os
import random
import re
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def write_corpus(source: Path, path: Path, megabytes: int) -> None:
    rng = random.Random(0)
    lines = source.read_text("utf-8").splitlines()
    sentences = [line.split() for line in lines if line.strip()]
    with path.open("wb") as file:
        while file.tell() < megabytes * 10**6:
            words = rng.choice(sentences)
            shuffled = " ".join(rng.sample(words, len(words)))
            file.write(f"{shuffled}\n".encode())


class _MemoryWatcher(threading.Thread):
    """Samples this process's memory, other than mapped file pages, which the system can take back at any time."""

    peak_kilobytes = 0

    def run(self) -> None:
        status = Path("/proc/self/status")
        while match := re.search(r"RssAnon:\s*(\d+)", status.read_text()):
            self.peak_kilobytes = max(self.peak_kilobytes, int(match[1]))
            time.sleep(0.01)


def prepare(corpus: Path, changes: list[str]) -> tuple[float, float, float]:
    """Seconds, CPU seconds and peak megabytes, up to the first batch."""
    # transformers imports a class on first use, which must happen before the clock starts.
    from transformers import AutoTokenizer, PreTrainedTokenizerFast  # noqa: F401

    import data_loader as module_data
    from parse_config import ConfigParser

    watcher = _MemoryWatcher(daemon=True)
    watcher.start()
    settings = [f'data_loader.data_files={{"train": "{corpus}"}}', "trainer.verbosity=0", *changes]
    args = argparse.Namespace(config="configs/masked_lm.json", set=settings)
    config = ConfigParser.from_args(args, training=False)

    wall_start = time.monotonic()
    cpu_start = time.process_time()
    loader = config.init_obj("data_loader", module_data)
    next(loader.steps(1))
    wall_seconds = time.monotonic() - wall_start
    cpu_seconds = time.process_time() - cpu_start

    time.sleep(0.05)  # for the watcher to take a last sample
    return wall_seconds, cpu_seconds, watcher.peak_kilobytes / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--sizes", type=int, nargs="+", default=[20, 200], metavar="MB")
    parser.add_argument("--set", action="append", default=[])
    args = parser.parse_args()

    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FIRELIGHTER_CACHE"] = folder
        for size in args.sizes:
            corpus = Path(folder) / f"{size}.txt"
            write_corpus(args.file, corpus, size)
            for start in ("first", "second"):
                # A new process each time, so that only the cache on disk carries over.
                with ProcessPoolExecutor(1, spawn) as executor:
                    wall, cpu, memory = executor.submit(prepare, corpus, args.set).result()
                print(f"{size} MB, {start} start: {wall:.1f} s ({cpu:.1f} s of CPU), {memory:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
