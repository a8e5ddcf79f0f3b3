"""The project's own shape: the docs, the shipped configs and the direction of imports."""

import ast
import dataclasses
import graphlib
import importlib.metadata
import json
import re
import shlex
import shutil
import sys
import tomllib

import pytest
import torch
import trials
from support import ROOT, SCRIPTS
from warm import run_python

import data_loader as module_data
import model as module_model
from base import BaseDataLoader
from data_loader.text_loader import TextLoader
from parse_config import ConfigParser
from utils.config.read import read_config
from utils.config.schema import TopLevel, TrainerSettings
from utils.config.validation import Signature

MAY_IMPORT = {
    "utils": {"utils"},
    "parse_config.py": {"utils"},
    "base": {"utils", "base"},
    **{package: {"utils", "base", package} for package in ("trainer", "data_loader", "model")},
}


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_run_one_way(part):
    ours = {path.stem for path in ROOT.glob("*.py")} | MAY_IMPORT.keys()
    for file in [ROOT / part] if part.endswith(".py") else (ROOT / part).rglob("*.py"):
        assert {name.partition(".")[0] for name in imports_of(file)} & ours <= MAY_IMPORT[part], file


SOURCE = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for part in [*MAY_IMPORT, *(f"{name}.py" for name in SCRIPTS)]
    for file in ([ROOT / part] if part.endswith(".py") else (ROOT / part).rglob("*.py"))
}


def test_there_is_no_import_circle_among_files_or_among_the_folders_of_utils():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = {}
    for module, file in SOURCE.items():
        found = {name if name in SOURCE else name.rpartition(".")[0] for name in imports_of(file)}
        graph[module] = found & SOURCE.keys() - {module}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCE)

    layers = ["utils.config", "utils.hardware", "utils.run", "utils.publish", "utils.sweep"]

    def layer(module):
        return next((number for number, name in enumerate(layers) if module.startswith(name)), -1)

    for module, imported in graph.items():
        if module.startswith("utils") and not module.startswith("utils.compat"):
            assert max(map(layer, imported), default=-1) <= layer(module), module


def test_every_package_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    entries = project["dependencies"] + [
        entry for extra in project["optional-dependencies"].values() for entry in extra
    ]
    declared = {re.split("[<>=]", entry)[0].replace("_", "-") for entry in entries}
    imported = {name.partition(".")[0] for file in SOURCE.values() for name in imports_of(file)}
    providers = importlib.metadata.packages_distributions()
    for name in imported - SOURCE.keys() - sys.stdlib_module_names:
        assert declared & {package.lower().replace("_", "-") for package in providers[name]}, name


def test_the_project_itself_uses_no_old_import_path():
    from utils.compat.names import MOVED_MODULES

    for module, file in SOURCE.items():
        assert not [name for name in imports_of(file) if {name, name.rpartition(".")[0]} & MOVED_MODULES.keys()], module


def test_the_docs_list_exactly_the_trainer_keys():
    table = (ROOT / "docs/config.md").read_text(encoding="utf-8").partition("## Trainer")[2]
    keys = [key for cell in re.findall(r"^\| (.*?) \|", table, re.MULTILINE) for key in re.findall(r"`(\w+)`", cell)]
    assert sorted(keys) == sorted(field.name for field in dataclasses.fields(TrainerSettings))


def test_links_in_the_docs_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), page


@pytest.mark.parametrize(
    "path", [ROOT / "config.json", *sorted(ROOT.glob("configs/*.json"))], ids=lambda path: path.name
)
def test_a_shipped_config_names_only_what_exists(path):
    config = ConfigParser(read_config(path), training=False)
    optimizers = [torch.optim, module_model]
    for key, module in {"data_loader": module_data, "model": module_model, "optimizer": optimizers}.items():
        assert config.bind(key, module).target.__name__ == config[key]["type"]


def test_no_recipe_is_imported_from_outside_it():
    """A recipe's code is under data_loader/ and model/, in a file or folder of its name."""
    homes = {f"{package}.{name}": name for package in ("data_loader", "model") for name in trials.NAMES}
    homes |= dict.fromkeys(
        ["data_loader.data_loaders", "data_loader.labels", "data_loader.label_report", "data_loader.label_layouts"],
        "classification",
    )
    homes |= dict.fromkeys(["model.model", "data_loader.label_curves"], "classification")
    scripts = [ROOT / f"{name}.py" for name in SCRIPTS]
    for file in [*scripts, *ROOT.glob("data_loader/**/*.py"), *ROOT.glob("model/**/*.py")]:
        own = homes.get(".".join(file.relative_to(ROOT).with_suffix("").parts[:2]))
        for name in imports_of(file):
            assert homes.get(".".join(name.split(".")[:2]), own) == own, file


def keys_in(page, start, end="\n## "):
    table = (ROOT / "docs" / page).read_text(encoding="utf-8").partition(start)[2].partition(end)[0]
    return {key for cell in re.findall(r"^\| (.*?) \|", table, re.MULTILINE) for key in re.findall(r"`([\w-]+)`", cell)}


def test_the_docs_list_the_other_keys_and_the_flags(capsys):
    assert keys_in("config.md", "## Top level") == {"extends", *Signature(TopLevel).hints}
    given = {"dataset", "collate_fn", "seed", "training", "data_files"}  # by the program
    loader = {*Signature(BaseDataLoader).hints, *Signature(TextLoader).hints} - given
    assert keys_in("config.md", "## Batches") | keys_in("data.md", "## Settings") == loader
    commands = (ROOT / "docs/config.md").read_text(encoding="utf-8").split("```")[1].split("python ")
    for name, script in SCRIPTS.items():
        with pytest.raises(SystemExit):
            script.main(["--help"])
        flags, shown = re.compile(r"(?<![\w-])--?[a-z][a-z-]*"), " ".join(c for c in commands if c.startswith(name))
        assert set(flags.findall(capsys.readouterr().out.partition("\n\n")[0].partition("[-h]")[2])) - {"-d"} <= set(
            flags.findall(shown)
        )


def test_the_worked_example_runs(tmp_path):
    for part in [*MAY_IMPORT, *(f"{name}.py" for name in SCRIPTS)]:
        (shutil.copy if part.endswith(".py") else shutil.copytree)(ROOT / part, tmp_path / part)
    page = (ROOT / "docs/extending.md").read_text(encoding="utf-8")
    for name, code in re.findall(r"^`(\S+)`:\n\n```\w+\n(.*?)```", page, re.MULTILINE | re.DOTALL):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(code)
    outputs = []
    for command in page.partition("```bash\n")[2].partition("```")[0].splitlines():
        done = run_python(*shlex.split(command)[1:], cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        outputs.append(done.stdout)
    scores = json.loads(outputs[1])
    assert 0.5 < scores["accuracy"] < scores["top2"]
    assert json.loads(outputs[2])["prediction"] == "internet"
    assert (tmp_path / "saved/words_model/model.safetensors").exists()
