"""The project's own shape: the docs, the shipped configs and the direction of imports."""

import ast
import dataclasses
import re

import pytest
import torch
from support import ROOT

import data_loader as module_data
import model as module_model
from parse_config import ConfigParser
from utils.config_check import TrainerSettings
from utils.config_file import read_config

MAY_IMPORT = {
    "utils": {"utils"},
    "parse_config.py": {"utils"},
    "base": {"utils", "base"},
    **{package: {"utils", "base", package} for package in ("trainer", "data_loader", "model")},
}


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_run_one_way(part):
    ours = {path.stem for path in ROOT.glob("*.py")} | MAY_IMPORT.keys()
    for file in [ROOT / part] if part.endswith(".py") else (ROOT / part).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                assert {name.partition(".")[0] for name in names} & ours <= MAY_IMPORT[part], file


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
    for key, module in {"data_loader": module_data, "model": module_model, "optimizer": torch.optim}.items():
        assert config.bind(key, module).target.__name__ == config[key]["type"]
