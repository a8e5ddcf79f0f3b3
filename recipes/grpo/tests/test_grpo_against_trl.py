"""TRL's GRPOTrainer is given our replies in place of sampling. Under SGD, equal weights then mean equal gradients."""

import pytest
import torch
import transformers
from support import finish, last, logged, records

from recipes.generation.tests.tiny import write_base
from recipes.grpo.tests.test_grpo_runs import watch_replies
from recipes.grpo.tests.tiny import STOPS, tiny

pytestmark = pytest.mark.exhaustive

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
STEPS, PROMPTS, GROUP, LR = 5, 3, 4, 0.3
CASES = {
    "plain": ({}, {}),
    "kl": ({"kl_weight": 0.5, "temperature": 0.7}, {"beta": 0.5, "temperature": 0.7}),
    "clipped": (
        {"updates_per_batch": 3, "clip": 0.05, "clip_high": 0.1, "kl_weight": 0.1, "scale_rewards": False},
        {"num_iterations": 3, "epsilon": 0.05, "epsilon_high": 0.1, "beta": 0.1, "scale_rewards": "none"},
    ),
    "none": ({"unfinished_reward": None, "updates_per_batch": 2}, {"num_iterations": 2}),
}


def train_with_trl(folder, batches, settings):
    trl = pytest.importorskip("trl")
    datasets = pytest.importorskip("datasets")
    batches = list(batches)
    replies = []

    class Replaying(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            replies[:] = batches.pop(0)
            assert prompt_ids == [reply.prompt for reply in replies]
            return [reply.tokens for reply in replies], None, None

    def reward(number):
        return lambda **_: [None if value != value else value for value in (r.rewards[number] for r in replies)]

    rows = [
        {"prompt": [{"role": role, "content": row[key]} for role, key in roles if key in row]}
        for row in records(folder / "train.jsonl")
        for roles in [[("system", "system"), ("user", "prompt")]]
    ]
    arguments = trl.GRPOConfig(
        folder / "trl",
        **{"per_device_train_batch_size": 6, "gradient_accumulation_steps": 2, "num_generations": GROUP},
        **{"optim": "sgd", "learning_rate": LR, "lr_scheduler_type": "constant", "max_grad_norm": 1e9},
        **{"max_steps": STEPS, "logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True},
        **{"use_cpu": True, "bf16": False, "shuffle_dataset": False, "reward_weights": [1, 0.3]},
        **settings,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
    trainer = Replaying(model, [reward(0), reward(1)], arguments, datasets.Dataset.from_list(rows))
    trainer.train()
    return model.state_dict(), trainer.state.log_history[:STEPS]


def test_the_loss_and_the_gradient_are_trl_s(project, monkeypatch):
    write_base(project.root / "base", chat_template=TEMPLATE, eos_token_id=STOPS)
    start = transformers.AutoModelForCausalLM.from_pretrained(project.root / "base").state_dict()
    batches = watch_replies(monkeypatch)
    jobs, runs = [], []
    for name, (ours, theirs) in CASES.items():
        config = tiny(
            project.root,
            name=name,
            model={"args": {"lora": None}},
            data_loader={"args": {"batch_size": PROMPTS, "shuffle": False, "max_length": 128}},
            optimizer={"type": "SGD", "args": {"lr": LR}, "weight_decay": 0},
            lr_scheduler=None,
            loss={"args": ours},
            trainer={"max_steps": STEPS, "max_grad_norm": None},
        )
        batches.clear()
        folder = project.train(config).folder
        expected = train_with_trl(project.root, batches, theirs)
        if name == "plain":  # so some replies are not run at all
            assert any(logged(folder, "no_signal").values())
        if name == "clipped":
            assert all(any(line[f"clip_ratio/{side}_mean"] for line in expected[1]) for side in ("low", "high"))
        if name == "none":
            assert any(logged(folder, "unfinished").values())

        runs += [(folder, expected), (project.train(config, "--set=trainer.micro_batch_tokens=3").folder, expected)]
        for strategy in ("ddp", "fsdp"):
            settings = [f"--set=trainer.strategy={strategy}", "--set=trainer.micro_batch_tokens=6"]
            jobs.append(["train", config, "--run-id", strategy, *settings])
            runs.append((project.saved / name / strategy, expected))
    finish(project.launch(*jobs, processes=2))

    for folder, (weights, history) in runs:
        for key in ("loss", "grad_norm"):
            expected = [line[key] for line in history]
            assert list(logged(folder, key).values()) == pytest.approx(expected, rel=1e-4, abs=1e-5)
        state = last(folder)["state_dict"]
        for name, weight in weights.items():
            ours = state[f"transformer.{name}"] - start[name]
            torch.testing.assert_close(ours, weight - start[name], atol=1e-5, rtol=1e-3)
