"""The chat model against transformers' own, and the recipe from end to end."""

import io
import json
import math
import sys
import weakref

import pytest
import torch
import transformers
from support import ROOT, records
from torch.utils._python_dispatch import TorchDispatchMode

import predict
from options.fast_paths import speed_up
from options.tokens.scores import TokenCrossEntropy
from recipes.generation import log_probs
from recipes.generation.chat import ChatModel
from recipes.generation.tests.tiny import tiny_chat, write_base, write_chats
from recipes.generation.unpadded import ARCHITECTURES
from utils.config.read import merge
from utils.tensors import tensors_in

FIELDS = {"num_hidden_layers": 2, "intermediate_size": 32, "initializer_range": 0.3}
GROUPED = FIELDS | {"num_key_value_heads": 1}
WINDOW = GROUPED | {"sliding_window": 4}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
SPECIAL_FIELDS = {
    **dict.fromkeys(["mistral", "phi3", "starcoder2"], WINDOW),
    "gpt_neox": FIELDS,
    "opt": {"num_hidden_layers": 1, "ffn_dim": 32},
    "gpt2": {"n_layer": 2},
    "qwen2": MIXED | {"use_sliding_window": True},
    "olmo3": MIXED,
    "gemma2": MIXED | {"head_dim": 16, "final_logit_softcapping": 2.0},
    "gemma3_text": MIXED | {"head_dim": 16},
    "granite": GROUPED | {"logits_scaling": 3.0, "attention_multiplier": 0.5},
    "mixtral": GROUPED | {"num_local_experts": 3},
    "qwen3_moe": GROUPED | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_base(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return write_chats(tmp_path_factory.mktemp("chats"))


def batch(lengths):
    generator = torch.Generator().manual_seed(0)
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(5, 300, mask.shape, generator=generator)
    is_learnt = (torch.rand(mask.shape, generator=generator) < 0.6) & mask.bool()
    labels = ids.where(is_learnt, -100)
    targets = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
    return {"input_ids": ids, "attention_mask": mask, "targets": targets}, labels


def model_of(folder, tokenizer, **args):
    model = ChatModel(tokenizer, name=str(folder), lengths=[16, 8], end_token=tokenizer.eos_token_id, **args)
    speed_up(model)  # as ConfigParser does
    return model


@pytest.mark.parametrize("kind", ["opt", *ARCHITECTURES])
@pytest.mark.quick_cases(6)
def test_loss_and_gradients_equal_the_padded_model_s(tmp_path, base, kind, monkeypatch):
    monkeypatch.setattr(log_probs, "LEAST_ROWS", 5)
    monkeypatch.setattr(log_probs, "CHUNK", 0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    fields = SPECIAL_FIELDS.get(kind, GROUPED) | {"hidden_size": 32, "num_attention_heads": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), **fields)
    reference = transformers.AutoModelForCausalLM.from_config(config).eval()
    reference.save_pretrained(tmp_path)
    data, labels = batch([11, 3, 7, 1])
    expected = reference(data["input_ids"], attention_mask=data["attention_mask"], labels=labels).loss
    expected.backward()

    model = model_of(tmp_path, tokenizer).eval()
    assert model.skips_padding == (kind not in ("opt", "gemma2"))  # whose attention caps its scores
    for trains_head, as_on_a_gpu in [(True, False), (False, False), (True, True)]:
        if as_on_a_gpu:
            monkeypatch.setattr(ChatModel, "skips_padding", False)
        model.zero_grad()
        model.transformer.get_output_embeddings().requires_grad_(trains_head)
        loss = -model(**data)["log_probs"].mean()
        loss.backward()
        torch.testing.assert_close(loss, expected)
        gradients = {name: each.grad for name, each in model.transformer.named_parameters() if each.requires_grad}
        torch.testing.assert_close(gradients, {name: reference.get_parameter(name).grad for name in gradients})


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.seen |= {tuple(tensor.shape) for tensor in tensors_in(result)}
        return result


@pytest.mark.parametrize("trains_head", [True, False])
def test_no_padding_is_computed_and_only_a_chunk_of_logits_is_ever_held(base, monkeypatch, trains_head):
    monkeypatch.setattr(log_probs, "LEAST_ROWS", 7)
    monkeypatch.setattr(log_probs, "CHUNK", 0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model = model_of(base, tokenizer)
    model.transformer.lm_head.requires_grad_(trains_head)
    data, _ = batch([50, 3, 20])
    kept = weakref.WeakSet()  # what waits for the backward pass

    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            kept.add(self)

    with Shapes() as shapes:
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            output = model(**data)
        assert kept and not [saved for saved in kept if saved.tensor.shape[-1:] == (len(tokenizer),)]
        output["log_probs"].sum().backward()
    logits = [shape for shape in shapes.seen if shape[-1:] == (len(tokenizer),) and shape[0] != 32]  # not weights
    assert max(shape[0] for shape in logits) == 7
    assert not [shape for shape in shapes.seen if shape[-2:] == (73, 73)]
    assert (1, 73, 32) in shapes.seen and not [shape for shape in shapes.seen if shape[:3] == (3, 50, 32)]


def test_logits_can_be_had_for_other_losses(project, chats, base):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    data, _ = batch([9, 4])
    outputs = [model_of(base, tokenizer, return_logits=wanted)(**data) for wanted in (True, False)]
    torch.testing.assert_close(*(TokenCrossEntropy()(output, data["targets"]) for output in outputs))

    config = tiny_chat(chats, base, loss={"type": "TokenCrossEntropy", "args": {"label_smoothing": 0.1}})
    assert "model.args.return_logits" in project.refused(config)
    project.train(config, "--set", "model.args.return_logits=true", "--debug")


def test_test_py_scores_the_assistant_s_tokens_and_the_last_turn(project, chats, base):
    config = tiny_chat(chats, base, trainer={"epochs": 3}, model={"args": {"lora": None}})
    run = project.train(config).folder
    result = project.run("test", "-r", run)
    scores = json.loads(result.out)
    folder, predict_by_card = project.export(run)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert tokenizer.eos_token_id in model.generation_config.eos_token_id

    losses = []
    rows = records(run / "test/predictions.jsonl")
    for row, source in zip(rows, records(chats / "test.jsonl"), strict=True):
        messages = source["messages"]
        replies = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        for number in replies:
            prompt = tokenizer.apply_chat_template(messages[:number], add_generation_prompt=True)["input_ids"]
            reply = tokenizer.encode(messages[number]["content"] + "</s>", add_special_tokens=False)
            logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
            losses += torch.nn.functional.cross_entropy(logits, torch.tensor(reply), reduction="none").tolist()
        written = model.generate(torch.tensor([prompt]))[0, len(prompt) :]
        assert row["prediction"] == tokenizer.decode(written, skip_special_tokens=True).strip()
        assert (row["id"], row["references"]) == (source["id"], [messages[replies[-1]]["content"]])
    assert scores["loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-5)
    assert scores["perplexity"] == pytest.approx(math.exp(scores["loss"]), rel=1e-5)
    assert scores.keys() == json.loads((run / "test/intervals.json").read_text())["intervals"].keys()
    assert predict_by_card("purr") == project.run("predict", "-r", run, "purr").rows[0]["prediction"]


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_predict_takes_texts_files_lists_and_a_terminal(project, chats, base, monkeypatch):
    run = project.train(tiny_chat(chats, base, trainer={"max_steps": 1})).folder
    model = predict.load(run)
    (first,) = model.predict("my cat")
    messages = [{"role": "user", "content": "my cat"}, {"role": "assistant", "content": first["prediction"]}]
    messages.append({"role": "user", "content": "a bone"})
    (second,) = model.predict([messages])
    assert second["text"] == "a bone" and second != model.predict("a bone")[0]

    rows = [{"id": "007", "messages": messages}, {"messages": messages[:2]}, {"text": "my cat"}, {"prompt": "my cat"}]
    (path := project.root / "new.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    written = project.run("predict", "-r", run, "--data", path).rows
    assert [row["prediction"] for row in written] == [second["prediction"], *[first["prediction"]] * 3]
    assert written[0]["id"] == "007" and written[0]["messages"] == messages

    pieces = []
    monkeypatch.setattr("recipes.generation.terminal._show", lambda text: pieces.append(text))
    monkeypatch.setattr(sys, "stdin", Terminal("my cat\n\na bone\n/new\nmy cat\n"))
    project.run("predict", "-r", run)
    assert "".join(pieces) == first["prediction"] + second["prediction"] + first["prediction"]
    assert len(pieces) > 3


def test_debug_marks_what_is_learnt_and_one_file_is_enough(project, chats, base):
    rows = [[("user", str(number)), ("assistant", "purr"), ("user", "and")] for number in range(10)]
    lines = [json.dumps({"conversations": [{"from": who, "value": text} for who, text in row]}) for row in rows]
    (path := project.root / "mine.jsonl").write_text("\n".join(lines))
    result = project.train(tiny_chat(chats, base), "--data", path, "--debug")
    assert "line 1, with what is learnt" in result.err or "line 2, with what is learnt" in result.err
    assert "\nAssistant:\n[[purr</s>]]\n" in result.err
    assert "val_perplexity" in result.err and "in no checkpoint" not in result.err


def test_an_encoder_decoder_is_refused(project, chats, base):
    model = {"args": {"name": None, "lora": None, "architecture": {"model_type": "t5", "num_layers": 1, "d_model": 8}}}
    assert "decoder-only" in project.refused(merge(tiny_chat(chats, base), {"model": model, "tokenizer": str(base)}))


@pytest.mark.pretrained
@pytest.mark.exhaustive
def test_the_shipped_config_learns(project):
    run = project.train("-c", ROOT / "configs/chat.json", "--set", f"trainer.save_dir={project.saved}").folder
    losses = [record["val_loss"] for record in records(run) if "val_loss" in record]
    assert losses[-1] < losses[0] / 2
