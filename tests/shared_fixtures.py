import collections
import logging
import os
from pathlib import Path

import absl.logging
import pytest
import torch
from support import Project, write_topics

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# mlflow closes every log handler, and absl's, which comes with TensorBoard, would close pytest's stream with it.
absl.logging.PythonHandler.close = logging.StreamHandler.close
torch.set_num_threads(1)  # as in the processes that tests start, so that the two agree to the bit


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test marked quick_cases(N), all cases after the first N are exhaustive."""
    seen = collections.Counter()
    for item in items:
        marker = item.get_closest_marker("quick_cases")
        if marker and not item.get_closest_marker("exhaustive"):
            seen[item.function] += 1
            if seen[item.function] > marker.args[0]:
                item.add_marker(pytest.mark.exhaustive)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FIRELIGHTER_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
        yield folder


@pytest.fixture
def project(tmp_path, capsys):
    project = Project(tmp_path, capsys)
    yield project
    project.end_processes()


@pytest.fixture
def topics(tmp_path):
    return write_topics(tmp_path / "data")


@pytest.fixture
def public_data():
    folder = Path(os.environ.get("FIRELIGHTER_DATA", "data"))
    if not (folder / "csv-spectrum").is_dir():
        pytest.skip("set FIRELIGHTER_DATA to the folder of public data sets")
    return folder
