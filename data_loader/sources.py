"""From `data_dir` and a path, glob or list to files on this machine."""

import glob
import importlib
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from data_loader.readers import EXTENSIONS
from utils.config.lookup import definitions, folder_definitions
from utils.errors import DataError, format_names, suggest
from utils.files import build_once, cache_folder, sha256_of
from utils.log import log
from utils.options import load_option
from utils.text import downloads
from utils.text.compression import archive_of, extension
from utils.text.files import address_of, is_datasets_folder, local_path, natural_order, stands_alone, subfolders
from utils.text.records import SPLIT_NAMES, split_called
from utils.untrusted import UntrustedPath, untrusted_data_error

_IN_ARCHIVE = re.compile(r"(?P<archive>.+?\.zip)/(?P<member>.+)", re.IGNORECASE)


def find_files(
    data_dir: str | None,
    patterns: str | list[str],
    sha256: dict[str, str] | None = None,
    class_folders: bool = False,
    known: Collection[str] = (),
) -> list[Path]:
    """`sha256` maps a name, as written in `patterns` or the file's own, to the checksum that it must have.

    A folder stands for its data files. With none, or with `class_folders`, it counts as one file itself.
    `known` holds the sha256 of each file that the run has read before.
    """
    if isinstance(patterns, str):
        patterns = [patterns]
    checksums = {name: digest.lower() for name, digest in (sha256 or {}).items()}
    files = []
    for pattern in patterns:
        # An untrusted checkpoint gets only the files whose very content it has seen, which tell it nothing new.
        place = data_dir if data_dir and not stands_alone(pattern) and ".." not in pattern else pattern
        is_untrusted = isinstance(place, UntrustedPath) and not place.startswith("sample://")
        if is_untrusted and "://" in place:
            raise untrusted_data_error(address_of(data_dir, pattern))

        for file in _resolve(data_dir, pattern, checksums, class_folders, known):
            if is_untrusted and sha256_of(file) not in known:
                raise untrusted_data_error(file)
            # A file given by its absolute path, as --data does, is not the config's file of the same name.
            by_name = None if local_path(pattern).is_absolute() else checksums.get(file.name)
            downloads.check_sha256(file, checksums.get(pattern) or by_name, file)
            if archive := archive_of(file):
                downloads.check_sha256(archive, checksums.get(archive.name), archive)
            files.append(file)
    return files


def _resolve(
    data_dir: str | None, pattern: str, checksums: dict[str, str], class_folders: bool, known: Collection[str]
) -> list[Path]:
    """The files that one pattern stands for, fetched or built first if need be."""
    address = address_of(data_dir, pattern)
    if "://" in address and (match := _IN_ARCHIVE.fullmatch(address)):
        archive = _resolve(None, match["archive"], checksums, False, known)[0]
        return _local_files(archive, match["member"])
    if address.startswith(("https://", "http://")):
        file_name = address.partition("?")[0].rpartition("/")[2]
        checksum = checksums.get(pattern) or checksums.get(file_name)
        return [downloads.from_web(address, checksum, known)]
    if address.startswith("hf://"):
        return load_option("hub", address).fetch_data_files(address)
    if address.startswith("sample://"):
        sample, _, inside = address.removeprefix("sample://").partition("/")
        return _local_files(_sample_folder(sample), inside)
    if "://" in address:
        raise DataError(f"{address}: use a folder, https://, hf://datasets/OWNER/NAME or sample://NAME.")
    return _local_files(local_path(data_dir or ""), pattern, class_folders)


def _local_files(folder: Path, pattern: str, class_folders: bool = False) -> list[Path]:
    """`pattern` is a folder of files, a file or a glob."""
    path = folder / local_path(pattern)
    if archive := archive_of(path):
        return load_option("layouts", "Naming a file inside an archive").files_in_archive(archive, path)
    if _is_plain_folder(path) and not class_folders:
        return _data_files_in(path)
    if path.exists():  # so that a name with brackets is taken as it stands
        return [path]
    # Brackets are tried as a set of characters, and then as part of the name.
    for attempt in (pattern, pattern.replace("[", "[[]")):
        matches = [folder / name for name in glob.glob(str(local_path(attempt)), root_dir=folder, recursive=True)]
        if files := list(itertools.filterfalse(_is_plain_folder, matches)):
            return sorted(files, key=natural_order)

    advice = "Check data_loader.args.data_dir and data_loader.data_files."
    if path.parent.is_dir():
        advice = suggest(path.name, os.listdir(path.parent))
    raise DataError(f"There is no file {path}. {advice}")


def _is_plain_folder(path: Path) -> bool:
    """A folder saved by `datasets` counts as one file."""
    return path.is_dir() and not is_datasets_folder(path)


def _data_files_in(folder: Path) -> list[Path]:
    # Excel's lock files start with ~.
    files = [file for file in folder.iterdir() if extension(file) in EXTENSIONS and file.name[0] not in ".~"]
    # bunzip2 -k and xz -k leave the packed file beside the unpacked one.
    files = [file for file in files if file.suffix.lower() not in (".bz2", ".xz") or file.with_suffix("") not in files]

    inner = [path for path in subfolders(folder) if path not in files]
    if inner and not files:
        return [folder]
    if not files:
        raise DataError(f"The folder {folder} has no {format_names(EXTENSIONS, 12)} files. A glob can name others.")
    if len(inner) > 1:
        raise DataError(
            f"{folder} has both data files and folders ({format_names(path.name for path in inner)}). If each folder "
            f"is a class, set data_loader.args.format to \"folders\". Otherwise name the files, as in '{folder}/*.csv'."
        )
    return sorted(files, key=natural_order)


def _sample_folder(name: str) -> Path:
    """sample://NAME is written on first use by the function sample_NAME(folder), in data_loader/ or in a recipe."""
    found = itertools.chain(definitions(importlib.import_module("data_loader")), folder_definitions(f"sample_{name}"))
    builders = {key.removeprefix("sample_"): function for key, function in found if key.startswith("sample_")}
    if name not in builders:
        raise DataError(f"sample://{name}: there is no such sample. {suggest(name, builders)}")
    folder = cache_folder("samples") / name
    if not folder.exists():
        log.info("Writing the sample data to %s", folder)
    return build_once(folder, builders[name])


def by_split(files: list[Path]) -> dict[str, list[Path]]:
    """Return the files of a folder or a glob under the splits that they are named after. Empty if all are of one."""
    root = os.path.commonpath([file.absolute().parent for file in files])
    found = defaultdict(list)
    for file in files:
        words = re.findall("[A-Z]?[a-z]+|[A-Z]+", os.path.relpath(file, root))
        found["+".join({*filter(None, map(split_called, words))})].append(file)
    if len(found) == 1 or found.keys() <= {"train", ""}:
        return {}
    if unclear := [file for name in found.keys() - SPLIT_NAMES.keys() for file in found[name]]:
        raise DataError(
            f"{root} has files that are named after splits, and others: {format_names(unclear, 3)}. "
            "Name the files of each split in data_loader.data_files."
        )
    return found
