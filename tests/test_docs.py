"""The manual against the code: what it names exists, its reference is complete, and it stays short."""

import argparse
import contextlib
import dataclasses
import functools
import inspect
import io
import json
import re
from fnmatch import fnmatch
from unittest.mock import patch

import pytest
import torch
from support import ROOT, SCRIPTS
from transformers import GenerationConfig, PreTrainedTokenizerBase

import data_loader
import model
import new_project
from base import BaseDataLoader, BaseModel, BaseTrainer
from base.builder import _MODEL_OPTIONS
from data_loader.text_loader import TextLoader
from predict import Predictor
from recipes.ranking import tools as ranking_tools
from utils.config.lookup import definitions, folder_definitions, is_scorer
from utils.config.schema import SECTIONS, SPLITS, TopLevel, TrainerSettings
from utils.types import Checkpoint
from utils.validation import Signature

FOLDERS = ["base", "benchmarks", "configs", "data_loader", "docs", "model", "options", "recipes", "tests", "trainer"]
FOLDERS += ["utils", ".github"]
PATHS = sorted(
    path.relative_to(ROOT).as_posix()
    for path in [*ROOT.iterdir(), *(path for folder in FOLDERS for path in (ROOT / folder).rglob("*"))]
    if "__pycache__" not in path.parts and path.name != "gpu-check.md"  # which `make gpu-check` writes
)
PAGES = [path for path in PATHS if path.endswith(".md")]
CURRENT_PAGES = [page for page in PAGES if page != "CHANGELOG.md"]  # which may name what is gone

# What the manual names of other programs, without naming the program beside it.
OTHERS_SCRIPTS = {"run_qa.py", "run_clm.py", "convert_hf_to_gguf.py"}
OTHERS_FLAGS = {"--force-reinstall", "--no-deps", "--max-restarts", "--nproc-per-node", "--signals-to-handle"}

FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


@functools.cache
def read(path):
    return (ROOT / path).read_text(encoding="utf-8")


def prose(text):
    return FENCE.sub("", text)


def code_in(text, skip=()):
    """Return each code span, and each line of the blocks whose language is not in `skip`."""
    blocks = [block for language, block in FENCE.findall(text) if language not in skip]
    lines = [line for block in blocks for line in block.replace("\\\n", " ").splitlines()]
    return lines + re.findall(r"`([^`]+)`", prose(text))


# Links


def anchors(page):
    """Return the ids that GitHub gives to its headings."""
    found = []
    for heading in re.findall(r"^#+ (.*)", prose(read(page)), re.MULTILINE):
        slug = re.sub(r"[^\w\- ]", "", re.sub(r"]\(.*?\)", "", heading).lower()).replace(" ", "-")
        found.append(f"{slug}-{found.count(slug)}" if slug in found else slug)
    return found


def broken_links(text, page):
    is_for_projects = page == "tests/for_projects/README.md"  # which becomes a project's README.md
    for link in re.findall(r"]\((?!https?:|mailto:)([^)\s]+)\)", prose(text)):
        name, _, anchor = link.partition("#")
        if is_for_projects and name == "docs/README.md":  # which new_project.py writes
            continue
        target = (ROOT if is_for_projects else (ROOT / page).parent) / name if name else ROOT / page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            yield link


# Paths and tests


def unknown_paths(text, page):
    """A path counts if a file's ends with it, as a page may name a file from within its folder."""
    written_by_reader = set(re.findall(r"`(\S+)`:\n\n *```", text))
    in_a_folder = rf"(?:{'|'.join(map(re.escape, FOLDERS))})/[\w./*<>-]*"
    for code in code_in(text):
        names = re.findall(rf"(?<![\w./<>$-])({in_a_folder}|\w[\w./-]*\.(?:py|sh)\b)", code)
        names += [name.replace(".", "/") + "*" for name in re.findall(r"-m (benchmarks[\w.]*)", code)]
        for name in set(names) - written_by_reader - OTHERS_SCRIPTS:
            pattern = re.sub(r"<\w+>|\b(?!README)[A-Z]{2,}\b", "*", name).rstrip("/.")  # such as recipes/NAME/
            if not any(fnmatch(f"/{path}", f"*/{pattern}") for path in PATHS):
                yield name


