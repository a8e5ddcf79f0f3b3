"""Processor seconds to read a table in each text format, at two sizes. Run: python -m benchmarks.readers"""

import argparse
import csv
import json
import tempfile
import time
from pathlib import Path

from data_loader.readers import read_records

ROW = {"text": 'She said "the café is closed", and then she went home for the day.', "label": "7"}
SIZES = (50_000, 500_000)


def write(path: Path, count: int) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        if path.suffix == ".jsonl":
            file.write(f"{json.dumps(ROW)}\n" * count)
        elif path.suffix == ".json":
            json.dump([ROW] * count if path.stem == "records" else {k: [v] * count for k, v in ROW.items()}, file)
        else:
            csv.writer(file, delimiter="," if path.suffix == ".csv" else "\t").writerows([ROW, *[ROW.values()] * count])


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| File |", " | ".join(f"{count:,} rows" for count in SIZES), "|\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        for name in ("quoted.csv", "quoted.tsv", "lines.jsonl", "records.json", "columns.json"):
            seconds = []
            for count in SIZES:
                write(path := Path(folder) / name, count)
                started = time.process_time()
                assert sum(row == ROW for row in read_records(path, columns=list(ROW))) == count
                seconds.append(time.process_time() - started)
            print(f"| `{name}` |", " | ".join(f"{value:.2f} s" for value in seconds), "|")


if __name__ == "__main__":
    main()
