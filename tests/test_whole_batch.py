"""Losses that compare rows, against the uncut batch in a loop written out by hand."""

import collections
import json

import pytest
import torch
import toys
from support import assert_same_run, finish, last, logged, token_config, toy_config

import data_loader as module_data
import model as module_model
import train
from base.step import whole_batch
from parse_config import ConfigParser
from trainer import Trainer
from utils.config.read import merge
from utils.errors import ConfigError
from utils.seeding import derive_seed, seed_everything
from utils.tensors import call, concatenate

SGD = {
    "optimizer": {"type": "SGD", "args": {"lr": 0.1, "momentum": 0}, "weight_decay": None},
    "lr_scheduler": None,
    "trainer": {"epochs": 2, "log_every": 1, "max_grad_norm": None},
}
CASES = {
    "declared": merge(toy_config(model={"type": "ToyFeatures", "args": {}}, loss="ToyContrastive"), SGD),
    "class-weights": merge(toy_config(model={"args": {"dropout": 0}}, loss="toy_class_weights"), SGD),
    "tokens": merge(token_config(loss="toy_token_mean", metrics=[]), SGD),
}


def by_hand(config):
    """The weights, the loss at each step, and the loss of the whole validation set at the end."""
    parser = ConfigParser(config, training=False)
    loader, criterion = parser.init_obj("data_loader", module_data), parser.init_loss(module_model)
    model, values = parser.init_obj("model", module_model), []
    optimizer = torch.optim.SGD([*model.parameters(), *getattr(criterion, "parameters", list)()], 0.1)
    for _ in range(2):
        for data, target in loader:
            (loss := criterion(call(model, data), target)).backward()
            optimizer.step()
            optimizer.zero_grad()
            values.append(loss.item())
    valid = loader.split_validation()
    data, target = valid.load(valid.sampler, 0)
    return model.state_dict(), values, criterion(call(model, data), target).item()


def assert_as_by_hand(folder, expected):
    weights, values, validation = expected
    torch.testing.assert_close(last(folder)["state_dict"], weights, rtol=1e-4, atol=1e-5)
    assert list(logged(folder, "loss").values()) == pytest.approx(values, rel=1e-4)
    assert last(folder)["scores"]["val_loss"] == pytest.approx(validation, rel=1e-4)


@pytest.mark.parametrize("size, eval_size", [(None, 100), (1, 1), (3, 4)])
@pytest.mark.parametrize("case", CASES)
def test_any_cut_gives_the_whole_batch_s_gradient_and_validation_loss(project, case, size, eval_size):
    cut = {"trainer": {"micro_batch_size": size}, "data_loader": {"args": {"eval_batch_size": eval_size}}}
    result = project.train(merge(CASES[case], cut))
    assert_as_by_hand(result.folder, by_hand(CASES[case]))
    assert result.err.count("whole_batch") == (case != "declared")


@pytest.mark.parametrize("case", CASES)
def test_a_resume_and_test_py_remember_the_loss(project, case):
    config = merge(CASES[case], {"trainer": {"micro_batch_size": 3, "keep_optimizer": False}})
    folder = project.train_until(3, config).folder
    assert "whole_batch" not in project.train("-r", folder).err
    assert_same_run(folder, project.train(config).folder)
    sizes = [["--set", f"trainer.micro_batch_size={size}"] for size in (2, 7)]
    small, large = (json.loads(project.run("test", "-r", folder, *size).out)["loss"] for size in sizes)
    assert small == pytest.approx(large, rel=1e-5)


@pytest.mark.exhaustive
def test_three_processes_give_the_same(project):
    """Some steps leave a process with no rows."""
    jobs = []
    for case, config in CASES.items():
        for strategy in ("ddp", "zero", "fsdp"):
            run = [
                merge(config, {"trainer": {"micro_batch_size": 2, "strategy": strategy}}),
                "--run-id",
                case + strategy,
            ]
            jobs += [["stop-at", 3, *run], ["train", *run]]
    finish(project.launch(*jobs, processes=3))
    for case, config in CASES.items():
        for strategy in ("ddp", "zero", "fsdp"):
            assert_as_by_hand(project.saved / "toy" / (case + strategy), by_hand(config))


