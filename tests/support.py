"""Running the scripts as a user would, in this process or in real ones, and comparing what they leave."""

import contextlib
import csv
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
import toys
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
from warm import WarmProcess

import compare
import export
import predict
import sweep
import test
import train
from base import BaseTrainer
from utils.config.read import merge
from utils.errors import run_script

ROOT = Path(__file__).parents[1]
SCRIPTS = {"train": train, "test": test, "predict": predict, "export": export, "sweep": sweep, "compare": compare}
WORDS = {
    "cats": ["purr", "whisker", "kitten", "meow", "paw"],
    "dogs": ["bark", "leash", "puppy", "fetch", "bone"],
    "fish": ["fin", "gill", "scale", "swim", "tank"],
}
FILLER = ["the", "a", "one", "my", "small", "old", "is", "was", "and", "very", "near", "with"]


def topic_rows(count, seed):
    rng = random.Random(seed)
    labels = [list(WORDS)[index % 3] for index in range(count)]
    words = [rng.choices(WORDS[label], k=2) + rng.choices(FILLER, k=rng.randint(2, 12)) for label in labels]
    return [(" ".join(rng.sample(text, len(text))), label) for text, label in zip(words, labels, strict=True)]


def write_csv(path, rows, header=("text", "label"), **dialect):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows([header, *rows])
    return path


def write_topics(folder):
    for seed, (split, count) in enumerate({"train": 45, "valid": 21, "test": 18}.items()):
        write_csv(folder / f"{split}.csv", topic_rows(count, seed))
    return folder


def toy_config(**changes):
    """Rows of numbers, with dropout and noisy examples: 5 steps an epoch, the last one short."""
    base = {
        "name": "toy",
        "n_gpu": 0,
        "model": {"type": "ToyModel", "args": {"dropout": 0.2}},
        "data_loader": {"type": "ToyLoader", "args": {"batch_size": 8, "rows": 50, "validation_split": 13}},
        "optimizer": {"type": "AdamW", "args": {"lr": 0.02}, "weight_decay": 0.01},
        "lr_scheduler": {"type": "WarmupLinear", "args": {"warmup": 3}},
        "loss": "cross_entropy",
        "metrics": ["accuracy"],
        "trainer": {"epochs": 3, "log_every": 2, "tensorboard": False},
    }
    return merge(base, changes)


def token_config(**changes):
    """A loss averaged over tokens, with targets of 0, 2 and 20 of them. Exact under any cutting, so SGD."""
    base = toy_config(
        model={"type": "ToyTagger", "args": {}},
        data_loader={"type": "ToyTokenLoader", "args": {"batch_size": 6}},
        optimizer={"type": "SGD", "args": {"lr": 0.3, "momentum": 0.9}},
        loss="ToyTokenLoss",
        metrics=["ToyTokenAccuracy", "toy_checksum"],
        trainer={"epochs": 2, "max_grad_norm": 0.5},
    )
    return merge(base, changes)


@dataclass
class Result:
    status: int
    out: str
    err: str
    folder: Path | None = None

    @property
    def rows(self):
        return [json.loads(line) for line in self.out.splitlines()]


class Page(HTMLParser):
    """A report as a parser sees it: its tags, and by heading the rows of each table and the text of each chart."""

    def __init__(self, source):
        super().__init__()
        self.source, self.tags, self.sections, self.rows = source, [], {}, [[]]
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        if tag == "tr":
            self.rows.append([])

    def handle_data(self, data):
        if self.tags[-1:] == ["h2"]:
            self.rows = self.sections[data] = []
        elif self.tags[-1:] in (["td"], ["th"]) and data != "\n":
            self.rows[-1].append(data)
        elif self.tags[-2:] == ["g", "title"]:
            self.rows.append(data)

    def handle_endtag(self, tag):
        if tag in ("h2", "title", "table"):
            self.tags.append(f"/{tag}")


