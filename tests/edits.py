"""Applies the edits in docs/editing.md as they are printed, in memory."""

import contextlib
import json
import re
import types
from pathlib import Path
from unittest.mock import patch

import model
import train

ROOT = Path(__file__).parents[1]


def sections():
    """By heading, its blocks as (language, text)."""
    page = (ROOT / "docs/editing.md").read_text(encoding="utf-8")
    found = {}
    for section in page.split("\n## ")[1:]:
        if blocks := re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL):
            found[section.partition("\n")[0]] = blocks
    return found


def settings(heading):
    return next((json.loads(text) for language, text in sections()[heading] if language == "json"), {})


def patched(source, diff):
    for hunk in diff.split("@@\n"):
        before = "".join(line[1:] for line in hunk.splitlines(True) if line[0] != "+")
        after = "".join(line[1:] for line in hunk.splitlines(True) if line[0] != "-")
        assert source.count(before) == 1, before
        source = source.replace(before, after)
    return source


def as_module(name, source):
    module = types.ModuleType(name)
    exec(source, vars(module))
    return module


@contextlib.contextmanager
def applied(*headings):
    """Inside this, train.py uses the edited trainer, and the new files count as being in model/."""
    source = (ROOT / "trainer/trainer.py").read_text(encoding="utf-8")
    with contextlib.ExitStack() as stack:
        for language, text in (block for heading in headings for block in sections()[heading]):
            if language == "diff":
                source = patched(source, text)
            elif language == "python":
                for name, value in vars(as_module("model.edited", text)).items():
                    if getattr(value, "__module__", None) == "model.edited":
                        stack.enter_context(patch.object(model, name, value, create=True))
        stack.enter_context(patch.object(train, "Trainer", as_module("edited", source).Trainer))
        yield
