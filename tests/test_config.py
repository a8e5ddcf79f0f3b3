"""Every mistake in a config stops the run before training, with its place and the way out."""

import json
import os

import numpy as np
import pytest
import torch
import toys
from support import last, load, toy_config

import model as module_model
from parse_config import ConfigParser
from utils.config.read import merge, read_config
from utils.errors import ConfigError
from utils.files import to_json


@pytest.mark.parametrize(
    "change, words",
    [
        ("optimiser={}", ["optimiser", "'optimizer'"]),
        ("lr_schedular=null", ["lr_schedular", "'lr_scheduler'"]),
        ("epochs=3", ["trainer.epochs"]),
        ("learning_rate=0.1", ["optimizer.args.lr"]),
        ("scheduler.type=StepLR", ["lr_scheduler"]),
        ("data.args.batch_size=1", ["no top-level key data"]),
        ("extends=x.json", ["in a config file"]),
        ("data_loader.args.batch_size=-1", ["data_loader.args.batch_size", "greater than 0"]),
        ("data_loader.args.validation_split=-0.1", ["data_loader.args.validation_split", "or equal to 0"]),
        ("lr=0.1", ["optimizer.args.lr"]),
        ("trainer.epoch=3", ["trainer.epoch:", "'epochs'"]),
        ("trainer.early_stp=null", ["trainer.early_stp", "'early_stop'"]),
        ("trainer.epochs=three", ["trainer.epochs", "integer", '"three"']),
        ("trainer.epochs=2.5", ["trainer.epochs", "integer"]),
        ("trainer.epochs=0", ["trainer.epochs", "greater than 0"]),
        ("trainer.epochs=true", ["trainer.epochs", "true"]),
        ("trainer.epochs=null", ["epochs or max_steps"]),
        ("trainer.epochs.more=1", ["trainer.epochs.more", "epochs is 3"]),
        ("trainer.eval_every=2.5", ["trainer.eval_every", "integer", "equal to 1"]),
        ("trainer.precision=bf61", ["trainer.precision", "'bf16'"]),
        ("trainer.tensorboard=no", ["trainer.tensorboard", "boolean"]),
        ("trainer.cpu_offload=true", ["fsdp"]),
        ("trainer.gradient_checkpointing=true", ["trainer.gradient_checkpointing"]),
        ("trainer.micro_batch_tokens=10", ["trainer.micro_batch_tokens", "lengths"]),
        ("trainer.monitor=max val_acuracy", ["trainer.monitor", "'val_accuracy'"]),
        ("trainer.monitor=max accuracy", ["trainer.monitor", "'val_accuracy'"]),
        ("trainer.monitor=val_loss", ["trainer.monitor", "min or max"]),
        ("model.type=ToyModle", ["model.type", "'ToyModel'"]),
        ("model.args.dropuot=0.1", ["model.args.dropuot", "'dropout'"]),
        ("model.args.dropout=high", ["model.args.dropout", "number"]),
        ("model.arg={}", ["model.arg:", "'args'"]),
        ('model={"args": {}}', ["model.type is missing"]),
        ("model=null", ["model is missing"]),
        ("data_loader.args.batchsize=4", ["data_loader.args.batchsize", "'batch_size'"]),
        ("data_loader.args={}", ["data_loader.args.batch_size is missing"]),
        ("data_loader.args.validation_split=50", ["cannot hold out 50 of 50"]),
        ('data_loader.data_files={"vaild": "x"}', ["data_loader.data_files.vaild", "'valid'"]),
        ('data_loader.data_files={"train": "x"}', ["ToyLoader has no data_files"]),
        ("optimizer.type=LBFGS", ["optimizer.type", "LBFGS"]),
        ("optimizer.type=adamw", ["optimizer.type", "'AdamW'"]),
        ("optimizer.args.lr=NaN", ["optimizer.args.lr", "finite"]),
        ("optimizer.args.lr=1e999", ["optimizer.args.lr", "finite"]),
        ('optimizer.args.lr="1e-3"', ["optimizer.args.lr", "number"]),
        ("optimizer.args.lr=-1", ["optimizer.args", "Invalid learning rate"]),
        ("optimizer.args.beta=[0.9,0.9]", ["optimizer.args.beta", "'betas'"]),
        ("optimizer.args.betas=[0.9]", ["optimizer.args.betas", "more items"]),
        ("optimizer.args.weight_decay=0.1", ["optimizer.weight_decay", "also set"]),
        ('optimizer.groups=[{"pattern": "nothing", "lr": 1}]', ["optimizer.groups.0", "layers.0.weight"]),
        ('optimizer.groups=[{"pattern": "*bias"}]', ["optimizer.groups.0", "regular expression"]),
        ('optimizer.groups=[{"pattern": "bias", "rl": 1}]', ["optimizer.groups.0.rl"]),
        ("lr_scheduler.args.warm_up=2", ["lr_scheduler.args.warm_up", "'warmup'"]),
        ("lr_scheduler.type=StepLr", ["lr_scheduler.type", "'StepLR'"]),
        ('lr_scheduler={"type": "StepLR"}', ["lr_scheduler.args.step_size is missing"]),
        ("loss=crossentropy", ["loss", "'cross_entropy'"]),
        ("loss.args.smoothing=0.1", ["loss.args.smoothing", "'label_smoothing'"]),
        ('metrics=["accuracy", "macrof1"]', ["metrics.1", "'macro_f1'"]),
        ("metrics=accuracy", ["metrics", "array"]),
        ('metrics=["f1", {"type": "f1", "args": {"average": "micro"}}]', ["metrics.1", '"name"']),
        ('test_metrics=["rocauc"]', ["test_metrics.0", "'roc_auc'"]),
        ("name=../elsewhere", ["name", "folder"]),
        ("seed=-1", ["seed"]),
        ("epoch=1", ["trainer.epochs"]),
        ('optimizer.groups=[{"pattern": "bias", "lr": -0.1}]', ["optimizer.groups.0.lr"]),
        ("nothing", ["KEY=VALUE"]),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing_behind(project, change, words):
    message = project.refused(toy_config(), "--set", change)
    assert all(word in message for word in words), message
    assert not list(project.saved.glob("*/*"))


@pytest.mark.parametrize("name", ["os.system", "torch.nn.Linear", "Tensor", "nn", "make_config", "from_hub", "_Curve"])
def test_a_type_is_never_an_import_path_or_a_helper(project, name):
    assert "unknown type" in project.refused(toy_config(model={"type": name, "args": {}}))


@pytest.mark.parametrize("name", ["from_web", "find_files", "sample_topics", "write_splits", "DataFiles", "Path"])
def test_a_loader_type_cannot_be_a_helper(project, name):
    assert "unknown type" in project.refused(toy_config(data_loader={"type": name, "args": {}}))


def test_monitoring_validation_needs_validation_data(project):
    config = toy_config(data_loader={"args": {"validation_split": None}})
    assert "no validation data" in project.refused(config, "--set", "trainer.monitor=min val_loss")
    assert "Model: " in project.train(config).out


def test_keys_of_your_own_are_kept(project):
    own = {"notes": "x", "optimizer_d": {"type": "SGD"}, "model2": 1, "loss_weights": [1], "data": {}, "_comment": ""}
    saved = last(project.train(toy_config(**own), "--set", "tag=new").folder)["config"]
    assert saved.items() >= (own | {"tag": "new"}).items()


@pytest.mark.parametrize("stray", [{"epochs": 5}, {"trainer": {"epocks": 5}}])
def test_a_misplaced_key_is_refused_unless_a_run_already_has_it(project, stray):
    assert "epochs'?" in project.refused(toy_config(**stray))
    path = project.train_until(3, toy_config()).folder / "checkpoint-step3.pth"
    checkpoint = load(path)
    torch.save(checkpoint | {"config": merge(checkpoint["config"], stray)}, path)
    assert last(project.train("-r", path).folder)["step"] == 15


def test_overrides(project):
    changes = ["trainer.epochs=1.0", 'lr_scheduler={"type": "ConstantLR"}', "metrics=null", "name=007 run"]
    flags = [text for change in changes for text in ("--set", change)]
    saved = last(project.train(toy_config(), *flags, "--lr", "1e-3", "--bs", 37).folder)
    assert (saved["step"], saved["config"]["name"], saved["config"]["metrics"]) == (1, "007 run", [])
    assert saved["config"]["lr_scheduler"] == {"type": "ConstantLR"}
    assert saved["optimizer"]["param_groups"][0]["initial_lr"] == 1e-3


def test_the_device_flag_limits_the_gpus(project, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    project.train(toy_config(), "-d", "2,3")
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "2,3"


@pytest.mark.parametrize(
    "args, words", [([], "-c"), (["-c", "none.json"], "none.json"), (["-r", "x", "--debug"], "-r")]
)
def test_a_wrong_command(project, args, words):
    assert words in project.refused(*args)


@pytest.mark.parametrize(
    "text, words",
    [
        ('{\n  "a": 1\n  "b": 2\n}', "line 3, column 3: broken JSON"),
        ('{\n  "a": [1, 2,],\n  "b": 2\n}', r"line 2, column 1[34]: .*trailing comma"),
        ('{\n  "a": "http://x,}", // why\n}', "line 2, column 22: .*no comments"),
        ("# why\n{}", "line 1, column 1: .*no comments"),
        ('{"a": {"b": 1},\r\n "c": {"b": 1,\r "b": 2}}', "the key 'b' is repeated"),
        ("{'a': 1}", "line 1, column 2: .*needs straight double quotes"),
        ('{"a": True}', "line 1, column 7"),
        ("", "line 1, column 1: broken JSON"),
        ("[]", "JSON object"),
        ("[" * 100_000, "nested more than 100"),
        ('{"arch": {}, "model": {}}', "keep one"),
        ('{"extends": "none.json"}', "extends"),
    ],
)
def test_broken_json_is_named_with_its_place(tmp_path, text, words):
    (path := tmp_path / "config.json").write_bytes(text.encode())
    with pytest.raises(ConfigError, match=words):
        read_config(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_any_encoding_and_line_end(tmp_path, encoding, newline):
    config = {"name": "실험 é", "trainer": {"epochs": 2}}
    (path := tmp_path / "c.json").write_text(
        json.dumps(config, indent=2, ensure_ascii=False), encoding, newline=newline
    )
    assert read_config(path) == config


def test_another_encoding_is_named(tmp_path):
    (path := tmp_path / "c.json").write_bytes('{\n"name": "café"}'.encode("cp1252"))
    with pytest.raises(ConfigError, match=r"c\.json.*utf-8"):
        read_config(path)


def test_extends_merges_under_and_a_new_type_brings_its_own_args(tmp_path):
    (tmp_path / "more").mkdir()
    files = {
        "a.json": {"arch": {"type": "M", "args": {"x": 1, "y": 2}}, "optimizer": {"type": "A", "args": {"b": 1}}},
        "more/b.json": {"extends": "../a.json", "model": {"args": {"y": 3}}, "metrics": ["m", "n"]},
        "more/c.json": {"extends": "b.json", "optimizer": {"type": "S", "args": {"c": 1}}, "metrics": ["o"]},
    }
    for name, config in files.items():
        (tmp_path / name).write_text(json.dumps(config))
    assert read_config(tmp_path / "more/c.json") == {
        "model": {"type": "M", "args": {"x": 1, "y": 3}},
        "optimizer": {"type": "S", "args": {"c": 1}},
        "metrics": ["o"],
    }
    (tmp_path / "a.json").write_text('{"extends": "more/c.json"}')
    with pytest.raises(ConfigError, match=r"circular: .*c\.json extends .*b\.json extends .*a\.json extends .*c\.json"):
        read_config(tmp_path / "more/c.json")


def test_a_new_file_needs_no_registration_and_a_name_defined_twice_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(module_model, "__path__", [*module_model.__path__, str(tmp_path)])
    (tmp_path / "mine.py").write_text("def my_loss(output, target, k=1): return k\ndef accuracy(o, t): return 0")
    config = ConfigParser({"loss": {"type": "my_loss", "args": {"k": 7}}, "metrics": ["accuracy"]}, training=False)
    try:
        assert config.init_loss(module_model)(0, 0) == config.init_ftn("loss", module_model)(0, 0) == 7
        with pytest.raises(ConfigError, match=r"defined twice, in model/metric\.py and model/mine\.py"):
            config.init_metrics(module_model)
    finally:
        del module_model.mine


def test_weight_decay_goes_by_type_and_shape_and_groups_by_pattern():
    model = torch.nn.ModuleDict(
        {
            "norm_like_name": torch.nn.Linear(2, 2),
            "plain": torch.nn.LayerNorm((2, 2)),
            "table": torch.nn.Embedding(2, 2),
            "head": torch.nn.Linear(2, 2),
            "frozen": torch.nn.Linear(2, 2).requires_grad_(False),
        }
    )
    spec = {"type": "AdamW", "args": {"lr": 1}, "weight_decay": 0.3, "groups": [{"pattern": "^head", "lr": 5}]}
    optimizer = ConfigParser({"optimizer": spec}, training=False).init_obj("optimizer", torch.optim, model)
    settings = {
        id(p): (group["lr"], group["weight_decay"]) for group in optimizer.param_groups for p in group["params"]
    }
    assert {name: settings[id(p)] for name, p in model.named_parameters() if id(p) in settings} == {
        "norm_like_name.weight": (1, 0.3),
        "norm_like_name.bias": (1, 0),
        "plain.weight": (1, 0),
        "plain.bias": (1, 0),
        "table.weight": (1, 0.3),
        "head.weight": (5, 0.3),
        "head.bias": (5, 0),
    }


def test_a_constructor_gets_only_what_it_names(project):
    class ToySpy(toys.ToyModel):
        def __init__(self, seed, **others):
            super().__init__()
            self.given = (seed, others)

    ToySpy.__module__ = toys.__name__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(toys, "ToySpy", ToySpy, raising=False)
        config = ConfigParser({"seed": 7, "arch": {"type": "ToySpy", "args": {"mine": 1}}}, training=False)
        assert config.init_obj("arch", toys).given == (7, {"mine": 1})


@pytest.mark.parametrize("key", ["optimizer", "optimizer_d"])
def test_a_group_s_own_weight_decay_reaches_norms_and_biases_in_any_optimizer(key):
    model = toys.ToyModel()
    spec = {"type": "AdamW", "weight_decay": 0.3, "groups": [{"pattern": r"layers\.1", "weight_decay": 0.7}]}
    optimizer = ConfigParser({key: spec}, training=False).init_obj(key, torch.optim, model)
    decay = {p: group["weight_decay"] for group in optimizer.param_groups for p in group["params"]}
    assert [decay[p] for p in model.parameters()] == [0.3, 0, 0.7, 0.7, 0.3, 0]


def test_a_type_error_inside_a_model_is_not_blamed_on_the_config():
    class Faulty(toys.ToyModel):
        def __init__(self, width=8):
            torch.nn.Linear(1, 1, width=width)

    class PassingOn(toys.ToyModel):
        def __init__(self, **options):
            super().__init__(width=4, **options)

    def build(name, args):
        config = ConfigParser({"model": {"type": name, "args": args}}, training=False, extra=[Faulty, PassingOn])
        config.init_obj("model", module_model)

    with pytest.raises(TypeError, match="width"):
        build("Faulty", {"width": 3})
    for key in ("width", "colour"):
        with pytest.raises(ConfigError, match=f"model.args.{key}: unknown key"):
            build("PassingOn", {key: 3})


def test_numpy_scalars_and_tensors_are_written_as_numbers():
    row = {"a": np.float32(0.5), "b": np.int64(2), "c": np.True_, "d": np.array([1, np.nan]), "e": torch.tensor(3)}
    assert to_json(row) == '{"a": 0.5, "b": 2, "c": true, "d": [1.0, null], "e": 3}'
