"""The commands of alignment.md, with tiny configs in place of the shipped ones."""

import json
import math
import shlex

import pytest
import torch
import transformers
from support import ROOT, logged, topic_rows

from recipes.dpo.tests.tiny import pairs, tiny_dpo, write_rows
from recipes.generation.tests.tiny import ANSWERS, tiny_chat
from recipes.grpo.tests.tiny import tiny as tiny_grpo
from utils.config.read import merge


@pytest.mark.parametrize("stage", ["dpo", "grpo"])
@pytest.mark.quick_cases(1)
def test_the_page_s_commands_lead_from_chat_to_the_export(project, monkeypatch, stage):
    root = project.root
    monkeypatch.chdir(root)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    grpo = tiny_grpo(root, loss={"args": {"kl_weight": 0.1}})
    configs = {"grpo": grpo, "chat": tiny_chat(root, root / "base"), "dpo": tiny_dpo(root, root / "base")}
    write_rows(root / "chats.jsonl", [{"prompt": text, "completion": ANSWERS[key]} for text, key in topic_rows(20, 5)])
    write_rows(root / "pairs.jsonl", pairs(20, 6))
    write_rows(root / "prompts.jsonl", [{"prompt": text, "answer": label} for text, label in topic_rows(20, 7)])
    (root / "configs").mkdir()
    for name, config in configs.items():
        short = {
            "trainer": {"max_steps": 3, "log_every": 1, "monitor": "off"},
            "data_loader": {"data_files": {"test": None}},
        }
        (root / f"configs/{name}.json").write_text(json.dumps(merge(config, short)))

    other = "grpo" if stage == "dpo" else "dpo"
    outputs = {}
    for line in (ROOT / "recipes/dpo/alignment.md").read_text(encoding="utf-8").splitlines():
        if line.startswith("python ") and f"configs/{other}.json" not in line:
            _, script, *args = shlex.split(line.replace("saved/dpo", f"saved/{stage}"))
            outputs[script] = project.run(script.removesuffix(".py"), *args)

    # At first the model is its own reference, which the bare base would not be.
    name, value = ("loss", math.log(2)) if stage == "dpo" else ("kl_loss", 0)
    assert logged(root / "saved" / stage / "second", name)[1] == pytest.approx(value, abs=1e-5)

    # A card names its folder, and the adapter's names its base, without their paths.
    merged, adapter = {}, {}
    for name, defined in {"aligned": merged, "adapter": adapter}.items():
        card = (root / "saved" / name).rename(root / name) / "README.md"
        exec(card.read_text(encoding="utf-8").partition("```python")[2].partition("```")[0], defined)
    assert merged["predict"]("What is the capital of Peru?") == outputs["predict.py"].rows[0]["prediction"]
    ids = torch.arange(10, 20)[None]
    torch.testing.assert_close(adapter["model"](ids).logits, merged["model"](ids).logits, atol=1e-4, rtol=0)
    base = transformers.AutoModelForCausalLM.from_pretrained(root / "base")
    assert not torch.allclose(base(ids).logits, merged["model"](ids).logits, atol=1e-2)
