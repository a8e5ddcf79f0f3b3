"""Losses and gradients against TRL's DPOTrainer, which tokenizes the same rows for itself."""

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import finish, last, logged

from recipes.dpo.tests.tiny import pairs, tiny_dpo, write_rows
from recipes.generation.tests.tiny import write_base
from utils.config.read import merge

pytestmark = pytest.mark.exhaustive

TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
ROWS = pairs(7, 0)
STEPS = 3  # each on all the rows, so that the model has left its reference in the later ones
RATE = 0.02
# Our loss.args, and TRL's settings for them.
LOSSES = {
    "sigmoid": ({"beta": 0.3}, {"beta": 0.3}),
    "ipo": ({"beta": 2.0, "loss_type": "ipo"}, {"beta": 2.0, "loss_type": ["ipo"]}),
    "robust": ({"loss_type": "robust", "label_smoothing": 0.2}, {"loss_type": ["robust"], "label_smoothing": 0.2}),
    "sft": ({"sft_weight": 0.5}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.5]}),
    # TRL does not smooth its "sigmoid". On one pair at a time, its "aot" has nothing to sort, and is just that loss.
    "smoothed": (
        {"label_smoothing": 0.2},
        {"loss_type": ["aot"], "label_smoothing": 0.2}
        | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": len(ROWS)},
    ),
}


def train_with_trl(base, folder, settings):
    """Return each step's loss, and the last weights."""
    trl, datasets = map(pytest.importorskip, ("trl", "datasets"))
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = [{name: [{"role": roles[name], "content": text}] for name, text in row.items()} for row in ROWS]
    plain = {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0.0}
    plain |= {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "logging_steps": 1}
    plain |= {"per_device_train_batch_size": len(ROWS), "max_steps": STEPS}
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    arguments = trl.DPOConfig(str(folder), **plain | settings)
    trainer = trl.DPOTrainer(model, args=arguments, train_dataset=datasets.Dataset.from_list(rows))
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry], model.state_dict()


def test_each_loss_and_gradient_equals_trl_s(project):
    """In one pass, in micro-batches and in two processes. Under plain SGD, a weight moves by its gradients' sum."""
    base = write_base(project.root / "base", chat_template=TEMPLATE)
    write_rows(project.root / "train.jsonl", ROWS)
    changes = {
        "model": {"args": {"lora": None}},
        "data_loader": {"args": {"batch_size": len(ROWS)}, "data_files": {"valid": None, "test": None}},
        "optimizer": {"type": "SGD", "args": {"lr": RATE}, "weight_decay": 0.0},
        "lr_scheduler": None,
        "trainer": {"epochs": STEPS, "max_grad_norm": None, "log_every": 1, "monitor": "off"},
    }
    plain = tiny_dpo(project.root, base, **changes)
    configs = {name: merge(plain, {"name": name, "loss": {"args": args}}) for name, (args, _) in LOSSES.items()}
    split = ["--set", "trainer.micro_batch_size=3"]
    jobs = [["train", config, "--run-id", "two", *split] for config in configs.values()]
    finish(project.launch(*jobs, processes=2))

    first = load_file(base / "model.safetensors")
    for name, config in configs.items():
        losses, weights = train_with_trl(base, project.root / "trl", LOSSES[name][1])
        expected = {key: (first[key] - weights[key]) / RATE for key in first}
        assert abs(losses[-1] - losses[0]) > 1e-3
        for run in (project.train(config).folder, project.train(config, *split).folder, project.saved / name / "two"):
            assert list(logged(run, "loss").values()) == pytest.approx(losses, abs=1e-5), name
            ours = last(run)["state_dict"]
            gradients = {key: (first[key] - ours[f"transformer.{key}"]) / RATE for key in first}
            torch.testing.assert_close(gradients, expected, atol=2e-5, rtol=1e-3)
