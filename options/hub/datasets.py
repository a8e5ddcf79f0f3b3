"""Fetching data files from the Hugging Face Hub."""

import fnmatch
import re
import urllib.parse
from pathlib import Path

from utils.errors import DataError, one_line

_HUB_ADDRESS = re.compile(r"hf://datasets/(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<pattern>.+)")


def fetch_data_files(address: str) -> list[Path]:
    """hf://datasets/OWNER/NAME[@REVISION]/PATH, where PATH may be a glob. The client brings the token and cache."""
    import huggingface_hub as hub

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
