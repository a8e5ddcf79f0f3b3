"""model.args.label_names in another order than the loader's."""

import json

import pytest
import torch
from support import last, load
from tiny_classifier import tiny


@pytest.mark.parametrize("names", [["fish", "cats", "dogs"], ["Fish", "Cats", "Dogs"]])
def test_the_model_takes_the_loaders_order(project, topics, names):
    result = project.train(tiny(topics, model={"args": {"label_names": names}}))
    assert "model.args.label_names is used in the loader's order" in result.err

    # An earlier release stored the config's order, though it trained in the loader's.
    saved = load(result.folder / "model_best.pth")
    saved["model"]["stored_config"]["id2label"] = {str(index): name for index, name in enumerate(names)}
    torch.save(saved, old := project.root / "old.pth")
    for checkpoint in (result.folder, old):
        folder, _ = project.export(checkpoint)
        assert list(json.loads((folder / "config.json").read_text())["id2label"].values()) == sorted(names)

    again = project.train(tiny(topics), "--init", old, "--lr", 0).folder
    assert last(again)["scores"]["val_loss"] == pytest.approx(saved["scores"]["val_loss"], rel=1e-5)