def test_both_passes_draw_the_same_dropout_and_batch_norm_counts_one(project):
    """Against one graph over the same micro-batches, which is what gradient caching avoids holding."""
    model = {"args": {"dropout": 0.5, "batch_norm": True}}
    config = merge(CASES["declared"], {"model": model, "trainer": {"micro_batch_size": 4, "max_steps": 1}})
    folder = project.train(config).folder
    parser = ConfigParser(config, training=False)
    loader, model = parser.init_obj("data_loader", module_data), parser.init_obj("model", module_model)
    data, target = next(iter(loader))
    seed_everything(derive_seed(42, "step", 0, 0))
    output = concatenate([model(half) for half in data.split(4)])
    toys.ToyContrastive()(output | {"size": output["size"].mean()}, target).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    torch.testing.assert_close(last(folder)["state_dict"], model.state_dict())


def test_it_is_called_once_a_step_with_the_graph_of_one_micro_batch_at_most(project, monkeypatch):
    monkeypatch.setattr("trainer.trainer.dry_run", lambda *_: None)  # whose graph is dropped with no backward pass
    calls, graphs = [], []

    def counted(output, target):
        calls.append(len(target))
        return toys.toy_class_weights(output, target)

    counted.whole_batch = True
    config = toy_config(loss="counted", trainer={"epochs": 1, "micro_batch_size": 2, "save_dir": project.saved})
    trainer = train.build_trainer(ConfigParser(config, extra=[counted]))
    trainer.model.register_forward_hook(lambda _, x, output: graphs.append(1) if output.requires_grad else None)
    trainer.model.layers[0].weight.register_hook(lambda _: graphs.append(-1))
    trainer.train()
    assert calls == [8, 8, 8, 8, 5, 13]
    assert torch.tensor(graphs).cumsum(0).max() == 1


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("size", [None, 1, 3])
def test_the_check_passes_a_mean_over_rows_and_leaves_no_trace(project, monkeypatch, size, precision):
    model = {"type": "ToyFeatures", "args": {"dropout": 0.3, "batch_norm": size is None}}
    config = toy_config(model=model, loss="toy_logits_loss", trainer={"micro_batch_size": size, "precision": precision})
    checked = project.train(config)
    monkeypatch.setattr(toys.toy_logits_loss, "whole_batch", False, raising=False)
    assert "whole_batch" not in checked.err
    assert_same_run(checked.folder, project.train(config).folder)


def test_a_loss_that_the_first_batch_hides_is_caught_later(project):
    steps = []

    def late(output, target):
        loss = toys.toy_steep(output, target)
        return loss + output.var(0).sum() if len(steps) >= 3 else loss

    config = toy_config(loss="late", trainer={"save_dir": project.saved})
    trainer = train.build_trainer(ConfigParser(config, extra=[late]))
    trainer.optimizer.register_step_post_hook(lambda *_: steps.append(trainer.loss_fn.whole_batch))
    trainer.train()
    assert steps.index(True) == 3


def test_a_large_validation_set_is_taken_in_blocks_or_with_a_warning(project, monkeypatch):
    monkeypatch.setattr(whole_batch, "VALIDATION_ROWS", 5)
    small, large = (
        merge(CASES["declared"], {"data_loader": {"args": {"batch_size": 8, "eval_batch_size": n}}}) for n in (2, 9)
    )
    values = [logged(project.train(config).folder, "val_loss")[10] for config in (small, large)]
    assert values[0] == pytest.approx(values[1], rel=1e-5)
    assert values[0] != pytest.approx(by_hand(CASES["declared"])[2], rel=0.01)
    monkeypatch.setattr(whole_batch, "VALIDATION_BYTES", 10)
    assert "depends on eval_batch_size" in project.train(small).err


Pair = collections.namedtuple("Pair", "logits size")


