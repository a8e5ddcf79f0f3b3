"""Commands for the user to paste, quoted for the shell that they are likely to have."""

import re
import shlex
import sys
from collections.abc import Iterable


def quote(word: object) -> str:
    text = str(word)
    if sys.platform != "win32":
        if "'" in text and not re.search(r'["$`!\\]', text):  # which is easier to read than shlex's way
            return f'"{text}"'
        return shlex.quote(text)
    if re.fullmatch(r"[\w.:=+/\\-]+", text):
        return text
    # Backslashes count double before a quote, by the rules with which Windows programs split their command line.
    escaped = re.sub(r'(\\*)("|$)', lambda match: match[1] * 2 + (match[2] and '\\"'), text)
    return f'"{escaped}"'


def join(words: Iterable[object]) -> str:
    return " ".join(map(quote, words))
