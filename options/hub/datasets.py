"""Fetching data files from the Hugging Face Hub."""

import fnmatch
import re
import urllib.parse
from pathlib import Path

from utils.errors import DataError, one_line, require
from utils.files import build_once, cache_folder
from utils.log import log
from utils.options import load_option
from utils.types import Json

_HUB_ADDRESS = re.compile(r"hf://datasets/(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<pattern>.+)")
_DATA_SET = re.compile(r"hf://datasets/([^/@:]+/[^/@:]+)(?::([^/@]+))?(?:@([^/]+))?/?")


def fetch_data_files(address: str) -> list[Path]:
    """hf://datasets/OWNER/NAME[@REVISION]/PATH, where PATH may be a glob. The client brings the token and cache."""
    import huggingface_hub as hub

    if whole := _DATA_SET.fullmatch(address):
        return [_fetch_data_set(address, *whole.groups())]
    match = _HUB_ADDRESS.fullmatch(address)
    if not match:
        raise DataError(f"{address}: expected hf://datasets/OWNER/NAME, with a file's path in data_files.")
    repo, revision, pattern = match.groups()
    if revision:
        revision = urllib.parse.unquote(revision)
    is_glob = re.search(r"[*?]", pattern)
    try:
        if not is_glob:
            return [Path(hub.hf_hub_download(repo, pattern, repo_type="dataset", revision=revision))]
        root = Path(hub.snapshot_download(repo, repo_type="dataset", revision=revision, allow_patterns=pattern))
    except Exception as error:  # the client's errors share no base class, and differ between its versions
        raise DataError(
            f"Could not fetch {address}: {one_line(error, 200)}\n"
            "Check the name, and run `hf auth login` if it is private. With no network, run "
            f"`hf download {repo} --repo-type dataset --local-dir DIR` elsewhere, copy DIR here and "
            "set data_loader.args.data_dir to it."
        ) from None

    # The snapshot also holds whatever was fetched from this repository before.
    files = [
        file
        for file in root.rglob("*")
        if file.is_file() and fnmatch.fnmatch(file.relative_to(root).as_posix(), pattern)
    ]
    if not files:
        raise DataError(f"The glob {address} matches nothing.")
    return sorted(files)


def _fetch_data_set(address: str, repo: str, subset: str | None, revision: str | None) -> Path:
    """Return a folder with its splits and its label names. It is fetched once, so a run keeps its data."""
    load_option("tables", address)  # which reads that folder

    def save(folder: Path) -> None:
        datasets = require("datasets", "data", f"Reading {address}")
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.USE_PARQUET_EXPORT = False  # each asks another host
        try:
            splits = datasets.load_dataset(repo, subset, revision=revision)
        except Exception as error:  # the library's errors share no base class
            raise DataError(
                f"{repo} is no file here, and could not be fetched as a data set: {one_line(error, 300)}\n"
                "Check the name, and run `hf auth login` if it is private. Choose a subset as OWNER/NAME:SUBSET."
            ) from None
        # Some have a test split whose labels are secret, and stored as -1.
        labelled = {name: rows for name, rows in splits.items() if not _is_unlabelled(rows)}
        for name in splits.keys() - labelled.keys():
            log.info("The %s split of %s has no labels, so it is left out.", name, repo)
        datasets.DatasetDict(labelled).save_to_disk(folder)

    return build_once(cache_folder("datasets") / re.sub(r"[^\w.-]", "--", address.removeprefix("hf://datasets/")), save)


def _is_unlabelled(rows: Json) -> bool:
    from datasets import ClassLabel

    return any(isinstance(kind, ClassLabel) and rows.unique(name) == [-1] for name, kind in rows.features.items())
