"""GPUs and Macs, without either: on a stand-in device, and with torch's answers about CUDA simulated."""

import json
import os
import re
import threading

import pytest
import torch
import toys
import trials
from support import assert_same_run, finish, last, logged, records, toy_config
from torch.utils import backend_registration

from utils.config.read import merge
from utils.errors import ConfigError
from utils.hardware import devices, parallel
from utils.log import start_logging

SGD = {"optimizer": {"type": "SGD", "args": {"lr": 0.05}}, "trainer": {"monitor": "min val_loss"}}
needs_stand_in = pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"), reason="needs a later torch"
)


@needs_stand_in
@pytest.mark.parametrize("recipe", trials.NAMES)
@pytest.mark.quick_cases(2)
def test_a_recipe_trains_resumes_tests_predicts_and_exports_on_a_device(project, recipe):
    jobs, expected = [["stand-in"]], {}
    for name, config in trials.configs_of(recipe, project.root).items():
        config = merge(config, SGD | {"name": name})
        config["trainer"]["max_steps"] = 3
        reference = project.train(config).folder
        folder = project.saved / name / "device"
        args = config["data_loader"]
        inputs = project.root / recipe / args["data_files"]["test"]
        texts = {"masked_lm": ["a [MASK]"], "infilling": ["a <blank_1>" if "LBLM" in name else "a ___"]}.get(
            recipe, ["--data", inputs]
        )
        jobs += [["stop-at", 2, config | {"n_gpu": 1}, "--run-id", "device"], ["train", "-r", folder]]
        jobs += [["test", "-r", folder], ["predict", "-r", folder, "-o", folder / "new.jsonl", *texts]]
        jobs += [["export", "-r", folder, "-o", folder / "exported"]]
        expected[folder] = reference
    output = finish(project.launch(*jobs, env={"OFFLINE": "1"}))
    assert "made on the stand-in device" in output
    reads = set(re.findall(r"(\S+) read from the device (\d+) times", output))
    assert reads == {(folder.parent.name, "1") for folder in expected}
    for folder, reference in expected.items():
        assert_same_run(folder, reference, 1e-5)
        scores = json.loads(project.run("test", "-r", reference).out)
        assert json.loads((folder / "test/metrics.json").read_text()) == pytest.approx(scores, rel=1e-4)
        assert "prediction" in records(folder / "new.jsonl")[0]
        assert (folder / "exported/model.safetensors").exists()


@needs_stand_in
def test_optimizer_state_follows_the_parameters_to_the_device(project):
    configs = [
        toy_config(name=kind, optimizer={"type": kind}, model={"args": {"dropout": 0}}) for kind in ("Adagrad", "AdamW")
    ]
    finish(project.launch(["stand-in"], *(["train", config | {"n_gpu": 1}, "--run-id", "a"] for config in configs)))
    for config in configs:
        assert_same_run(project.saved / config["name"] / "a", project.train(config).folder, 1e-5)


def test_scoring_and_predicting_are_deterministic_if_the_run_was(project):
    folder = project.train(toy_config(trainer={"deterministic": True})).folder
    for command in (["test", "-r", folder], ["predict", "-r", folder, "[0, 0, 0, 0]"]):
        seen = set()

        def note(*_, seen=seen):
            seen.add(torch.are_deterministic_algorithms_enabled())

        with torch.nn.modules.module.register_module_forward_hook(note):
            project.run(*command)
        assert seen == {True}


def test_data_parallel_keeps_the_dtype_of_autocast(monkeypatch):
    def like_torch(self, replicas, inputs, kwargs):
        """In a new thread, with autocast on and its dtype at the default, which on a CPU is bf16."""
        outputs = []

        def run():
            with torch.autocast("cpu"):
                outputs.append(replicas[0](*inputs[0]))

        thread = threading.Thread(target=run)
        thread.start()
        thread.join()
        return outputs

    monkeypatch.setattr(torch.nn.DataParallel, "parallel_apply", like_torch)
    layer = torch.nn.Linear(2, 2)
    wrapped = parallel._DataParallel(layer)
    wrapped.src_device_obj = torch.device("cpu")
    with torch.autocast("cpu", torch.float16):
        assert wrapped.parallel_apply([layer], [(torch.ones(2),)], None)[0].dtype == torch.float16


@pytest.mark.parametrize("first_step", [0, 4])
def test_auto_leaves_fp16_for_a_model_that_overflows(project, monkeypatch, first_step):
    forward = toys.ToyModel.forward
    steps = []

    def overflowing(self, data):
        """A layer whose output is 200,000 times too large, and is then scaled back."""
        output = forward(self, data)
        if len(steps) < first_step:
            return output
        identity = torch.eye(output.shape[1])
        return torch.nn.functional.linear(output * 0 + 1000, identity * 200).float() / 2e5 * output

    monkeypatch.setattr(devices, "best_precision", lambda device: "fp16")
    monkeypatch.setattr(toys.ToyModel, "forward", overflowing)
    monkeypatch.setattr(
        torch.amp.GradScaler, "update", lambda self, update=torch.amp.GradScaler.update: (steps.append(1), update(self))
    )
    result = project.train_until(8, toy_config())
    assert "runs in float32" in result.err
    assert result.err.count("was skipped") == bool(first_step)
    resumed = project.train("-r", result.folder)
    assert "was skipped" not in resumed.err
    assert logged(result.folder, "val_loss")[15] < logged(result.folder, "val_loss")[5]
    for source in (["-r", result.folder], [toy_config()]):
        assert json.loads(project.run("test", *source).out)["loss"] > 0
    assert "not finite" in project.train(toy_config(trainer={"precision": "fp16"}), status=1).err
    assert last(result.folder)["progress"]["left_fp16"]


def on_path(monkeypatch, folder, name, script):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")


@pytest.mark.parametrize(
    ("has_driver", "visible", "reason"),
    [(True, "0", "(CUDA: 13.0) finds no GPU"), (True, "", "No CUDA GPU found"), (False, "0", "No CUDA GPU found")],
)
def test_a_gpu_that_torch_cannot_use_is_explained(monkeypatch, tmp_path, capsys, has_driver, visible, reason):
    start_logging(main_process=True)
    monkeypatch.setenv("PATH", str(tmp_path))
    if has_driver:
        on_path(monkeypatch, tmp_path, "nvidia-smi", "exit 0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert devices.prepare_device(1)[0].type == "cpu"
    assert reason in capsys.readouterr().err


def test_a_gpu_that_is_too_old_for_this_torch_is_refused(monkeypatch):
    answers = {"is_available": True, "device_count": 1, "get_arch_list": ["sm_75", "sm_120", "compute_120"]}
    for name, answer in (answers | {"get_device_capability": (7, 0), "get_device_name": "V100"}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    with pytest.raises(ConfigError, match=r"sm_70.*no kernels below sm_75"):
        devices.prepare_device(1)


def test_compile_and_hub_kernels_say_what_they_need(project, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "there is no no-such-compiler" in project.refused(toy_config(trainer={"compile": True}))
    assert "trainer.use_kernels: no part" in project.refused(toy_config(trainer={"use_kernels": True}))
