"""Sample data that needs no download."""

from pathlib import Path

from data_loader.sample_data import AREAS, docstrings, write_splits


def sample_docstring_search(folder: Path) -> None:
    """sample://docstring_search: the words of a function's name, and the start of its docstring."""
    rows = []
    for name, docstring in docstrings(" ".join(AREAS.values()).split()):
        words = name.replace("_", " ").split()
        if len(words) > 1:
            rows.append((" ".join(words), " ".join(docstring.split()[:30])))
    write_splits(folder, ["query", "positive"], list(dict.fromkeys(rows)))