class Shaped(toys.ToyFeatures):
    """The same network, with its output in other shapes."""

    def __init__(self, shape):
        super().__init__()
        self.shape = shape

    def forward(self, x):
        logits, features, size = map(super().forward(x).get, ("logits", "features", "size"))
        return {
            "tuple": (logits, size),
            "named": Pair(logits, size),
            "scale": {"logits": logits, "scale": self.layers[4].bias[:1] + 1},
            "table": {"features": features, "table": self.layers[4].weight},
            "views": torch.cat([logits, 2 * logits]),
        }[self.shape]


def weighted(output, target):
    if isinstance(output, tuple):
        return toys.toy_class_weights(output[0], target) + 0.1 * getattr(output, "size", output[1])
    if "scale" in output:
        return toys.toy_class_weights(output["logits"] * output["scale"], target)
    return toys.toy_class_weights(output["features"] @ output["table"].T, target)


def trained(project, shape, loss, size):
    config = merge(CASES["class-weights"], {"model": {"type": "Shaped", "args": {"shape": shape}}, "metrics": []})
    changes = {"loss": loss.__name__, "trainer.micro_batch_size": size, "trainer.save_dir": project.saved}
    return train.train(config, changes, extra=[Shaped, loss]).folder


@pytest.mark.parametrize("shape", ["tuple", "named", "scale", "table"])
def test_outputs_may_hold_values_for_the_whole_batch(project, shape):
    whole = trained(project, shape, weighted, None)
    for size in (2, 3):
        assert_same_run(trained(project, shape, weighted, size), whole, 1e-5)


def test_a_table_in_the_output_does_not_make_a_mean_look_like_something_else(project, capsys):
    def by_table(output, target):
        return toys.toy_steep(output["features"] @ output["table"].T, target)

    assert_same_run(trained(project, "table", by_table, 2), trained(project, "table", by_table, None), 1e-5)
    assert "whole_batch" not in capsys.readouterr().err


def test_views_stacked_along_the_rows_are_not_joined_in_silence(project):
    def two_views(output, target):
        return sum(toys.toy_steep(view, target) for view in output.chunk(2))

    with pytest.raises(ConfigError, match="Could not check"):
        trained(project, "views", two_views, 4)
    two_views.whole_batch = True
    with pytest.raises(ConfigError, match=r"\[rows, views"):
        trained(project, "views", two_views, 4)


@pytest.mark.parametrize("size", [None, 2])
def test_a_term_in_compute_loss_that_compares_rows_is_refused(project, monkeypatch, size):
    class Inline(Trainer):
        def compute_loss(self, model, batch):
            output = model(batch.data)
            return output, {"loss": toys.toy_class_weights(output, batch.target)}

    monkeypatch.setattr(train, "Trainer", Inline)
    err = project.train(toy_config(trainer={"micro_batch_size": size}), status=2).err
    assert "the term loss is not a mean over rows" in err and "whole_batch" in err


def test_a_term_may_take_a_gradient(project, monkeypatch):
    class Penalty(Trainer):
        def compute_loss(self, model, batch):
            batch.data.requires_grad_(model.training)
            output, losses = super().compute_loss(model, batch)
            if model.training:
                (slope,) = torch.autograd.grad(output[:, 0].sum(), batch.data, create_graph=True)
                losses["slope"] = slope.square().sum(1).mean()
            return output, losses

    monkeypatch.setattr(train, "Trainer", Penalty)
    config = merge(toy_config(model={"args": {"dropout": 0}}), SGD)
    cut = project.train(config, "--set", "trainer.micro_batch_size=3").folder
    assert_same_run(cut, project.train(config).folder, 1e-5)


def test_torch_s_own_loss_takes_its_class_weights_from_the_config(project):
    loss = {"type": "CrossEntropyLoss", "args": {"weight": [1, 5, 0.2]}}
    changes = {"loss": loss, "trainer.micro_batch_size": 3, "trainer.save_dir": project.saved}
    folder = train.train(CASES["class-weights"], changes, extra=[torch.nn.CrossEntropyLoss]).folder
    assert_as_by_hand(folder, by_hand(CASES["class-weights"]))