def unknown_tests(text, page):
    for file, name in re.findall(r"([\w/]+\.py)::(\w+)", text):
        if file not in PATHS or not re.search(rf"^def {name}\(", read(file), re.MULTILINE):
            yield f"{file}::{name}"


# Flags


def flags_of(script):
    """Return all that its parsers are given, with aliases and subcommands."""
    add = argparse.ArgumentParser.add_argument
    with (
        patch.object(argparse.ArgumentParser, "add_argument", autospec=True, side_effect=add) as calls,
        contextlib.redirect_stdout(io.StringIO()),
        pytest.raises(SystemExit),
    ):
        script.main(["--help"])
    return {name for call in calls.call_args_list for name in call.args[1:] if name.startswith("-")}


@functools.cache
def programs():
    """Return the flags of each of our programs, under each word that runs it."""
    scripts = SCRIPTS | {"new_project": new_project, "ranking_tools": ranking_tools}
    found = {f"{name}.py": flags_of(script) for name, script in scripts.items()}
    found |= {"firelighter": found["new_project.py"] - {"--update"}, "slurm.sh": found["train.py"]}
    for path in PATHS:
        if path.startswith("benchmarks/") and path.endswith(".py"):  # read, as they import packages of their own
            module = path.removesuffix(".py").removesuffix("/__main__").replace("/", ".")
            shared = read("benchmarks/speed/workloads.py") if "add_arguments(" in read(path) else ""
            found[path] = found[module] = set(re.findall(r'"(--?[a-z][\w-]*)"', read(path) + shared))
    return found


def flags_in(code):
    return re.findall(r"(?<![^\s\[(])--?[a-z][\w-]*", code)


def unknown_flags(text, page):
    """A flag after one of our programs must be that program's, and one that stands alone must be some program's."""
    for code in code_in(text, skip=["python", "diff", "json"]):
        for command in re.split(r" \| |&&|;", re.sub(r"(?<!\w)'.*?'|\".*?\"| #.*", "", code)):
            known = OTHERS_FLAGS.union(*programs().values()) if command.lstrip(" [").startswith("--") else None
            for word in command.split():
                known = programs().get(word, known)
                if known is not None:
                    yield from (flag for flag in flags_in(word) if flag not in known)


# Settings


@functools.cache
def words_of_the_source():
    files = [path for path in PATHS if path.endswith(".py") and not re.search("tests/|benchmarks/", path)]
    return {word for file in files for word in re.findall(r"\w+", read(file))}


@functools.cache
def sections():
    """Return for each section of a config the names under its `args`, and the classes whose object has its name."""
    modules = [model, data_loader, torch.optim, torch.optim.lr_scheduler]
    found = {value for group in [*map(definitions, modules), folder_definitions()] for _, value in group}
    bases = {
        "model": BaseModel,
        "data_loader": BaseDataLoader,
        "optimizer": torch.optim.Optimizer,
        "lr_scheduler": torch.optim.lr_scheduler.LRScheduler,
        "trainer": BaseTrainer,
    }
    types = {key: [t for t in found if inspect.isclass(t) and issubclass(t, base)] for key, base in bases.items()}
    types["loss"] = [target for target in found if is_scorer(target)]
    args = {key: {name for target in types[key] for name in Signature(target).hints} for key in types}
    args["model"] |= set(_MODEL_OPTIONS)
    args["tokenizer"] = words_of_the_source()  # and any of transformers', which has no list of them
    classes = {key: [base] for key, base in bases.items()} | {"tokenizer": [PreTrainedTokenizerBase], "loss": []}
    classes["model"] += [Predictor, model.transformer.TransformerModel]
    classes["trainer"] += types["trainer"]
    return args, classes


