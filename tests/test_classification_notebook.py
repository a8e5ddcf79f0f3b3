"""example.ipynb, in a real Jupyter kernel."""

import json

import nbformat
import pytest
from nbclient import NotebookClient
from support import ROOT
from tiny_classifier import tiny

DEFAULT = ROOT / "config.json"
WIDGET = "application/vnd.jupyter.widget-view+json"


def executed(notebook, folder, monkeypatch):
    """Each code cell's outputs."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("IPYTHONDIR", str(folder / "ipython"))
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": str(folder)}}).execute()
    return [cell.outputs for cell in notebook.cells if cell.cell_type == "code"]


def streamed(outputs):
    return "".join(output.text for output in outputs if output.output_type == "stream")


def run_example(config, tmp_path, monkeypatch):
    """With `config` as the file that it trains. Returns its scores and its predictions."""
    copy = tmp_path / DEFAULT.relative_to(ROOT)
    copy.parent.mkdir(exist_ok=True)
    copy.write_text(json.dumps(config))
    notebook = nbformat.read(ROOT / "example.ipynb", as_version=4)
    imports, training, plot, predictions = executed(notebook, tmp_path, monkeypatch)
    assert imports == []
    assert any(WIDGET in output.get("data", {}) for output in training)
    assert "steps/s" not in streamed(training)  # the bar takes the place of those lines
    assert "image/png" in plot[0].data
    return eval(training[-1].data["text/plain"]), eval(predictions[-1].data["text/plain"])


def test_the_example_trains_plots_and_predicts(tmp_path, topics, monkeypatch):
    scores, predictions = run_example(tiny(topics), tmp_path, monkeypatch)
    assert 0 < scores["val_loss"] < 1.2
    assert len(predictions) == 2 and set(predictions) <= {"cats", "dogs", "fish"}


@pytest.mark.exhaustive
@pytest.mark.pretrained
def test_the_example_is_right_with_the_real_model(tmp_path, monkeypatch):
    scores, predictions = run_example(json.loads(DEFAULT.read_bytes()), tmp_path, monkeypatch)
    assert scores["val_accuracy"] > 0.6  # of seven classes
    assert predictions == ["internet", "concurrency"]


@pytest.mark.exhaustive
def test_without_widgets_progress_is_one_line_of_text(tmp_path, topics, monkeypatch):
    code = f"import sys; sys.modules['ipywidgets'] = None\nfrom train import train\ntrain({tiny(topics)!r});"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    text = streamed(*executed(notebook, tmp_path, monkeypatch))
    assert "\r" in text and "%|" in text and "Training finished" in text
    assert "\x1b[A" not in text and "Warning" not in text
