"""Keeping the secret parts of a web address, a password or a signed query, out of all that a run writes."""

import hashlib
import re

from utils.errors import DataError
from utils.types import Json

_WITH_SECRET = re.compile(r'(https?://)([^/?"]*@)?([^?"]*)(\?[^"]*)?')  # any part may have spaces
_MARK = "?hidden="

_whole_addresses: dict[str, str] = {}  # by their public form, for as long as this process lasts


def without_secrets(value: Json, keep_prose: bool = False) -> Json:
    """Return JSON data, or one text, in which such parts of each address have given way to a hash of them.

    `keep_prose` spares a text that only mentions an address, such as a prompt.
    """
    if isinstance(value, dict):
        return {without_secrets(key): without_secrets(item, keep_prose) for key, item in value.items()}
    if isinstance(value, list):
        return [without_secrets(item, keep_prose) for item in value]
    if not isinstance(value, str) or (keep_prose and not _WITH_SECRET.match(value)):
        return value
    return _WITH_SECRET.sub(_public_form, value)


def _public_form(match: re.Match[str]) -> str:
    scheme, login, place, query = match.groups("")
    if not login + query or query.startswith(_MARK):
        return match[0]
    mark = _MARK + hashlib.sha256((login + query).encode(errors="replace")).hexdigest()[:8]
    _whole_addresses[mark] = f"{scheme}{login}{{}}{query}"
    return scheme + place + mark


def with_secrets(address: str) -> str:
    """Return the address to fetch."""
    place, found, digest = address.partition(_MARK)
    if not found:
        return address
    if found + digest not in _whole_addresses:
        raise DataError(
            f"The secret part of {place} is never saved. Give the whole address again, with --data or --set."
        )
    return _whole_addresses[found + digest].replace("{}", place.partition("://")[2], 1)
