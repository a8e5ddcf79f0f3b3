"""What an export holds for other programs."""

import json
import stat

import pytest
import torch
import transformers
from support import last

import predict
from options.lazy_weights import exporting
from recipes.generation.tests.tiny import tiny_chat, write_base, write_chats


def trained(project, base, *flags):
    run = project.train(tiny_chat(write_chats(project.root / "chats"), base), *flags).folder
    return run / f"checkpoint-step{last(run)['step']}.pth"


def test_a_server_finds_greedy_decoding_the_sentencepiece_file_and_readable_weights(project):
    base = write_base(project.root / "base")
    (base / "tokenizer.model").write_bytes(b"pieces")
    checkpoint = trained(project, base)
    folder, from_card = project.export(checkpoint)

    # vLLM reads the settings in this way.
    settings = transformers.GenerationConfig.from_pretrained(folder).to_diff_dict()
    assert (settings["temperature"], settings["max_new_tokens"]) == (0, 4)
    assert from_card("my kitten") == predict.load(checkpoint).predict("my kitten")[0]["prediction"]
    transformers.AutoModelForCausalLM.from_pretrained(folder).save_pretrained(project.root / "again")
    assert (folder / "tokenizer.model").read_bytes() == b"pieces"
    assert len({stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()}) == 1

    sampling = ["--set", "model.args.generation.do_sample=true", "--set", "model.args.generation.temperature=0.7"]
    folder, _ = project.export(checkpoint, *sampling)
    assert json.loads((folder / "generation_config.json").read_text())["temperature"] == 0.7


@pytest.mark.parametrize(("gap", "expected"), [(1.0, torch.bfloat16), (1e-4, torch.float32)])
def test_a_large_model_keeps_its_base_s_type_unless_that_changes_a_prediction(project, monkeypatch, gap, expected):
    """Two rows of the head are so near that rounding makes them one, or are far apart."""
    monkeypatch.setattr(exporting, "LARGE", 0)
    base = write_base(project.root / "base", dtype=torch.bfloat16, tie_word_embeddings=False)
    file = trained(project, base, "--set", "model.args.lora=null", "--lr", 0)
    checkpoint = torch.load(file)
    head = checkpoint["state_dict"]["transformer.lm_head.weight"]
    head[2:] = 0
    head[1] = head[0] * (1 + gap)
    torch.save(checkpoint, file)
    folder, _ = project.export(file)
    assert transformers.AutoModelForCausalLM.from_pretrained(folder).dtype == expected
