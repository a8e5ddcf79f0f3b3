"""sample://text, the corpus that the pretraining configs run on."""

from pathlib import Path

from data_loader.sample_data import docstrings, split_of


def sample_text(folder: Path) -> None:
    """Split as sample://topics is, so that pretraining never sees the classifier's validation or test texts."""
    distinct_texts = dict.fromkeys(text for _, text in docstrings())
    for split in ("train", "valid", "test"):
        lines = [f"{text}\n" for text in distinct_texts if split_of(text) == split]
        (folder / f"{split}.txt").write_text("".join(lines), encoding="utf-8")
