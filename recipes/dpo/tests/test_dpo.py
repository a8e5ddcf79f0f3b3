"""The recipe from end to end, against plain transformers."""

import json
import math
import shutil
import signal

import pytest
import torch
import transformers
from support import ROOT, assert_same_run, finish, last, logged, records

from base import BaseTrainer
from options.fast_paths import speed_up
from recipes.dpo.model import PreferenceModel
from recipes.dpo.tests.tiny import pairs, tiny_dpo, write_preferences, write_rows
from recipes.generation.tests.test_chat import GROUPED, SPECIAL_FIELDS
from recipes.generation.tests.tiny import tiny_chat, write_base, write_chats
from recipes.generation.unpadded import ARCHITECTURES
from trainer import Trainer
from utils.config.read import merge, read_config

WHOLE = {"model": {"args": {"lora": None}}}
EVERY_STEP = {"trainer": {"log_every": 1}}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_base(tmp_path_factory.mktemp("base"))


@pytest.fixture
def config(tmp_path, base):
    return tiny_dpo(write_preferences(tmp_path / "data"), base, **EVERY_STEP)


@torch.no_grad()
def log_probs(folder, tokenizer, rows):
    """[pairs, 2], by transformers' own loss on each answer alone, with the default template."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    sums = []
    for row in rows:
        question = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
        start = len(tokenizer.encode(prompt, add_special_tokens=False))
        for side in ("chosen", "rejected"):
            ids = tokenizer.encode(prompt + row[side] + tokenizer.eos_token, add_special_tokens=False)
            labels = [-100] * start + ids[start:]
            sums.append(-model(torch.tensor([ids]), labels=torch.tensor([labels])).loss * (len(ids) - start))
    return torch.stack(sums).view(-1, 2)


def assert_is_reference(project, reference, checkpoint):
    """test.py scores pairs that the run never read against the model in the folder `reference`."""
    rows = pairs(7, 99)
    file = write_rows(project.root / "new.jsonl", rows)
    output = project.root / "tested"
    scores = json.loads(project.run("test", "-r", checkpoint, "--data", file, "-o", output, "--resamples", 0).out)
    exported, _ = project.export(checkpoint)
    tokenizer = transformers.AutoTokenizer.from_pretrained(exported)
    ratios = log_probs(exported, tokenizer, rows) - log_probs(reference, tokenizer, rows)
    assert ratios.abs().min() > 1e-3

    predictions = records(output / "predictions.jsonl")
    found = [[row["chosen_log_ratio"], row["rejected_log_ratio"]] for row in predictions]
    torch.testing.assert_close(torch.tensor(found), ratios, atol=2e-4, rtol=0)
    margins = 0.1 * (ratios[:, 0] - ratios[:, 1])
    assert scores["loss"] == pytest.approx(-margins.sigmoid().log().mean().item(), abs=1e-4)
    assert scores["reward_accuracy"] == pytest.approx((margins > 0).float().mean().item())
    preferred = [row["chosen" if margin > 0 else "rejected"] for row, margin in zip(rows, margins, strict=True)]
    assert [row["prediction"] for row in predictions] == preferred


def test_the_reference_is_the_chat_run_s_model_with_its_adapter(project, config, base):
    """And one checkpoint is enough to rebuild it."""
    chat = project.train(tiny_chat(write_chats(project.root / "chats"), base, trainer={"max_steps": 2})).folder
    result = project.train(config, "--init", chat)
    run = result.folder
    assert logged(run, "loss")[1] == pytest.approx(math.log(2), abs=1e-5)
    assert logged(run, "val_loss")[0] == pytest.approx(math.log(2))
    assert logged(run, "val_reward_accuracy") == {0: 0.5, 6: 1.0}
    assert "is in no checkpoint" not in result.err

    reference, _ = project.export(chat)
    alone = shutil.copy(run / "model_best.pth", project.root / "alone.pth")
    shutil.rmtree(project.saved)
    assert_is_reference(project, reference, alone)


def test_the_logged_values_are_the_means_of_the_pairs(project, config, base):
    run = project.train(config, "--set", "loss.args.beta=0.3").folder
    exported, _ = project.export(run)
    tokenizer = transformers.AutoTokenizer.from_pretrained(exported)
    rows = records(project.root / "data/valid.jsonl")
    policy = log_probs(exported, tokenizer, rows)
    rewards = 0.3 * (policy - log_probs(base, tokenizer, rows))
    shorter = [len(tokenizer.encode(row["chosen"])) < len(tokenizer.encode(row["rejected"])) for row in rows]
    expected = {
        "chosen_log_prob": policy[:, 0],
        "rejected_log_prob": policy[:, 1],
        "chosen_reward": rewards[:, 0],
        "rejected_reward": rewards[:, 1],
        "reward_margin": rewards[:, 0] - rewards[:, 1],
        "shorter_wins": torch.tensor(shorter).float(),
    }
    for name, values in expected.items():
        assert logged(run, f"val_{name}")[6] == pytest.approx(values.mean().item(), abs=1e-4)
        assert len(logged(run, name)) == 6
    assert "the shorter answer wins" in project.report(run).source


@pytest.mark.exhaustive
def test_without_lora_the_first_weights_are_in_one_file(project, config, base):
    run = project.train_until(2, merge(config, WHOLE)).folder
    assert not last(run)["stateful"]["reference"]["first_weights"]

    # New rows on a resume, which goes on in another folder as its own holds later work.
    early = shutil.copy(run / "checkpoint-step2.pth", run / "early.pth")
    project.train("-r", run)
    write_rows(project.root / "data/train.jsonl", pairs(22, 50))
    resumed = project.train("-r", early).folder
    assert resumed != run
    assert_is_reference(project, base, resumed)

    project.run("test", "-r", alone := shutil.copy(resumed / "model_best.pth", project.root / "alone.pth"))
    new_pairs = ["-r", alone, "--data", project.root / "new.jsonl"]
    assert "reference.safetensors" in project.refused(*new_pairs, script="test")
    other = project.train(merge(config, WHOLE), "--init", run, "--set", "trainer.max_steps=1").folder
    shutil.copy(other / "reference.safetensors", project.root)
    assert "another run's" in project.refused(*new_pairs, script="test")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("trainer.type=null", "trainer.type"),
        ("model.type=ChatModel", "model.type"),
        ("loss.args.label_smoothing=0.5", "label_smoothing"),
        ('loss.args={"loss_type": "ipo", "label_smoothing": 0.1}', "label_smoothing"),
        ("data_loader.args.target_column=chosen", "target_column"),
    ],
)
def test_a_setting_that_could_not_work_is_refused(project, config, change, named):
    assert named in project.refused(config, "--set", change)


@pytest.mark.parametrize("kind", [*ARCHITECTURES, "opt"])
@pytest.mark.quick_cases(2)
def test_reading_shared_beginnings_once_changes_nothing(tmp_path, kind):
    """In training mode, so with none of GPT-2's and OPT's dropout either."""
    fields = SPECIAL_FIELDS.get(kind, GROUPED) | ({"resid_pdrop": 0.1, "attn_pdrop": 0.1} if kind == "gpt2" else {})
    tokenizer = transformers.AutoTokenizer.from_pretrained(write_base(tmp_path, kind, **fields))
    model = PreferenceModel(tokenizer=tokenizer, name=str(tmp_path), lengths=[16, 8], end_token=tokenizer.eos_token_id)
    speed_up(model)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")

    rows = [[7, 8, 9, 10, 11, 12], [7, 8, 9, 13], [7, 8, 14, 15, 16], [7, 8, 14], [20, 8, 9, 10], [7, 8, 9, 13]]
    for length in (4, 6):  # within a sliding window, and beyond it
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row[:length]) for row in rows], batch_first=True)
        mask = (ids > 0).long()
        targets = (ids + 30).where((ids > 0) & (torch.arange(length) > 0), -100)
        logits = stock(ids, attention_mask=mask).logits
        expected = -torch.nn.functional.cross_entropy(logits.mT, targets, reduction="none").sum(1)
        answers = model.train()(ids, mask, targets)["answers"]
        torch.testing.assert_close(answers, expected, atol=1e-4, rtol=1e-5)
        for values in (answers, expected):
            (values @ torch.linspace(-1, 1, len(rows))).backward()
    for name, parameter in stock.named_parameters():
        torch.testing.assert_close(model.transformer.get_parameter(name).grad, parameter.grad, atol=2e-4, rtol=1e-3)


def test_a_prompt_is_read_once(base):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model = PreferenceModel(tokenizer=tokenizer, name=str(base), lengths=[16, 8], end_token=tokenizer.eos_token_id)
    speed_up(model)
    ids = torch.tensor([[7, 8, 9, 10], [7, 8, 9, 11], [7, 12, 13, 14], [7, 12, 13, 15]])
    shapes = []

    def note(module, inputs, output):
        if module is model.transformer.model.layers[0].mlp:
            shapes.append(output.shape[:2])

    with torch.nn.modules.module.register_module_forward_hook(note):
        model(ids, torch.ones_like(ids), ids)
    assert shapes == [(1, 9)]


@pytest.mark.exhaustive
@pytest.mark.parametrize("changes", [{}, WHOLE], ids=["lora", "whole"])
def test_ctrl_c_at_any_step_resumes_bit_for_bit(project, config, changes, monkeypatch):
    """Also while the reference is scored, before step 1."""
    config = merge(merge(config, changes), {"trainer": {"epochs": 2, "max_steps": 8}})
    reference = project.train(config).folder
    for step in range(8):
        owner, name = (BaseTrainer, "start_step") if step else (PreferenceModel, "predict")
        original = getattr(owner, name)

        def interrupted(self, *args, step=step, original=original):
            if not step or self.state.step + 1 == step:
                monkeypatch.undo()
                signal.raise_signal(signal.SIGINT)
            return original(self, *args)

        monkeypatch.setattr(owner, name, interrupted)
        folder = project.train(config, status=130).folder
        project.train("-r", folder)
        assert_same_run(folder, reference)


@pytest.mark.exhaustive
def test_under_fsdp_the_reference_outlasts_a_resume(project, config, base):
    jobs = []
    for name, changes in {"lora": {}, "whole": WHOLE}.items():
        sharded = merge(merge(config, changes), {"trainer": {"strategy": "fsdp", "max_steps": 3}})
        jobs += [["stop-at", 2, sharded, "--run-id", name]]
        jobs += [["train", "-r", project.saved / "dpo" / name, "--set", "trainer.max_steps=6"]]  # with new pairs
    finish(project.launch(*jobs, processes=2))

    def table_of(folder):
        state = last(folder)["stateful"]["reference"]
        return state["log_probs"][state["keys"].argsort()]

    expected = table_of(project.train(config).folder)
    for name in ("lora", "whole"):
        torch.testing.assert_close(table_of(project.saved / "dpo" / name), expected, atol=1e-4, rtol=0)
        assert_is_reference(project, base, project.saved / "dpo" / name)


@pytest.mark.exhaustive
@pytest.mark.parametrize("args", [{"lora": None}, {"lora": {"r": 2}}, {"freeze": ["q_proj"]}, {"dtype": "bfloat16"}])
def test_the_reference_is_the_init_run_s_model_whatever_is_trained(project, config, base, args):
    chats = write_chats(project.root / "chats")
    chat = project.train(tiny_chat(chats, base, model={"args": args if "dtype" in args else {}})).folder
    run = project.train(merge(config, {"model": {"args": args}}), "--init", chat).folder
    assert logged(run, "loss")[1] == pytest.approx(math.log(2), abs=1e-5)
    assert_is_reference(project, project.export(chat)[0], run)


@pytest.mark.exhaustive
def test_a_quantised_base_scores_later_pairs_as_it_would_have_at_the_start(project, config):
    pytest.importorskip("bitsandbytes")
    config = merge(config, {"model": {"args": {"quantize": "nf4"}}})
    run = project.train(config).folder
    assert logged(run, "loss")[1] == pytest.approx(math.log(2), abs=1e-5)
    new_pairs = write_rows(project.root / "new.jsonl", pairs(3, 99))
    references = []
    for source in ([config], ["-r", run]):
        project.run("test", *source, "--data", new_pairs, "-o", output := project.root / "tested")
        rows = records(output / "predictions.jsonl")
        references.append([row["chosen_log_prob"] - row["chosen_log_ratio"] for row in rows])
    assert references[0] == pytest.approx(references[1]) and all(row["chosen_log_ratio"] for row in rows)


@pytest.mark.exhaustive
def test_a_mixture_of_experts_keeps_its_balancing_loss(project, config):
    fields = SPECIAL_FIELDS["mixtral"] | {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    base = write_base(project.root / "experts", "mixtral", **fields)
    run = project.train(config, "--set", f"model.args.name={base}").folder
    assert logged(run, "reward_margin")[1] == pytest.approx(0, abs=1e-5)
    assert logged(run, "loss")[1] > math.log(2) + 0.4


@pytest.mark.exhaustive
def test_a_frozen_adapter_stays_frozen_after_the_reference_has_run(project, config):
    config = merge(config, {"model": {"args": {"freeze": ["q_proj"]}}, "trainer": {"max_steps": 2}})
    run = project.train(config).folder
    assert "Computing the reference" in project.train("-r", run, "--set", "trainer.max_steps=6").err
    updates = {name: bool(weight.any()) for name, weight in last(run)["state_dict"].items() if "lora_B" in name}
    assert updates == {name: "q_proj" not in name for name in updates} and not all(updates.values())


@pytest.mark.exhaustive
def test_weights_that_are_unfrozen_later_never_pass_for_the_reference(project, config, monkeypatch):
    def unfreezing(self, micro_batches, train_step=Trainer.train_step):
        self.model.requires_grad_(True)
        return train_step(self, micro_batches)

    monkeypatch.setattr(Trainer, "train_step", unfreezing)
    run = project.train(config).folder
    new_pairs = write_rows(project.root / "new.jsonl", pairs(3, 99))
    assert "unfrozen" in project.refused("-r", run, "--data", new_pairs, script="test")


@pytest.mark.exhaustive
@pytest.mark.pretrained
def test_the_shipped_config_learns_its_sample(project):
    run = project.train(read_config(ROOT / "configs/dpo.json") | {"n_gpu": 0}).folder
    assert json.loads(project.run("test", "-r", run).out)["reward_accuracy"] >= 0.9
