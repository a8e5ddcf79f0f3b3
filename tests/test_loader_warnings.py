"""What the loaders say before training, and the files that they may not read."""

import pytest
from marked_rows import BUILT_IN, Marked, row

from data_loader.sources import find_files
from data_loader.text_loader import TextLoader
from utils.config.read import merge
from utils.errors import CheckpointError, DataError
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
def test_a_missing_test_file_is_a_warning(tmp_path, warnings, recipe):
    data = marked(tmp_path, recipe)
    data.loader(config=merge(data.config, {"data_loader": {"data_files": {"test": "rows.csv"}}}))
    assert "data_files.test" not in str(warnings)
    data.loader(config=merge(data.config, {"data_loader": {"data_files": {"test": ["rows.csv", "tset.csv"]}}}))
    (message,) = [message for message in warnings if "data_files.test" in message]
    assert "tset.csv" in message


@pytest.mark.parametrize("address", ["http://127.0.0.1/test.csv", "hf://datasets/owner/name/test.csv"])
def test_a_test_file_is_not_downloaded_to_see_if_it_exists(tmp_path, monkeypatch, warnings, address):
    monkeypatch.setattr(downloads, "from_web", None)
    monkeypatch.setattr("options.hub.fetch_data_files", None)
    (tmp_path / "a.txt").write_text("a")
    TextLoader({"train": "a.txt", "test": address}, str(tmp_path))
    assert not warnings


@pytest.mark.parametrize("recipe", only("masked_lm", "ranking"))
def test_masking_nothing_is_a_warning(tmp_path, warnings, recipe):
    data = marked(tmp_path, recipe)
    data.loader()
    if recipe == "ranking":
        data.loader(mask_rate=0, masked_lm=False)
    assert "mask_rate" not in str(warnings)
    data.loader(mask_rate=0)
    assert "mask_rate is 0" in str(warnings)


@pytest.mark.parametrize("recipe", only("generation"))
def test_the_input_as_its_own_target_is_a_warning(tmp_path, warnings, recipe):
    data = marked(tmp_path, recipe)
    data.loader()
    assert "learn to copy" not in str(warnings)
    data.loader(target_column="Text")
    assert "learn to copy" in str(warnings)


@pytest.mark.parametrize("recipe", only("classification"))
@pytest.mark.parametrize("other", ["BAD", "bad.", "ｂａｄ"])
def test_labels_that_look_alike_are_pointed_out(tmp_path, warnings, recipe, other):
    data = Marked(tmp_path, recipe)
    data.write([row(mark) | {"label": ["bad", other, "good"][mark % 3]} for mark in range(12)])
    data.loader()
    (message,) = [message for message in warnings if "separate classes" in message]
    assert repr(other) in message and "'bad'" in message and "good" not in message


@pytest.mark.parametrize("recipe", only("classification"))
def test_long_labels_are_shortened(tmp_path, warnings, recipe):
    data = Marked(tmp_path, recipe)
    long = "long" * 5000
    data.write([row(mark) | {"label": [long, long.upper()][mark % 2]} for mark in range(12)])
    data.loader()
    (message,) = [message for message in warnings if "differ only in case" in message]
    assert len(message) < 300
    assert "(6 rows)" in message
    with pytest.raises(DataError, match="Did you mean") as error:
        data.loader(label_names=[long + "er", "short"])
    assert len(str(error.value)) < 300 + len(str(data.file))


@pytest.mark.parametrize("name", ["a.txt", "*.txt", "sample://topics", "http://127.0.0.1/a", "hf://datasets/a/b/c"])
def test_no_file_is_found_where_no_data_may_be_read(tmp_path, monkeypatch, name):
    monkeypatch.setattr(downloads, "from_web", None)
    monkeypatch.setattr("options.hub.fetch_data_files", None)
    (tmp_path / "a.txt").write_text("a")
    with pytest.raises(CheckpointError, match="asks for the data"):
        find_files(str(tmp_path), UntrustedPath(name))
