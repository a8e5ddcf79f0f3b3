"""configs/qlora.json and configs/fsdp.json on their real architectures, with no weights, and the estimate of memory."""

import json
import re

import peft
import pytest
import torch
import transformers
from support import ROOT, finish

from options.statistics.checks import memory
from options.statistics.checks.footprint import Setup, footprint
from recipes.generation.tests.tiny import write_base

QWEN3_8B = {"model_type": "qwen3", "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36}
QWEN3_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936}
QWEN2_72B = {"model_type": "qwen2", "hidden_size": 8192, "intermediate_size": 29568, "num_hidden_layers": 80}
QWEN2_72B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 152064}


def on_meta(fields):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**fields))


def start(project, monkeypatch, config, fields, gib, *changes, processes=1):
    """Return what a run says on GPUs of that size, up to where it finds that the base has no weights."""
    base = write_base(project.root / "base")
    (base / "model.safetensors").unlink()
    transformers.AutoConfig.for_model(**fields).save_pretrained(base)
    rows = [{"text": f"bark {number}", "target": "purr " * 3000} for number in range(80)]
    (project.root / "long.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    monkeypatch.setattr(memory, "training_device", lambda n_gpu: torch.device("cuda"))
    monkeypatch.setattr(memory, "autocast", lambda device, precision: torch.autocast("cpu", torch.bfloat16))
    monkeypatch.setattr(memory, "capacity", lambda device: gib * 2**30)
    monkeypatch.setattr(memory, "world_size", lambda: processes)
    changes = [f"model.args.name={base}", f"trainer.save_dir={project.saved}", *changes]
    changes += ["data_loader.args.input_column=text", "data_loader.args.target_column=target"]
    flags = ["-c", ROOT / "configs" / config, "--data", project.root / "long.jsonl", *(f"--set={c}" for c in changes)]
    return project.train(*flags, status=2).err


@pytest.mark.parametrize(
    ("config", "fields", "gib", "processes", "page"),
    [("qlora.json", QWEN3_8B, 24, 1, "lora"), ("fsdp.json", QWEN2_72B, 80, 8, "sharding")],
)
def test_it_fits_and_its_page_has_the_estimate(project, monkeypatch, config, fields, gib, processes, page):
    said = start(project, monkeypatch, config, fields, gib, processes=processes)
    expected = re.search(r"Expected memory: ([\d.]+ GiB)", said)[1]
    assert "would take" not in said and "model.safetensors" in said
    assert float(expected.split()[0]) < 0.8 * gib
    assert expected in (ROOT / "options" / page / "README.md").read_text(encoding="utf-8")


def test_a_run_that_cannot_fit_stops_and_its_remedy_is_accepted(project, monkeypatch):
    whole = ["model.args.lora=null", "model.args.quantize=null"]
    problem = start(project, monkeypatch, "qlora.json", QWEN3_8B, 16, *whole).partition("error: ")[2]
    assert "would take" in problem and "trainer.strategy=fsdp" in problem
    remedy = re.findall(r"--set '?([^' \n]+)", problem.split("\n- ")[1])
    assert remedy[-1] == "model.args.quantize=nf4"
    assert "would take" not in start(project, monkeypatch, "qlora.json", QWEN3_8B, 16, *whole, *remedy)


def test_the_estimate_counts_the_weights_that_peft_trains():
    found = footprint(on_meta(QWEN3_8B), Setup(tokens=0, longest=0, lora_rank=16))
    adapted = peft.get_peft_model(on_meta(QWEN3_8B), peft.LoraConfig(r=16, target_modules="all-linear"))
    trained, total = adapted.get_nb_trainable_parameters()
    assert (found.weights, found.training) == (4 * total, 12 * trained)


SHARD_ON_META = """
import torch, torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from options.lazy_weights.tensor import blocks
from recipes.generation.tests.test_large_configs import QWEN2_72B, on_meta
dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
layers = blocks(on_meta(QWEN2_72B)).values()
for layer in layers:
    fully_shard(layer, mesh=init_device_mesh("cpu", (8,)))
print("own", len(layers), sum(weight.to_local().numel() for layer in layers for weight in layer.parameters()))
"""


@pytest.mark.exhaustive
def test_each_of_eight_processes_has_its_share_of_the_layers(project):
    output = finish(project.start("-c", f"import sys; sys.path.insert(0, 'tests')\n{SHARD_ON_META}"))
    layers, own = map(int, re.search(r"own (\d+) (\d+)", output).groups())
    setup = Setup(tokens=0, longest=0, lora_rank=1, frozen_bytes=2, is_half=True, strategy="fsdp", processes=8)
    whole_parts = 2 * (9 / 8 * 152064 * 8192 + 3 * 8 * own / layers)  # and three layers in use
    assert layers == 80
    assert footprint(on_meta(QWEN2_72B), setup).weights == pytest.approx(2 * own + whole_parts, rel=0.01)
