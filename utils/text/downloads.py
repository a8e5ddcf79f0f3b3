"""Fetching data files from the web. The cache keeps each version of a file that has been seen at an address."""

import base64
import hashlib
import http.client
import json
import re
import urllib.parse
import urllib.request
from collections.abc import Collection
from pathlib import Path

from utils.addresses import with_secrets, without_secrets
from utils.errors import DataError, RunError, one_line
from utils.files import build_once, cache_folder, sha256_of
from utils.log import log, progress_bar
from utils.text.files import check_is_data, local_path

_URL_PUNCTUATION = "%/:=&?~#+!$,;'@()*[]"  # left as it is when spaces and non-ASCII letters are escaped
_ETAG = ".etag"  # beside each version: what the server calls it


def from_web(url: str, sha256: str | None = None, known: Collection[str] = ()) -> Path:
    """Return the file's place in the cache, which it gets to only once it is whole and has passed the checks.

    That is the version with this `sha256`, or one that the run has read before, or else the server's of today.
    """
    # The last part of the address, changed so that it cannot lead out of its folder or be hidden.
    last_part = urllib.parse.unquote(urllib.parse.urlsplit(url).path.rpartition("/")[2])
    name = local_path(re.sub(r"[/\\\0]|^[.~]", "_", last_part) or "data")
    folder = cache_folder("downloads") / hashlib.sha256(url.encode()).hexdigest()[:16]

    newest_first = [
        *sorted(folder.glob("[0-9]*/"), reverse=True),
        folder,
    ]  # the folder itself is for one put there by hand
    versions = [version / name for version in newest_first if (version / name).is_file()]
    for version in versions:
        if (sha256 or known) and sha256_of(version) in ([sha256] if sha256 else known):
            return version

    def fetch(partial: Path) -> None:
        _download(url, partial / name, versions[0].with_name(_ETAG) if versions else None)
        with (partial / name).open("rb") as file:
            start = file.read(1000)
        if not start:
            raise DataError(f"{url} is an empty file, not the data. Use the address that downloads the file itself.")
        check_is_data(url, start.decode(json.detect_encoding(start), "ignore"))
        check_sha256(partial / name, sha256, url)
        if versions and sha256_of(partial / name) == sha256_of(versions[0]):
            raise _Unchanged

    try:
        return build_once(folder / f"{len(newest_first):06}", fetch) / name
    except _Unchanged:
        pass
    except _Unreachable as error:
        if not versions:
            raise DataError(
                f"Could not download {url}: {error}.\n"
                f"Fetch it another way and put it at {folder / name}, or set data_loader.args.data_dir to its folder."
            ) from None
        log.warning("Could not ask for %s (%s), so the copy that was fetched earlier is used.", url, error)
    return versions[0]


class _Unchanged(RunError):
    pass


class _Unreachable(RunError):
    pass


def _download(url: str, path: Path, earlier_etag: Path | None) -> None:
    """urlretrieve would wait for ever on a silent server, and take a 202 for the file."""
    try:
        address = urllib.parse.quote(with_secrets(url), safe=_URL_PUNCTUATION)
        login = urllib.parse.urlsplit(address).netloc.rpartition("@")[0]
        request = urllib.request.Request(address.replace(f"//{login}@", "//", 1))
        if login:
            credentials = base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()
            request.add_unredirected_header("Authorization", f"Basic {credentials}")
        if earlier_etag and earlier_etag.exists():
            request.add_header("If-None-Match", earlier_etag.read_text())
        with urllib.request.urlopen(request, timeout=60) as response:
            if response.status != 200:
                raise OSError(f"the server answered {response.status} {response.reason}, with no file. Try again later")
            log.info("Downloading %s", url)
            with path.open("wb") as file, progress_bar(path.name, response.length, "B", unit_scale=True) as bar:
                while chunk := response.read(2**16):
                    bar.update(file.write(chunk))
            if response.length:
                raise OSError(f"the connection closed with {response.length:,} bytes still to come")
            path.with_name(_ETAG).write_text(response.headers.get("ETag", '""'))
    except (OSError, http.client.HTTPException, ValueError, DataError) as error:
        if getattr(error, "code", None) == 304:
            raise _Unchanged from None
        raise _Unreachable(without_secrets(one_line(error))) from None


def check_sha256(path: Path, expected: str | None, name: object) -> None:
    if expected and (actual := sha256_of(path)) != expected:
        raise DataError(f"{name} has the sha256 {actual}, but data_loader.args.sha256 expects {expected}.")
