"""From `data_dir` and a path, glob or list to files on this machine."""

import glob
import importlib
import re
from pathlib import Path

from data_loader import downloads
from data_loader.readers import EXTENSIONS, extension
from data_loader.readers.binary import is_datasets_folder
from utils.config.lookup import definitions
from utils.errors import DataError, listing, suggest
from utils.files import build_once, cache_folder, sha256_of
from utils.log import log
from utils.text_files import local_path


def find_files(data_dir: str | None, patterns: str | list[str], sha256: dict[str, str] | None = None) -> list[Path]:
    """`sha256` maps a name, as written in `patterns` or the file's own, to the checksum that it must have."""
    files = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        stands_alone = "://" in pattern or local_path(pattern).is_absolute()
        base, name = ("", pattern) if stands_alone or not data_dir else (data_dir, pattern)
        address = f"{base.rstrip('/')}/{name}" if base else name
        sums = {key: digest.lower() for key, digest in (sha256 or {}).items()}
        if address.startswith(("https://", "http://")):
            found = [downloads.from_web(address, sums.get(pattern) or sums.get(address.rpartition("/")[2]))]
        elif address.startswith("hf://"):
            found = downloads.from_hub(address)
        elif address.startswith("sample://"):
            sample, _, name = address.removeprefix("sample://").partition("/")
            found = _local(_sample(sample), name)
        elif "://" in address:
            raise DataError(f"{address}: use a folder, https://, hf://datasets/OWNER/NAME or sample://NAME.")
        else:
            found = _local(local_path(base), name)
        for file in found:
            expected = sums.get(pattern) or (None if local_path(pattern).is_absolute() else sums.get(file.name))
            if expected and (actual := sha256_of(file)) != expected:
                raise DataError(f"{file} has the sha256 {actual}, but data_loader.args.sha256 expects {expected}.")
        files += found
    return files


def natural_order(path: Path) -> list[str]:
    """part-2 before part-10, whatever the file system and the locale."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", str(path))]


def _local(folder: Path, pattern: str) -> list[Path]:
    path = folder / local_path(pattern)
    if path.is_dir() and not is_datasets_folder(path):
        inside = [file for file in path.iterdir() if extension(file) in EXTENSIONS and file.name[0] not in ".~"]
        if not inside:
            raise DataError(f"The folder {path} has no {listing(EXTENSIONS, 12)} files. A glob can name others.")
        return sorted(inside, key=natural_order)
    if path.exists():  # so that a name with brackets is taken as it stands
        return [path]
    for attempt in (str(local_path(pattern)), str(local_path(pattern)).replace("[", "[[]")):
        if matches := glob.glob(attempt, root_dir=folder, recursive=True):
            found = [folder / match for match in matches]
            if found := [file for file in found if not file.is_dir() or is_datasets_folder(file)]:
                return sorted(found, key=natural_order)
    problem = f"The glob {path} matches nothing." if re.search(r"[*?]", pattern) else f"There is no file {path}."
    if path.parent.is_dir():
        raise DataError(f"{problem} {suggest(path.name, (file.name for file in path.parent.iterdir()))}")
    raise DataError(f"{problem} Check data_loader.args.data_dir and data_loader.data_files.")


def _sample(name: str) -> Path:
    """sample://NAME is written on first use by the function sample_NAME(folder), anywhere in this package."""
    defined = definitions(importlib.import_module("data_loader"))
    builders = {key.removeprefix("sample_"): values[0] for key, values in defined.items() if key.startswith("sample_")}
    if name not in builders:
        raise DataError(f"sample://{name}: there is no such sample. {suggest(name, builders)}")
    folder = cache_folder("samples") / name
    if not folder.exists():
        log.info("Writing the sample data to %s", folder)
    return build_once(folder, builders[name])
