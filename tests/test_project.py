"""The project's own shape: the direction of imports, the shipped configs and the worked examples."""

import ast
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
from support import ROOT, SCRIPTS
from warm import run_python

import data_loader as module_data
import model as module_model
from new_project import manifests, template_extras, template_files
from parse_config import ConfigParser
from utils.config.read import read_config

CORE = ["utils", "base", "trainer", "data_loader", "model"]
FOLDERS = manifests(template_files())


def needs_of(folder):
    return {folder, *(other for need in FOLDERS[folder].needs for other in needs_of(need))}


MAY_IMPORT = {
    "utils": {"utils"},
    **{part: {"utils", "base"} for part in ("parse_config.py", "base")},
    **{package: {"utils", "base", package} for package in ("trainer", "data_loader", "model")},
    **{f"{name}.py": {*CORE, "parse_config", *SCRIPTS} for name in SCRIPTS},
    **{folder: {*CORE, *needs_of(folder)} for folder in FOLDERS},
}


def source_of(part):
    return (
        [ROOT / part]
        if part.endswith(".py")
        else [file for file in (ROOT / part).rglob("*.py") if "tests" not in file.relative_to(ROOT).parts]
    )


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_run_one_way_and_a_folder_imports_only_those_that_it_needs(part):
    ours = {path.stem for path in ROOT.glob("*.py")} | MAY_IMPORT.keys()
    for file in source_of(part):
        imported = {"/".join(name.split(".")[:length]) for name in imports_of(file) for length in (1, 2)}
        assert imported & ours <= MAY_IMPORT[part], file


SOURCE = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for part in MAY_IMPORT
    for file in source_of(part)
}


def test_there_is_no_import_circle_among_files_or_among_the_folders_of_utils():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = {}
    for module, file in SOURCE.items():
        found = {name if name in SOURCE else name.rpartition(".")[0] for name in imports_of(file)}
        graph[module] = found & SOURCE.keys() - {module}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCE)

    layers = ["utils.config", "utils.hardware", "utils.run", "utils.publish"]

    def layer(module):
        return next((number for number, name in enumerate(layers) if module.startswith(name)), -1)

    for module, imported in graph.items():
        if module.startswith("utils"):
            assert max(map(layer, imported), default=-1) <= layer(module), module


def test_every_package_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    entries = project["dependencies"] + template_extras()["all"]
    declared = {re.split("[<>=]", entry)[0].replace("_", "-") for entry in entries}
    imported = {name.partition(".")[0] for file in SOURCE.values() for name in imports_of(file)}
    providers = importlib.metadata.packages_distributions()
    for name in imported - {"recipes", "options"} - SOURCE.keys() - sys.stdlib_module_names:
        assert declared & {package.lower().replace("_", "-") for package in providers[name]}, name


@pytest.mark.parametrize(
    "path", [ROOT / "config.json", *sorted(ROOT.glob("configs/*.json"))], ids=lambda path: path.name
)
def test_a_shipped_config_names_only_what_exists(path):
    config = ConfigParser(read_config(path), training=False)
    optimizers = [torch.optim, module_model]
    for key, module in {"data_loader": module_data, "model": module_model, "optimizer": optimizers}.items():
        assert config.bind(key, module).target.__name__ == config[key]["type"]


def run_example(number, folder, options=()):
    """Return the output of each command of that example in docs/extending.md, in a project with only these options."""
    for part in [*(part for part in MAY_IMPORT if part not in FOLDERS), *options]:
        (shutil.copy if part.endswith(".py") else shutil.copytree)(ROOT / part, folder / part)
    section = (ROOT / "docs/extending.md").read_text(encoding="utf-8").split("\n## ")[number]
    for name, code in re.findall(r"^`(\S+)`:\n\n```\w+\n(.*?)```", section, re.MULTILINE | re.DOTALL):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(code)
    outputs = []
    for command in section.partition("```bash\n")[2].partition("```")[0].splitlines():
        done = run_python(*shlex.split(command)[1:], cwd=folder)
        assert done.returncode == 0, done.stderr
        outputs.append(done.stdout)
    return outputs


def test_the_worked_example_runs(tmp_path):
    outputs = run_example(1, tmp_path)
    scores = json.loads(outputs[1])
    assert 0.5 < scores["accuracy"] < scores["top2"]
    assert json.loads(outputs[2])["prediction"] == "internet"
    assert (tmp_path / "saved/words_model/model.safetensors").exists()


@pytest.mark.pretrained
@pytest.mark.exhaustive
def test_the_recipe_on_a_transformer_runs(tmp_path):
    outputs = run_example(2, tmp_path, ["options/fast_paths"])
    assert json.loads(outputs[1])["accuracy"] > 0.5  # of four choices
    assert json.loads(outputs[2])["prediction"] == "B"
    assert (tmp_path / "saved/choices_model/model.safetensors").exists()
