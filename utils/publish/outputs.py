"""Writing results where the user says, without harm to what is there."""

import contextlib
import glob
import itertools
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from utils.config.paths import args_of
from utils.errors import UserError
from utils.files import atomic_write, sha256_of, write_lines_to, writing
from utils.log import log
from utils.run.resume import CheckpointSource
from utils.run.trust import texts_in
from utils.text.compression import archive_of
from utils.text.files import local_path
from utils.types import Config, JsonObject

TEST_RESULTS = (
    "metrics.json",
    "predictions.jsonl",
    "report.html",
    "tested.json",
    "intervals.json",
    "resamples.json",
    "baselines.json",
    "label_errors.jsonl",
)


def files_of_run(source: CheckpointSource, config: Config) -> list[Path]:
    """Return the checkpoint, its run's records, and whatever it or the loader's settings may name as a data file."""
    files = [source.path, *source.path.parent.glob("*.pth")] if source.path else []
    if source.run_dir:
        files += [source.run_dir.path / name for name in ("config.json", "run.json", "metrics.jsonl", "train.log")]

    data_dir = local_path(str(args_of(config, "data_loader").get("data_dir") or "."))
    recorded = [list(digests) for digests in (source.checkpoint or {}).get("data_files", {}).values()]
    for name in texts_in([config["data_loader"], recorded]):
        if "\0" not in name:
            files += [
                local_path(name),
                data_dir / local_path(name),
                *map(Path, glob.glob(str(data_dir / local_path(name)))),
            ]
    return files


def check_spares_run(output: Path, source: CheckpointSource, config: Config, inputs: Iterable[Path] = ()) -> None:
    """Refuse to write over a file of the run or of its data, or over one of `inputs`."""
    recorded = texts_in((source.checkpoint or {}).get("data_files"))
    # Data files are also known by their content, as their paths are relative to where the run was started.
    is_copy = output.is_file() and sha256_of(output) in recorded
    check_is_none_of(output, [output] if is_copy else [*inputs, *files_of_run(source, config)])


def check_is_none_of(output: Path, files: Iterable[Path]) -> None:
    """Under any name: a link, or another spelling of the path."""
    for file in files if output.is_file() else ():
        file = archive_of(file) or file
        if os.path.isfile(file) and output.samefile(file):
            raise UserError(f"Writing {output} would overwrite an input, or a file of the run. Give -o another place.")


@contextlib.contextmanager
def output_file(path: Path) -> Iterator[IO[bytes]]:
    """As the shell's > would, it writes through links and pipes and keeps a file's mode. A plain file is replaced
    only once the new one is whole."""
    if path.exists() and (not path.is_file() or path.stat().st_nlink > 1 or not os.access(path, os.W_OK)):
        with writing(path), path.open("wb") as file:
            yield file
        return
    target = Path(os.path.realpath(path))
    with atomic_write(target) as file:
        if target.exists():
            shutil.copymode(target, file.name)
        yield file


def write_output_lines(path: Path, lines: Iterable[str]) -> None:
    with output_file(path) as file:
        write_lines_to(file, lines)


def move_other_results_aside(folder: Path, tested: JsonObject) -> None:
    """`folder` is about to get the results of `tested`. Those of other data, weights or settings are kept beside it."""
    try:
        earlier = json.loads((folder / "tested.json").read_bytes())
    except (OSError, ValueError):
        return
    if earlier == tested:
        return
    places = (folder.with_name(f"{folder.name}_{number}") for number in itertools.count(1))
    place = next(place for place in places if not os.path.lexists(place))
    with writing(place):
        place.mkdir()
        for name in TEST_RESULTS:  # the folder may hold files of the user's too
            with contextlib.suppress(FileNotFoundError):
                (folder / name).rename(place / name)
    log.info("The earlier results, on %s at step %s, are now in %s", earlier.get("data"), earlier.get("step"), place)
