"""State, parameters and settings of the user's own, and the messages for edits that cannot work."""

import json
import re
import signal
import types

import numpy as np
import pytest
import torch
import toys
from support import Page, assert_same_run, finish, last, load, logged, records, toy_config

import data_loader as module_data
import model as module_model
import train
from parse_config import ConfigParser
from trainer import Trainer
from utils.config.read import merge
from utils.errors import ConfigError, Interrupted

FROZEN = toy_config(
    model={"type": "ToyFeatures", "args": {"frozen": True}},
    optimizer={"type": "SGD", "args": {"lr": 0.2, "momentum": 0.5}, "weight_decay": 0.1},
    loss="toy_logits_loss",
    trainer={"log_every": 1},
)
SCHEDULERS = {
    "linear": ({"type": "WarmupLinear", "args": {}}, lambda step: 1 - step / 15),
    "per-epoch": ({"type": "StepLR", "args": {"step_size": 1, "gamma": 0.5}}, lambda step: 0.5 ** (step // 5)),
    "none": (None, lambda step: 1),
}


def unfrozen_by_hand(config, factor, settings):
    """`settings` are those of the first layer's weight, its bias and the norm, which train from the sixth step."""
    parser = ConfigParser(config, training=False)
    loader, model = parser.init_obj("data_loader", module_data), parser.init_obj("model", module_model)
    first, norm, head = model.requires_grad_(True).layers[0], model.layers[1], model.layers[4]
    groups = [{"params": [head.weight], "weight_decay": 0.1}, {"params": [head.bias]}]
    for parameters, own in zip([[first.weight], [first.bias], norm.parameters()], settings, strict=True):
        groups.append({"params": parameters, **own})
    optimizer = torch.optim.SGD(groups, 0.2, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    for epoch in (1, 2, 3):
        for data, target in loader:
            toys.toy_logits_loss(model(data), target).backward()
            if epoch == 1:
                model.layers[:2].zero_grad()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    return model.state_dict()


def unfreezing_cases(scheduler="linear"):
    spec, factor = SCHEDULERS[scheduler]
    config = FROZEN | {"lr_scheduler": spec}
    grouped = merge(config, {"optimizer": {"groups": [{"pattern": r"layers\.0", "lr": 0.05}]}})
    by_rules = [{"lr": 0.05, "weight_decay": 0.1}, {"lr": 0.05}, {}]
    return {
        "Unfreezing": (grouped, unfrozen_by_hand(config, factor, by_rules)),
        "AddingAGroup": (config, unfrozen_by_hand(config, factor, [{"lr": 0.05}] * 3)),
    }


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.quick_cases(1)
def test_unfrozen_parameters_join_the_optimizer_and_the_schedule(project, scheduler):
    for name, (config, expected) in unfreezing_cases(scheduler).items():
        with toys.trainer(name):
            whole = project.train(config).folder
            stopped = project.train_until(4, config).folder
            for step in (5, 6, 8, 12):
                project.train_until(step, "-r", stopped)
            project.train("-r", stopped)
        torch.testing.assert_close(last(whole)["state_dict"], expected)
        assert_same_run(stopped, whole)


@pytest.mark.parametrize(
    "scheduler",
    [
        {"type": "OneCycleLR", "args": {"max_lr": 0.1}},
        {"type": "ReduceLROnPlateau", "args": {"patience": 0, "threshold": 0.9, "min_lr": [0, 0]}},
        {"type": "CosineAnnealingLR", "args": {"T_max": 4}},
    ],
)
def test_an_added_group_follows_any_scheduler(project, scheduler):
    with toys.trainer("Unfreezing"):
        folder = project.train_until(12, FROZEN | {"lr_scheduler": scheduler}).folder
        project.train("-r", folder)
    rates = [group["lr"] for group in last(folder)["optimizer"]["param_groups"]]
    assert rates == pytest.approx([rates[0]] * 4)
    assert rates[0] < 0.1


def test_a_module_and_a_dict_in_stateful_are_trained_saved_and_restored(project):
    with toys.trainer("WithAHead"):
        result = project.train(FROZEN)
        stopped = project.train_until(7, FROZEN, "--set", "trainer.keep_optimizer=false").folder
        project.train("-r", stopped)
    assert "warning" not in result.err
    assert_same_run(stopped, result.folder)
    assert logged(stopped, "total")[15] == sum(range(16))
    heads = [load(stopped / f"checkpoint-step{step}.pth")["stateful"]["head"]["weight"] for step in (10, 15)]
    assert not torch.equal(*heads)
    assert logged(stopped, "val_head_loss")[15] < logged(stopped, "val_head_loss")[5]
    assert load(stopped / "model_best.pth")["stateful"].keys() == {"head", "seen"}


@pytest.mark.exhaustive
def test_these_edits_are_right_in_two_processes(project):
    jobs, expected = [], {}
    cases = unfreezing_cases()
    with toys.trainer("WithAHead"):
        cases["WithAHead"] = FROZEN, last(project.train(FROZEN).folder)["state_dict"]
    for name, (config, weights) in cases.items():
        jobs.append(["with-toy", name])
        for strategy in ("ddp", "zero", "fsdp"):
            run = [config, "--run-id", name + strategy, "--set", f"trainer.strategy={strategy}"]
            jobs += [["stop-at", 8, *run], ["train", *run]]
            expected[name + strategy] = weights
    jobs += [["with-toy", "UnequalPasses"], ["train", toy_config(model={"args": {"batch_norm": True}})]]
    finish(project.launch(*jobs, processes=2))
    for name, weights in expected.items():
        torch.testing.assert_close(last(project.saved / "toy" / name)["state_dict"], weights, rtol=1e-4, atol=1e-5)


def test_state_that_no_part_claims_is_kept_and_a_new_part_starts_afresh(project):
    def with_part(name):
        class WithPart(Trainer):
            def train(self):
                self.stateful[name] = {"value": name}
                super().train()

        return WithPart

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(train, "Trainer", with_part("old"))
        folder = project.train_until(3, toy_config()).folder
        patch.setattr(train, "Trainer", with_part("new"))
        err = project.train("-r", folder).err
    assert 'no stateful["new"]' in err and "The run had old" in err
    assert last(folder)["stateful"] == {"old": {"value": "old"}, "new": {"value": "new"}}


def built(project, **changes):
    return train.build_trainer(ConfigParser(merge(toy_config(**changes), {"trainer": {"save_dir": project.saved}})))


def test_the_trainer_s_own_parts_are_in_stateful(project):
    trainer = built(project)
    parts = list(map(id, trainer.stateful.values()))
    assert all(id(part) in parts for part in (trainer.model, trainer.optimizer, trainer.scaler, trainer.state))


@pytest.mark.parametrize(
    "edit, words",
    [
        (lambda t: t.stateful.__setitem__("count", 3), "Put it in a dict"),
        (lambda t: t.stateful.__setitem__("optimizer", {}), "another name"),
        (lambda t: t.stateful.__setitem__("odd", {"value": object()}), "odd state holds a object"),
        (lambda t: t.optimizers.append(torch.optim.SGD(t.model.layers[0].parameters())), "must be saved too"),
        (lambda t: t.optimizer.add_param_group({"params": torch.nn.Linear(1, 1).parameters()}), "trainer.stateful"),
        (lambda t: t.model.add_module("late", torch.nn.Linear(1, 1)), "model's constructor"),
        (lambda t: t.config["trainer"].update(epochs=9), "trainer.epochs changed after"),
        (lambda t: setattr(t, "train_step", lambda batches: {"logits": torch.ones(3)}), "Cannot log logits"),
    ],
)
def test_an_edit_that_cannot_work_is_stopped_before_any_step(project, edit, words):
    trainer = built(project)
    with pytest.raises(ConfigError, match=words):
        edit(trainer)
        trainer.train()
    assert trainer.state.step == 0


def test_state_outside_stateful_gets_one_warning_if_it_changes(project, capsys):
    trainer = built(project)
    trainer.average = {name: value.clone() for name, value in trainer.model.state_dict().items()}
    trainer.teacher, trainer.head, trainer.decay = toys.ToyModel(), trainer.model.layers[4], 0.9
    trainer.optimizer.register_step_post_hook(lambda *_: trainer.average["layers.0.bias"].data.add_(1) is None or None)
    trainer.train()
    warnings = [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")]
    assert len(warnings) == 1 and "average changes in training" in warnings[0]


def test_tensors_and_numpy_scalars_are_logged_as_numbers(project):
    class Logging(Trainer):
        def train_step(self, micro_batches):
            log = super().train_step(micro_batches) | {"tensor": torch.tensor([0.25], requires_grad=True)}
            self.writer.write(self.state.step, 1, {"direct": torch.tensor(0.5), "numpy": np.float32(0.75)})
            return log | ({"once": np.int64(7)} if self.state.step == 2 else {})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(train, "Trainer", Logging)
        folder = project.train(toy_config(trainer={"tensorboard": True})).folder
    assert [set(logged(folder, name).values()) for name in ("tensor", "direct", "numpy")] == [{0.25}, {0.5}, {0.75}]
    assert logged(folder, "once") == {4: 7}
    with (folder / "metrics.jsonl").open("a") as file:  # as an earlier release wrote it
        file.write('{"step": 15, "epoch": 3, "old": "tensor(0.34)"}\n')
    page = project.report(folder)
    assert isinstance(page, Page) and "tensor" in page.sections and "old" not in page.sections


def test_a_score_of_your_own_can_be_monitored(project):
    class Scoring(Trainer):
        def score(self, split):
            return super().score(split) | {"val_mine": torch.tensor(-abs(self.state.step - 10))}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(train, "Trainer", Scoring)
        assert "score_names" in project.refused(toy_config(trainer={"monitor": "max val_mine"}))
        trainer = built(project, trainer={"monitor": "max val_mine"})
    trainer.score_names.append("val_mine")
    trainer.train()
    assert load(trainer.config.save_dir / "model_best.pth")["step"] == 10


@pytest.mark.parametrize("key", ["ema_decay", "ema_every", "unfreeze_epoch", "fgm", "min_steps", "rdrop_weight"])
def test_a_trainer_setting_of_your_own_is_kept(project, key):
    result = project.train(toy_config(trainer={"epochs": 1}), "--set", f"trainer.{key}=2")
    assert last(result.folder)["config"]["trainer"][key] == 2
    assert f"only if your code reads them: {key}" in result.err
    assert "Did you mean" not in result.err


@pytest.mark.parametrize(
    "key, meant",
    [
        ("epcohs", "epochs"),
        ("moniter", "monitor"),
        ("max_step", "max_steps"),
        ("lr", "args.lr"),
        ("bf16", "precision"),
        ("epocks", "epochs"),
    ],
)
def test_a_trainer_setting_that_looks_like_ours_is_refused(project, key, meant):
    assert meant in project.refused(toy_config(trainer={key: 1})).partition("Did you mean")[2]


def test_a_dict_output_works_with_the_stock_loss_metrics_and_scripts(project):
    plain = toy_config(metrics=["accuracy", "macro_f1", "roc_auc"])
    folder = project.train(merge(plain, {"model": {"type": "ToyFeatures"}})).folder
    reference = project.train(plain).folder
    assert records(folder) == records(reference)
    assert json.loads(project.run("test", "-r", folder).out) == json.loads(project.run("test", "-r", reference).out)
    rows = [project.run("predict", "-r", run, "[1, 0, 0, 0]").rows[0]["prediction"] for run in (folder, reference)]
    assert rows[0]["logits"] == rows[1]


def stopped_and_resumed(project, make, step, **changes):
    """The folders of an unbroken run and of a resumed one, and the last trainer. `make` edits a new trainer."""
    config = merge(toy_config(**changes), {"trainer": {"save_dir": project.saved}})
    (whole := make(train.build_trainer(ConfigParser(config)))).train()
    stopped = make(train.build_trainer(ConfigParser(config)))
    stopped.optimizer.register_step_post_hook(
        lambda *_: setattr(stopped.stop, "number", 15 * (stopped.state.step == step))
    )
    with pytest.raises(Interrupted):
        stopped.train()
    (resumed := make(train.build_trainer(ConfigParser(None, stopped.config.save_dir)))).train()
    return whole.config.save_dir, resumed.config.save_dir, resumed


def test_a_dict_s_tensors_and_arrays_are_restored_in_place(project, capsys):
    def make(trainer):
        trainer.count, trainer.array = torch.zeros(()), np.zeros(2)
        trainer.stateful["mine"] = {"count": trainer.count, "array": trainer.array, "inner": [{"steps": 0}]}
        inner = trainer.stateful["mine"]["inner"][0]

        def count(*_):
            trainer.count += 1
            trainer.array += 1
            inner["steps"] += 1

        trainer.optimizer.register_step_post_hook(count)
        return trainer

    _, folder, trainer = stopped_and_resumed(project, make, 6)
    assert (trainer.count, trainer.array[0], last(folder)["stateful"]["mine"]["inner"]) == (15, 15, [{"steps": 15}])
    assert "no checkpoint" not in capsys.readouterr().err


def test_a_plain_object_or_an_array_outside_stateful_gets_a_warning(project, capsys):
    trainer = built(project)
    trainer.average = types.SimpleNamespace(trainer=trainer, model=trainer.model, shadow={"w": torch.zeros(2)})
    trainer.counts, trainer.helper = np.zeros(3), types.SimpleNamespace(trainer=trainer, model=trainer.model)

    def update(*_):
        trainer.average.shadow["w"] += 1
        trainer.counts += 1

    trainer.optimizer.register_step_post_hook(update)
    trainer.train()
    assert re.findall(r"trainer's (\w+) changes", capsys.readouterr().err) == ["average", "counts"]


def test_a_parameter_of_a_plain_class_is_learnt_at_its_group_s_lr_and_saved(project):
    class Tempered:
        def __init__(self):
            self.log_t = torch.nn.Parameter(torch.zeros(()))

        def __call__(self, output, target):
            return toys.toy_steep(output / self.log_t.exp(), target)

    config = toy_config(loss="Tempered", optimizer={"groups": [{"pattern": "log_t", "lr": 0.5}]}, lr_scheduler=None)
    saved = last(train.train(config, {"trainer.save_dir": project.saved}, extra=[Tempered]).folder)
    assert abs(saved["loss"]["state"]["log_t"]) > 0.3
    assert saved["optimizer"]["param_groups"][-1]["lr"] == 0.5


def test_a_model_may_unfreeze_itself_in_its_forward_pass(project):
    def make(trainer):
        def unfreeze(model, inputs):
            if trainer.state.step == 6:
                model.requires_grad_(True)

        trainer.model.register_forward_pre_hook(unfreeze)
        return trainer

    whole, resumed, _ = stopped_and_resumed(project, make, 6, **merge(FROZEN, {"trainer": {"max_grad_norm": 0.1}}))
    assert_same_run(resumed, whole)
    assert len(last(whole)["optimizer"]["param_groups"]) == 4


def test_layers_that_a_hand_built_optimizer_lacks_join_it_once_they_are_unfrozen(project):
    config = ConfigParser(merge(toy_config(lr_scheduler=None), {"trainer": {"save_dir": project.saved}}))
    loader, model = config.init_obj("data_loader", module_data), config.init_obj("model", module_model)
    before = model.layers[0].weight.clone()
    model.layers[:2].requires_grad_(False)
    optimizer = torch.optim.Adam(model.layers[4].parameters())
    toys.Unfreezing(model, toys.toy_steep, [], optimizer, config, "cpu", loader).train()
    assert not torch.equal(model.layers[0].weight, before)


@pytest.mark.parametrize("careful", [True, False])
def test_weights_swapped_in_for_validation_are_never_saved_as_the_model(project, monkeypatch, careful):
    class Swapping(Trainer):
        def validate(self):
            weight = self.model.layers[0].weight.data
            weight.neg_()
            if self.state.step == 10 and self.config.run_id:
                signal.raise_signal(signal.SIGTERM)
            try:
                super().validate()
            except Interrupted:
                weight.mul_(-1 if careful else 1)
                raise
            weight.neg_()

    monkeypatch.setattr(train, "Trainer", Swapping)
    config = toy_config(trainer={"save_minutes": 1e-9})
    reference = project.train(config).folder
    result = project.train(config, "--run-id", "a", status=143)
    assert (last(result.folder)["step"], "finally" in result.err) == ((10, False) if careful else (9, True))
    project.train("-r", result.folder)
    assert_same_run(result.folder, reference)


def test_a_second_optimizer_s_settings_cannot_change_on_resume(project, monkeypatch):
    class WithSecond(Trainer):
        def train(self):
            self.stateful["second"] = self.config.init_obj("second", torch.optim, self.model.layers[4])
            self.optimizers.append(self.stateful["second"])
            super().train()

    monkeypatch.setattr(train, "Trainer", WithSecond)
    folder = project.train_until(3, toy_config(second={"type": "SGD", "args": {"lr": 0.1}})).folder
    assert "second.args.lr cannot change" in project.refused("-r", folder, "--set", "second.args.lr=1")


def test_a_trainer_that_added_a_group_goes_on_after_ctrl_c(project):
    with toys.trainer("AddingAGroup"):
        reference = project.train(FROZEN).folder
        trainer = built(project, **FROZEN)
    trainer.optimizer.register_step_post_hook(lambda *_: setattr(trainer.stop, "number", 2 * (trainer.state.step == 6)))
    with pytest.raises(Interrupted):
        trainer.train()
    trainer.train()
    assert_same_run(trainer.config.save_dir, reference)
