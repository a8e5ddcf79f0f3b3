"""Peak memory to convert a click log and train on it, at two sizes, as CSV and in Baidu-ULTR's layout.

Sizes are before compression. Mapped file pages are left out. Linux only, as it reads /proc.
Run from the project's folder: python -m benchmarks.ranking_memory
"""

import argparse
import gzip
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

LAYOUTS = {"log.csv": "RankingLoader", "part-00000.gz": "BaiduULTRLoader"}
SMALL_BERT = {
    "model_type": "bert",
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "hidden_size": 64,
    "intermediate_size": 128,
    "max_position_embeddings": 64,
}


def baidu_line(position: int, title: Iterable[int], abstract: Iterable[int], click: int) -> str:
    texts = ["\x01".join(map(str, ids)) for ids in (title, abstract)]
    return "\t".join(map(str, [position, "0" * 32, *texts, 0, click, *[0] * 26])) + "\n"


def write_log(path: Path, megabytes: int) -> None:
    """Ten results a query, each of 50 random words."""
    rng, words, baidu = random.Random(0), range(20_000), path.suffix == ".gz"
    with gzip.open(path, "wt", 1) if baidu else path.open("w") as file:
        size = file.write("" if baidu else "query_id,query,title,abstract,position,click\n")
        while size < megabytes * 10**6:
            query_id, query = size, rng.choice(words)
            size += file.write(f"{query_id}\t{query}\t\n" if baidu else "")
            for position in range(1, 11):
                title, abstract = rng.choices(words, k=10), rng.choices(words, k=40)
                click = int(rng.random() < 0.5 / position)
                if baidu:
                    size += file.write(baidu_line(position, title, abstract, click))
                else:
                    texts = ",".join(" ".join(map(str, text)) for text in (title, abstract))
                    size += file.write(f"{query_id},{query},{texts},{position},{click}\n")


def peak_of_training(log: Path, loader: str) -> float:
    """In megabytes, of a real train.py. Its batches are small, so that they do not hide the conversion's peak."""
    settings = [f"data_loader.type={loader}", f'data_loader.data_files={{"train": "{log}"}}', "trainer.verbosity=0"]
    settings += ['tokenizer={"type": "word"}', "trainer.max_steps=10", f"trainer.save_dir={log.parent}", "n_gpu=0"]
    settings += [f"model.args={json.dumps({'architecture': SMALL_BERT})}"]
    command = [sys.executable, "train.py", "-c", "configs/ranking.json", "--bs", "1", *(f"--set={s}" for s in settings)]
    peak, environment = 0, os.environ | {"FIRELIGHTER_CACHE": str(log.parent)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak = max(peak, int(found[1]) if found else 0)
            time.sleep(0.01)
    if process.returncode:
        sys.exit(process.returncode)
    return peak * 1024 / 10**6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[20, 200], metavar="MB")
    parser.add_argument("--loaders", nargs="+", choices=LAYOUTS.values(), default=LAYOUTS.values())
    args = parser.parse_args()
    for name, loader in LAYOUTS.items():
        for size in args.sizes if loader in args.loaders else ():
            with tempfile.TemporaryDirectory() as folder:
                write_log(log := Path(folder) / name, size)
                started, peak = time.monotonic(), peak_of_training(log, loader)
                print(f"{loader}, {size} MB: {time.monotonic() - started:.0f} s, peak {peak:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
