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
    rng, lines = random.Random(0), [line.split() for line in source.read_text("utf-8").splitlines() if line.strip()]
    with path.open("wb") as file:
        while file.tell() < megabytes * 10**6:
            words = rng.choice(lines)
            file.write(f"{' '.join(rng.sample(words, len(words)))}\n".encode())


def prepare(corpus: Path, changes: list[str]) -> tuple[float, float, float]:
    """Seconds, processor seconds, and peak megabytes other than mapped file pages, up to the first batch."""
    import transformers

    import data_loader as module_data
    from parse_config import ConfigParser

    transformers.PreTrainedTokenizerFast, transformers.AutoTokenizer  # noqa: B018 (imported before the clock starts)
    peaks = [0]

    def watch() -> None:
        while match := re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text()):
            peaks[0] = max(peaks[0], int(match[1]))
            time.sleep(0.01)

    threading.Thread(target=watch, daemon=True).start()
    settings = [f'data_loader.data_files={{"train": "{corpus}"}}', "trainer.verbosity=0", *changes]
    config = ConfigParser.from_args(argparse.Namespace(config="configs/masked_lm.json", set=settings), training=False)
    started, processor = time.monotonic(), time.process_time()
    next(config.init_obj("data_loader", module_data).steps(1))
    seconds = time.monotonic() - started, time.process_time() - processor
    time.sleep(0.05)
    return *seconds, peaks[0] / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--sizes", type=int, nargs="+", default=[20, 200], metavar="MB")
    parser.add_argument("--set", action="append", default=[])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FIRELIGHTER_CACHE"] = folder
        for size in args.sizes:
            write_corpus(args.file, corpus := Path(folder) / f"{size}.txt", size)
            for start in ("first", "second"):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                    wall, processor, memory = fresh.submit(prepare, corpus, args.set).result()
                print(f"{size} MB, {start} start: {wall:.1f} s ({processor:.1f} s of CPU), {memory:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
