"""Lazy tensors against plain ones, and an export by layers against the one that is written at once."""

import io
import json

import pytest
import torch
import transformers
from support import last
from tiny_classifier import pretrained, tiny

import predict
from options.fast_paths import mapping
from options.lazy_weights import exporting, save
from options.lazy_weights.tensor import LazyTensor, Source, defer
from utils.config.read import merge


def test_it_reads_its_values_for_each_operator_and_keeps_edits():
    layer = torch.nn.Linear(3, 2).bfloat16()
    expected = layer.weight.detach().float()
    defer(layer.weight, torch.float32)
    assert isinstance(layer.weight, LazyTensor) and layer.weight.requires_grad
    with torch.no_grad():
        assert torch.equal(layer.weight @ torch.eye(3), expected)
        layer.weight.data.mul_(2)
        assert torch.equal(layer.weight, 2 * expected)
        layer.load_state_dict({"weight": torch.ones(2, 3), "bias": torch.zeros(2)})
        assert layer.weight.sum() == 6


def test_torch_loads_what_is_saved_and_ties_stay():
    values = torch.arange(6.0).view(2, 3)
    tied = LazyTensor(Source(values.clone), values.shape, values.dtype, values.device)
    other = LazyTensor(Source(lambda: values.T), values.T.shape, values.dtype, values.device)
    save({"a": tied, "b": tied.detach(), "c": [other, torch.ones(1)]}, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    torch.testing.assert_close(loaded, {"a": values, "b": values, "c": [values.T, torch.ones(1)]})
    assert loaded["a"].data_ptr() == loaded["b"].data_ptr()


@pytest.mark.parametrize(
    ("kind", "args", "dtype"),
    [
        ("llama", {"lora": {"r": 2}, "quantize": "nf4"}, "float32"),
        ("bert", {}, "bfloat16"),
        ("gpt2", {"lora": {"r": 2}, "dtype": "bfloat16"}, "float16"),
        ("mixtral", {"lora": {"r": 2}}, "float32"),
    ],
)
@pytest.mark.quick_cases(2)
def test_an_export_by_layers_holds_the_same_weights(project, monkeypatch, kind, args, dtype):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_key_value_heads": 2}
    run = project.train(merge(pretrained(project.root, kind, sizes=sizes), {"model": {"args": args}})).folder
    file = run / f"checkpoint-step{last(run)['step']}.pth"
    at_once, _ = project.export(file, "--dtype", dtype)
    monkeypatch.setattr(exporting, "LARGE", 0)
    monkeypatch.setattr(mapping, "MAPPED_FROM", 0)
    by_layers, _ = project.export(file, "--dtype", dtype)

    assert len(list(by_layers.glob("model-*.safetensors"))) > 2
    assert json.loads((by_layers / "config.json").read_text()) == json.loads((at_once / "config.json").read_text())
    models = map(transformers.AutoModelForSequenceClassification.from_pretrained, (at_once, by_layers))
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)


def test_a_mapped_checkpoint_may_be_written_over_once_it_is_loaded(project, topics, monkeypatch):
    monkeypatch.setattr(mapping, "MAPPED_FROM", 0)
    file = project.train(tiny(topics)).folder / "model_best.pth"
    predictor = predict.load(file)
    before = predictor.predict("purr")
    file.write_bytes(b"")
    assert predictor.predict("purr") == before