@functools.cache
def attributes_of(kind):
    source = inspect.getsource(inspect.getmodule(kind))
    return {*dir(kind), *inspect.get_annotations(kind), *re.findall(r"self\.(\w+)", source)}


def setting_exists(section, key, *rest):
    args, classes = sections()
    if key == "args" and section != "trainer" and rest:
        key, *rest = rest
        known = args[section]
    elif key == "data_files" and section == "data_loader" and rest:
        key, *rest = rest
        known = SPLITS
    elif key in (keys := Signature(SECTIONS.get(section, TrainerSettings)).hints):
        known = keys
    else:  # no setting, but perhaps a file, a module or an attribute, such as trainer.stateful
        is_file = key in ("py", "json", "onnx", "safetensors", "model") or f"{section}/{key}.py" in PATHS
        has_attribute = any(key in attributes_of(kind) for kind in classes[section])
        return is_file or key.isupper() or has_attribute or key in PreTrainedTokenizerBase.SPECIAL_TOKENS_ATTRIBUTES
    if key == "architecture":  # whose keys are those of any model in transformers
        rest = []
    inner = words_of_the_source() | vars(GenerationConfig()).keys() if rest else ()
    return (key in known or key.isupper()) and all(name in inner or name.isdigit() or name.isupper() for name in rest)


def unknown_settings(text, page):
    dotted = re.compile(rf"(?<![\w./-])(?:trainer|data_files|{'|'.join(SECTIONS)})(?:\.\w+)+")
    code = code_in(text, skip=["python", "diff"])
    code += [quoted for _, block in FENCE.findall(text) for quoted in re.findall(r'"([\w.]+)":', block)]
    for name in {name for line in code for name in dotted.findall(line)}:
        if not setting_exists(*re.sub("^data_files", "data_loader.data_files", name).split(".")):
            yield name
    for table in re.findall(r"\| Default \|.*\n((?:\|.*\n)+)", text):
        yield from (key for keys, *_ in rows_of(table) for key in names_in(keys) if key not in words_of_the_source())


def rows_of(text):
    return [[cell.strip() for cell in row.split("|")] for row in re.findall(r"^\|(.*)\|$", text, re.MULTILINE)]


def names_in(cell):
    return re.findall(r"`(\w+)`", cell)


# Every page


CHECKS = [broken_links, unknown_paths, unknown_tests, unknown_flags, unknown_settings]


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_what_a_page_names_exists(check):
    pages = PAGES if check is broken_links else CURRENT_PAGES
    faults = sorted({f"{page}: {fault}" for page in pages for fault in check(read(page), page)})
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    "right, wrong",
    [
        ("[a](docs/config.md)", "[a](docs/configs.md)"),
        ("[a](docs/config.md#top-level)", "[a](docs/config.md#top)"),
        ("`utils/run/trust.py`", "`utils/trust.py`"),
        ("`recipes/NAME/manifest.toml`", "`recipes/NAME/manifest.json`"),
        ("```bash\npython train.py -c configs/chat.json\n```", "```bash\npython train.py -c configs/chats.json\n```"),
        ("`python -m benchmarks.speed`", "`python -m benchmarks.sped`"),
        ("`tests/test_docs.py::test_what_a_page_names_exists`", "`tests/test_docs.py::test_what_a_page`"),
        ("`--run-id NAME`", "`--run-name NAME`"),
        ("`torchrun --standalone test.py --by a`", "`torchrun --standalone train.py --by a`"),
        ("`trainer.stateful`, `trainer.epochs`", "`trainer.num_epochs`"),
        ("`--set model.args.lora.r=4`", "`--set model.lora.r=4`"),
        ("`data_loader.args.max_length`", "`model.args.text_column`"),
        ("`trainer.teacher.weight`", "`trainer.teacher.wieght`"),
        ("`data_files.valid`", "`data_files.dev`"),
        ('```python\nf({"optimizer.args.lr": 1})\n```', '```python\nf({"optimizer.args.rate": 1})\n```'),
        ("| Key | Default |\n| `top_k` | 1 |\n", "| Key | Default |\n| `top_kk` | 1 |\n"),
    ],
)
def test_the_checks_tell_right_from_wrong(right, wrong):
    assert not [fault for check in CHECKS for fault in check(right, "README.md")]
    assert [fault for check in CHECKS for fault in check(wrong, "README.md")]


