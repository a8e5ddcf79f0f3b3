"""Fetching data files from the web and from the Hugging Face Hub, once."""

import fnmatch
import hashlib
import http.client
import re
import urllib.parse
import urllib.request
from pathlib import Path

from utils.errors import DataError, shorten
from utils.files import build_once, cache_folder, sha256_of
from utils.log import log, progress_bar
from utils.text_files import local_path

_URL_PUNCTUATION = "%/:=&?~#+!$,;'@()*[]"  # left as it is when spaces and non-ASCII letters are escaped
_HUB_ADDRESS = re.compile(r"hf://datasets/(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<pattern>.+)")


def from_web(url: str, sha256: str | None = None) -> Path:
    """The file's place in the cache. It gets there only once it is whole and has passed the checks."""
    name = _file_name(url)
    url_hash = hashlib.sha256(url.encode()).hexdigest()
    folder = cache_folder("downloads") / url_hash[:16]

    def fetch(partial: Path) -> None:
        log.info("Downloading %s", url)
        try:
            _download(url, partial / name)
        except (OSError, http.client.HTTPException, ValueError) as error:
            status = getattr(error, "code", "")
            reason = getattr(error, "reason", error)
            raise DataError(
                f"Could not download {url}: {status} {reason}.\n"
                f"Fetch it another way and put it at {folder / name}, or set data_loader.args.data_dir to its folder."
            ) from None
        _check_download(url, partial / name, sha256)

    if (folder / name).is_file() and _what_else(folder / name):
        (folder / name).unlink(missing_ok=True)
    if folder.is_dir() and not any(folder.iterdir()):
        folder.rmdir()  # its file was deleted, to have it fetched again
    return build_once(folder, fetch) / name


def _file_name(url: str) -> Path:
    """The last part of the address, changed so that it cannot lead out of its folder or be hidden."""
    url_path = urllib.parse.urlsplit(url).path
    name = urllib.parse.unquote(url_path.rpartition("/")[2])
    safe_name = re.sub(r"[/\\\0]|^[.~]", "_", name)
    return local_path(safe_name or "data")


def _download(url: str, path: Path) -> None:
    escaped_url = urllib.parse.quote(url, safe=_URL_PUNCTUATION)
    with urllib.request.urlopen(escaped_url, timeout=60) as response, path.open("wb") as file:
        if response.status != 200:  # such as 202, from a server that is still preparing the file
            raise OSError(f"the server answered {response.status} {response.reason}, with no file. Try again later")
        size = int(response.headers.get("Content-Length") or 0)
        with progress_bar(path.name, size or None, "B", unit_scale=True) as bar:
            while chunk := response.read(2**16):
                file.write(chunk)
                bar.update(len(chunk))
        if file.tell() < size:
            raise OSError(f"the connection closed after {file.tell():,} of {size:,} bytes")


def _what_else(path: Path) -> str | None:
    """What a server has sent in place of the data, if it has."""
    with path.open("rb") as file:
        head = file.read(1000)
    # Without byte-order marks and the NULs of UTF-16, what we look for is ASCII.
    start = head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n").lower()
    if not head:
        return "an empty file"
    if start.startswith((b"<!doctype html", b"<html")):
        return "an HTML page"
    if start.startswith(b"version https://git-lfs.github.com/spec"):
        return "a Git LFS pointer"
    return None


def _check_download(url: str, path: Path, sha256: str | None) -> None:
    if found := _what_else(path):
        raise DataError(f"{url} is {found}, not the data. Use the address that downloads the file itself.")
    if sha256:
        actual = sha256_of(path)
        if actual != sha256:
            raise DataError(f"{url} has the sha256 {actual}, but data_loader.args.sha256 expects {sha256}.")


def from_hub(address: str) -> list[Path]:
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
            f"Could not fetch {address}: {_first_line(error)}\n"
            "Check the name, and run `hf auth login` if it is private. With no network, run "
            f"`hf download {repo} --repo-type dataset --local-dir DIR` elsewhere, copy DIR here and "
            "set data_loader.args.data_dir to it."
        ) from None

    # The snapshot also holds whatever was fetched from this repository before.
    files = []
    for file in root.rglob("*"):
        name = file.relative_to(root).as_posix()
        if fnmatch.fnmatch(name, pattern) and file.is_file():
            files.append(file)
    if not files:
        raise DataError(f"The glob {address} matches nothing.")
    return sorted(files)


def _first_line(error: Exception) -> str:
    for line in str(error).splitlines():
        if line:
            return shorten(line, 200)
    return type(error).__name__
