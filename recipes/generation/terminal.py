"""Holding a conversation at a terminal."""

import sys
from collections.abc import Callable

from utils.errors import printable
from utils.types import JsonObject

# Takes the messages so far and a function to show text with, and returns the reply.
Reply = Callable[[list[JsonObject], Callable[[str], object]], str]


def converse(reply: Reply) -> None:
    print("Type a message. /new starts again, Ctrl-C stops a reply, and /quit or Ctrl-D ends.", file=sys.stderr)
    messages: list[JsonObject] = []
    while True:
        try:
            text = input("> ").strip()
        except EOFError:
            print()
            return
        if text == "/quit":
            return
        if text == "/new":
            messages = []
        elif text:
            question = {"role": "user", "content": text.encode(errors="surrogateescape").decode(errors="replace")}
            try:
                answer = reply([*messages, question], _show)
                messages += [question, {"role": "assistant", "content": answer}]
            except KeyboardInterrupt:  # the question is forgotten too
                pass
            print()


def _show(text: str) -> None:
    print(printable(text), end="", flush=True)