def test_the_manual_is_short():
    words = {page: len(read(page).split()) for page in PAGES if page == "README.md" or page.startswith("docs/")}
    assert sum(words.values()) <= 14_000, words


def test_the_page_of_a_recipe_or_an_option_is_short():
    words = {page: len(read(page).split()) for page in PAGES if page.startswith(("recipes/", "options/"))}
    assert {page: count for page, count in words.items() if count > 950} == {}


# The reference is complete


def rows_under(page, heading):
    return rows_of(read(page).partition(f"\n## {heading}\n")[2].partition("\n## ")[0])


def keys_under(page, heading):
    return [key for keys, *_ in rows_under(page, heading) for key in names_in(keys)]


def defaults_under(heading):
    """A row of several keys has one default for each, or one for all."""
    found = {}
    for keys, cell, _ in rows_under("docs/config.md", heading)[2:]:
        keys, values = names_in(keys), cell.split(", ")
        for key, value in zip(keys, values * len(keys) if len(values) == 1 else values, strict=True):
            found[key] = value
    return found


def as_printed(default):
    return "none" if default is None else f"`{default}`" if isinstance(default, str) else json.dumps(default)


def test_every_trainer_setting_is_listed_once_with_its_default():
    defaults = {field.name: as_printed(field.default) for field in dataclasses.fields(TrainerSettings)}
    assert sorted(keys_under("docs/config.md", "Trainer")) == sorted(defaults)
    assert defaults_under("Trainer") == defaults


def test_every_top_level_key_is_listed():
    listed = defaults_under("Top level")
    assert listed.keys() == {"extends", *Signature(TopLevel).hints}
    assert all(listed[key] == as_printed(default) for key, default in vars(TopLevel()).items() if default)


def test_every_setting_that_loaders_share_is_listed():
    given = {"dataset", "collate_fn", "seed", "training", "data_files", "run_history", "keeps_columns", "model_config"}
    settings = {*Signature(BaseDataLoader).hints, *Signature(TextLoader).hints} - given  # by the program
    assert {*keys_under("docs/config.md", "Batches"), *keys_under("docs/data.md", "Settings")} == settings


@pytest.mark.parametrize("script", [f"{name}.py" for name in SCRIPTS])
def test_every_flag_is_listed(script):
    """Each is in its script's own synopsis, but for -d and the aliases, which the table of flags gives."""
    synopsis = next(block for language, block in FENCE.findall(read("docs/config.md")) if language == "text")
    shown = flags_in(" ".join(command for command in synopsis.split("python ") if command.startswith(script)))
    for cell, *_ in rows_under("docs/config.md", "Commands"):
        aliases = flags_in(cell.replace("`", " "))
        if {*shown, "-d"}.intersection(aliases):
            shown += aliases
    assert programs()[script] - {"-h", "--help"} <= set(shown)


def test_every_key_of_a_checkpoint_and_every_option_is_listed():
    assert sorted(keys_under("CONTRIBUTING.md", "The checkpoint format")) == sorted(Checkpoint.__annotations__)
    options = {path.parent.name for path in ROOT.glob("options/*/__init__.py")}
    assert set(keys_under("docs/new_project.md", "Options")) == options


def test_the_workflow_runs_the_readme_s_tests_and_the_linters_also_in_a_new_project():
    workflow = ".github/workflows/test.yml"
    project = new_project.project_files("mine", new_project.template_files(), set(), "classification")
    assert project[workflow].decode() == read(workflow)
    assert re.findall(r"run: (.*)", read(workflow)) == ["make test", "make lint"]
    assert "make test" in read("README.md")
    for makefile in (read("Makefile"), project["Makefile"].decode()):
        assert {"test", "lint"} <= set(re.findall(r"^(\w+):", makefile, re.MULTILINE))