class Project:
    """A scratch folder to run in. The classes in toys.py can be named in its configs."""

    def __init__(self, root, capsys):
        self.root, self.saved, self.capsys = root, root / "saved", capsys
        self.configs, self.processes = 0, []
        toys.install()

    def write_config(self, config):
        self.configs += 1
        path = self.root / f"config{self.configs}.json"
        path.write_text(json.dumps(merge(config, {"trainer": {"save_dir": str(self.saved)}})), encoding="utf-8")
        return path

    def arguments(self, args):
        return [text for a in args for text in (["-c", str(self.write_config(a))] if isinstance(a, dict) else [str(a)])]

    def run(self, script, *args, status=0):
        """A dict among `args` stands for -c and a file holding it."""
        self.capsys.readouterr()
        code = run_script(lambda: SCRIPTS[script].main(self.arguments(args)))
        result = Result(code, *self.capsys.readouterr())
        assert code == status, result.err
        folders = [line.removeprefix("Run folder: ") for line in result.err.splitlines() if line.startswith("Run fo")]
        result.folder = Path(folders[0]) if folders else None
        return result

    def train(self, *args, status=0):
        return self.run("train", *args, status=status)

    def refused(self, *args, script="train"):
        """The message of a run that must stop with status 2."""
        return self.run(script, *args, status=2).err.partition("error: ")[2]

    def from_card(self, run, *args):
        """What the code in an export's model card defines, and its "folder"."""
        self.run("export", "-r", run, "-o", folder := self.root / f"exported{len([*self.root.iterdir()])}", *args)
        code = (folder / "README.md").read_text(encoding="utf-8").partition("```python")[2].partition("```")[0]
        with contextlib.chdir(self.root):
            exec(code, names := {})
        return names | {"folder": folder}

    def export(self, run, *args):
        """The exported folder, and the `predict` that the code in its model card defines."""
        names = self.from_card(run, *args)
        return names["folder"], names.get("predict")

    def report(self, run, *args):
        self.run("test", "-r", run, *args)
        return Page((run / "test/report.html").read_text(encoding="utf-8"))

    def train_until(self, step, *args):
        """Train, with a SIGTERM arriving during `step`."""
        original = BaseTrainer.start_step

        def signalled(self):
            if self.state.step + 1 == step:
                signal.raise_signal(signal.SIGTERM)
            original(self)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(BaseTrainer, "start_step", signalled)
            return self.train(*args, status=143)

    def start(self, *command, env=None, cold=False):
        """A real process in a group of its own. Its output goes to `process.log`.

        A `cold` one starts Python anew, as it must to read an environment variable while it imports a library.
        """
        log = self.root / f"process{len(self.processes)}.log"
        extra = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        is_ours = all(name.startswith(("HOLD_", "SLURM_", "MASTER_", "OFFLINE")) for name in env or {})
        cold = cold or not is_ours or command[0] == "-c"
        env = os.environ | extra | (env or {})
        if cold:
            with log.open("wb") as file:
                streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
                command = [sys.executable, *self.arguments(command)]
                process = subprocess.Popen(command, cwd=ROOT, env=env, start_new_session=True, **streams)
        else:
            process = WarmProcess(self.arguments(command), ROOT, env, log, log)
        process.log = log
        self.processes.append(process)
        return process

    def launch(self, *jobs, processes=1, torchrun=(), env=None, cold=False):
        """Start tests/launch.py on `jobs`, each a script's name and its arguments, which it runs in turn."""
        plan = json.dumps([[job[0], *self.arguments(job[1:])] for job in jobs])
        if processes == 1 and not torchrun:
            return self.start("tests/launch.py", plan, env=env, cold=cold)
        place = [] if "--master-port" in torchrun else ["--master-port", free_port()]
        launcher = ["-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node", processes]
        if not cold:
            launcher += ["--run-path", "--start-method", "fork"]
        return self.start(*launcher, *place, *torchrun, ROOT / "tests/launch.py", plan, env=env, cold=cold)

    def end_processes(self):
        for process in self.processes:
            if process.poll() is None:
                for pid in [process.pid, *descendants(process.pid)]:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                process.wait()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def descendants(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for path in lists for child in path.read_text().split()]
    return children + [found for child in children for found in descendants(child)]


def finish(process, status=0):
    code = process.wait(timeout=600)
    assert code == status, process.log.read_text()
    return process.log.read_text()


def wait_for(condition, process=None):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        assert process is None or process.poll() is None, process.log.read_text()
        time.sleep(0.01)


def load(path):
    return torch.load(path, weights_only=True)


def saved_steps(folder):
    return sorted(int(path.stem.removeprefix("checkpoint-step")) for path in folder.glob("checkpoint-step*.pth"))


def last(folder):
    return load(folder / f"checkpoint-step{saved_steps(folder)[-1]}.pth")


def records(path):
    path = path / "metrics.jsonl" if path.is_dir() else path
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def logged(folder, name):
    return {record["step"]: record[name] for record in records(folder) if name in record}


def curves(folder):
    """Every (tag, step, value) in the event files, as written: nothing is purged or merged."""
    events = (event for path in folder.glob("events.*") for event in EventFileLoader(str(path)).Load())
    points = ((value.tag, event.step, *value.tensor.float_val) for event in events for value in event.summary.value)
    return sorted(points, key=lambda point: point[:2])


def assert_same_run(folder, reference, tolerance=0.0):
    """Last and best weights and every logged value: bit for bit, or to within `tolerance`."""
    close = {"rtol": 10 * tolerance, "atol": tolerance}
    for one, other in [(last(folder), last(reference)), [load(f / "model_best.pth") for f in (folder, reference)]]:
        assert one["step"] == other["step"]
        torch.testing.assert_close(one["state_dict"], other["state_dict"], **close)
    expected = [pytest.approx(record, rel=10 * tolerance, abs=tolerance) for record in records(reference)]
    assert records(folder) == expected


@contextlib.contextmanager
def shapes_from(layer):
    """Of its outputs. A hook on the layer itself would turn off the fast paths."""
    shapes = []

    def note(module, inputs, output):
        if module is layer:
            shapes.append(output.shape)

    with torch.nn.modules.module.register_module_forward_hook(note):
        yield shapes
