"""What the loaders say before training, and the files that they may not read."""

import pytest
from marked_rows import BUILT_IN, Marked, row

from data_loader.sources import find_files
from utils.config.read import merge
from utils.errors import CheckpointError, ConfigError, DataError
from utils.log import log
from utils.text import downloads
from utils.untrusted import UntrustedPath


def only(*names):
    return [name for name in names if name in BUILT_IN]


def marked(root, recipe):
    data = Marked(root, recipe)
    data.write(map(row, range(12)))
    return data


@pytest.fixture
def warnings(monkeypatch):
    messages = []
    monkeypatch.setattr(log, "warning", lambda text, *args: messages.append(text % args if args else text))
    return messages


@pytest.mark.parametrize("recipe", BUILT_IN)
def test_a_missing_test_file_is_refused_before_training(project, recipe):
    config = merge(marked(project.root, recipe).config, {"data_loader": {"data_files": {"test": "tset.csv"}}})
    assert "tset.csv" in project.refused(config)


@pytest.mark.parametrize("recipe", only("masked_lm", "ranking"))
def test_masking_nothing_is_refused_unless_there_is_something_else_to_learn(tmp_path, warnings, recipe):
    data = marked(tmp_path, recipe)
    if recipe == "masked_lm":
        with pytest.raises(ConfigError, match="nothing to learn"):
            data.loader(mask_rate=0)
        return
    data.loader(mask_rate=0, masked_lm=False)
    assert "mask_rate" not in str(warnings)
    data.loader(mask_rate=0)
    assert "mask_rate is 0" in str(warnings)


def test_the_input_as_its_own_target_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="input_column"):
        marked(tmp_path, "generation").loader(target_column="Text")


@pytest.mark.parametrize("recipe", only("classification"))
def test_long_labels_are_shortened(tmp_path, recipe):
    data = Marked(tmp_path, recipe)
    long = "long" * 5000
    data.write([row(mark) | {"label": [long, long.upper()][mark % 2]} for mark in range(12)])
    with pytest.raises(DataError, match="only in case") as error:
        data.loader()
    assert len(str(error.value)) < 400
    with pytest.raises(DataError, match="Did you mean") as error:
        data.loader(label_names=[long + "er", "short"])
    assert len(str(error.value)) < 300 + len(str(data.file))


@pytest.mark.parametrize("name", ["a.txt", "*.txt", "http://127.0.0.1/a", "hf://datasets/a/b/c"])
def test_no_file_is_found_where_no_data_may_be_read(tmp_path, monkeypatch, name):
    monkeypatch.setattr(downloads, "from_web", None)
    monkeypatch.setattr("options.hub.fetch_data_files", None)
    (tmp_path / "a.txt").write_text("a")
    with pytest.raises(CheckpointError, match="asks for the data"):
        find_files(UntrustedPath(tmp_path), UntrustedPath(name))
