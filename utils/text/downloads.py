"""Fetching data files from the web, once."""

import hashlib
import http.client
import json
import re
import urllib.parse
import urllib.request
from pathlib import Path

from utils.errors import DataError, one_line
from utils.files import build_once, cache_folder, is_free, sha256_of
from utils.log import log, progress_bar
from utils.text.files import check_is_data, local_path

_URL_PUNCTUATION = "%/:=&?~#+!$,;'@()*[]"  # left as it is when spaces and non-ASCII letters are escaped


def from_web(url: str, sha256: str | None = None) -> Path:
    """Return the file's place in the cache. It gets there only once it is whole and has passed the checks."""
    # The last part of the address, changed so that it cannot lead out of its folder or be hidden.
    last_part = urllib.parse.unquote(urllib.parse.urlsplit(url).path.rpartition("/")[2])
    name = local_path(re.sub(r"[/\\\0]|^[.~]", "_", last_part) or "data")
    folder = cache_folder("downloads") / hashlib.sha256(url.encode()).hexdigest()[:16]

    def fetch(partial: Path) -> None:
        log.info("Downloading %s", url)
        try:
            _download(url, partial / name)
        except (OSError, http.client.HTTPException, ValueError) as error:
            raise DataError(
                f"Could not download {url}: {one_line(error)}.\n"
                f"Fetch it another way and put it at {folder / name}, or set data_loader.args.data_dir to its folder."
            ) from None
        with (partial / name).open("rb") as file:
            start = file.read(1000)
        if not start:
            raise DataError(f"{url} is an empty file, not the data. Use the address that downloads the file itself.")
        check_is_data(url, start.decode(json.detect_encoding(start), "ignore"))
        check_sha256(partial / name, sha256, url)

    if folder.is_dir() and is_free(folder):
        folder.rmdir()  # its file was deleted, to have it fetched again
    return build_once(folder, fetch) / name


def _download(url: str, path: Path) -> None:
    """urlretrieve would wait for ever on a silent server, and take a 202 for the file."""
    with urllib.request.urlopen(urllib.parse.quote(url, safe=_URL_PUNCTUATION), timeout=60) as response:
        if response.status != 200:
            raise OSError(f"the server answered {response.status} {response.reason}, with no file. Try again later")
        with path.open("wb") as file, progress_bar(path.name, response.length, "B", unit_scale=True) as bar:
            while chunk := response.read(2**16):
                bar.update(file.write(chunk))
        if response.length:
            raise OSError(f"the connection closed with {response.length:,} bytes still to come")


def check_sha256(path: Path, expected: str | None, name: object) -> None:
    if expected and (actual := sha256_of(path)) != expected:
        raise DataError(f"{name} has the sha256 {actual}, but data_loader.args.sha256 expects {expected}.")
