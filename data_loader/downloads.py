"""Fetching data files from the web and from the Hugging Face Hub, once."""

import fnmatch
import hashlib
import http.client
import re
import urllib.parse
import urllib.request
from pathlib import Path

from tqdm import tqdm

from utils.errors import DataError, shorten
from utils.files import build_once, cache_folder, sha256_of
from utils.log import log, show_bars
from utils.text_files import local_path


def from_web(url: str, sha256: str | None = None) -> Path:
    parts = urllib.parse.urlsplit(url)
    name = local_path(re.sub(r"[/\\\0]|^[.~]", "_", urllib.parse.unquote(parts.path.rpartition("/")[2])) or "data")
    folder = cache_folder("downloads") / hashlib.sha256(url.encode()).hexdigest()[:16]

    def fetch(partial: Path) -> None:
        log.info("Downloading %s", url)
        try:
            _download(urllib.parse.quote(url, safe="%/:=&?~#+!$,;'@()*[]"), partial / name)
        except (OSError, http.client.HTTPException, ValueError) as error:
            raise DataError(
                f"Could not download {url}: {getattr(error, 'code', '')} {getattr(error, 'reason', error)}.\n"
                f"Fetch it another way and put it at {folder / name}, or set data_loader.args.data_dir to its folder."
            ) from None
        with (partial / name).open("rb") as file:  # a login page must not be cached as if it were the data
            if file.read(500).lstrip().lower().startswith((b"<!doctype html", b"<html")):
                raise DataError(f"{url} is an HTML page, not the data. Use the file's raw address.")
        if sha256 and (actual := sha256_of(partial / name)) != sha256:
            raise DataError(f"{url} has the sha256 {actual}, but data_loader.args.sha256 expects {sha256}.")

    if folder.is_dir() and not any(folder.iterdir()):
        folder.rmdir()  # its file was deleted, to have it fetched again
    return build_once(folder, fetch) / name


def _download(url: str, path: Path) -> None:
    with urllib.request.urlopen(url, timeout=60) as response, path.open("wb") as file:
        size = int(response.headers.get("Content-Length") or 0)
        with tqdm(desc=path.name, total=size or None, unit="B", unit_scale=True, disable=not show_bars()) as bar:
            while chunk := response.read(2**16):
                bar.update(file.write(chunk))
        if file.tell() < size:
            raise OSError(f"the connection closed after {file.tell():,} of {size:,} bytes")


def from_hub(address: str) -> list[Path]:
    """hf://datasets/OWNER/NAME[@REVISION]/PATH, where PATH may be a glob. The client brings the token and cache."""
    import huggingface_hub as hub

    match = re.fullmatch(r"hf://datasets/([^/@]+/[^/@]+)(?:@([^/]+))?/(.+)", address)
    if not match:
        raise DataError(f"{address}: expected hf://datasets/OWNER/NAME, with a file's path in data_files.")
    repo, revision, pattern = match[1], match[2] and urllib.parse.unquote(match[2]), match[3]
    try:
        if not re.search(r"[*?]", pattern):
            return [Path(hub.hf_hub_download(repo, pattern, repo_type="dataset", revision=revision))]
        root = Path(hub.snapshot_download(repo, repo_type="dataset", revision=revision, allow_patterns=pattern))
    except Exception as error:  # the client's errors share no base class, and differ between its versions
        cause = shorten(next(filter(None, str(error).splitlines()), type(error).__name__), 200)
        raise DataError(
            f"Could not fetch {address}: {cause}\nCheck the name, and run `hf auth login` if it is private. With no "
            f"network, run `hf download {repo} --repo-type dataset --local-dir DIR` elsewhere, copy DIR here and "
            "set data_loader.args.data_dir to it."
        ) from None
    files = [file for file in root.rglob("*") if fnmatch.fnmatch(file.relative_to(root).as_posix(), pattern)]
    if not (files := sorted(filter(Path.is_file, files))):
        raise DataError(f"The glob {address} matches nothing.")
    return files
