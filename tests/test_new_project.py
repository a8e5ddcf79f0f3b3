"""new_project.py and the installed `firelighter new`, with the projects run in real processes outside this folder."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile

import pytest
from support import ROOT
from warm import run_python

import new_project
from new_project import RECIPES, owners, project_files, template_files

ENV = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "PYTHONPATH"))}
ENV |= {"OMP_NUM_THREADS": "1"}
PACKAGES = {"generation": {"sacrebleu", "rouge-score", "jiwer", "nltk", "bert-score"}, "infilling": {"sacrebleu"}}


def run(*command, cwd):
    if command[0] == sys.executable and command[1] in ("train.py", "-m") and command[2] in ("-c", "pytest"):
        done = run_python(*command[1:], cwd=cwd, env=ENV | {"FIRELIGHTER_CACHE": os.environ["FIRELIGHTER_CACHE"]})
    else:
        done = subprocess.run(list(map(str, command)), cwd=cwd, env=ENV, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout + done.stderr


def make(folder, *recipes):
    new_project.main([str(folder), *(f"--recipe={name}" for name in recipes)])
    return folder


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_alone_has_nothing_of_the_others(recipe):
    files, everything = project_files("My Project", [recipe]), template_files()
    others = [name for name in RECIPES if RECIPES[name].files != RECIPES[recipe].files]
    assert {f"docs/{recipe}.md", f"tests/test_{recipe}.py"} <= files.keys()
    recipe = {"chat": "generation"}.get(recipe, recipe)  # of which it is a part
    assert f"tests/recipes/{recipe}.py" in files
    assert not [path for path in files for name in others if name in path]
    absent = [*everything.keys() - files.keys(), "new_project.py"]
    paths = [*absent, *(f"]({path.removeprefix('docs/')}" for path in absent)]
    modules = [path.removesuffix(".py").removeprefix("tests/").replace("/", ".") for path in absent if "/" in path]
    for path, data in files.items():
        text = data.decode("latin-1")
        imported = {f"{name}." for name in re.findall(r"(?:from|import|-m) ([\w.]+)", text)}
        assert not [other for other in paths if other in text], path
        assert not [module for module in modules if any(name.startswith(f"{module}.") for name in imported)], path

    settings = tomllib.loads(files["pyproject.toml"].decode())["project"]
    extras = settings["optional-dependencies"]
    assert settings["name"] == "my-project" and "scripts" not in settings and "benchmark" not in extras
    assert {re.split("[<>]", entry)[0] for entry in extras.get("metrics", [])} == PACKAGES.get(recipe, set())
    assert any(entry.startswith("regex") for entry in settings["dependencies"]) == (recipe == "tagging")
    assert f'".[{",".join(extras)}]"' in files["Makefile"].decode()
    assert files["README.md"].startswith(b"# My Project\n")


@pytest.mark.parametrize("recipes", [["masked_lm", "classification"], ["all"], ["ranking", "all"], []])
def test_the_config_is_the_first_recipe_s(tmp_path, recipes):
    folder = make(tmp_path / "한글 project", *recipes)
    first = ROOT / (RECIPES[recipes[0]].config if len(recipes) == 2 else "config.json")
    assert json.loads((folder / "config.json").read_bytes()) == json.loads(first.read_bytes()) | {
        "name": "한글_project"
    }
    assert (folder / "configs/classification.json").read_bytes() == (ROOT / "config.json").read_bytes()
    if "all" in recipes:
        owned = {path for path in template_files() if owners(path)}
        old_runs = {path for path in owned if "format1" in path}
        template_only = {"benchmarks/classification_scaling.py", "tests/test_classification_formats.py"}
        assert owned - contents(folder).keys() == old_runs | template_only


def test_the_printed_commands_suit_the_project():
    assert b'pip install ".[lora,metrics]" ' in project_files("mine", ["chat"])["README.md"]
    files = project_files("mine", ["masked_lm", "classification"])
    assert b"pip install . " in files["README.md"]
    assert b"-c configs/classification.json --init" in files["docs/masked_lm.md"]


def test_every_file_of_a_recipe_s_pattern_exists():
    names = [*template_files(), "configs/classification.json"]
    for recipe in RECIPES.values():
        assert all(any(new_project.fnmatch(name, pattern) for name in names) for pattern in recipe.files.split())


def test_it_never_overwrites(tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    for target in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(SystemExit, match="2"):
            make(target)
        assert "already holds" in capsys.readouterr().err
    assert contents(tmp_path) == {"notes.txt": b"mine"}


@pytest.mark.pretrained
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.exhaustive
def test_a_recipe_alone_trains_and_passes_its_quick_tests(tmp_path, recipe):
    folder = make(tmp_path / "alone", recipe)
    assert "Training finished" in run(sys.executable, "train.py", "-c", "config.json", "--debug", "--bs", 4, cwd=folder)
    # Every test file is imported, which finds what is missing. The exhaustive test below runs them all.
    run(
        sys.executable,
        "-m",
        "pytest",
        "-k",
        "(test_project and not worked_example) or test_resume_is_exact",
        cwd=folder,
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_alone_passes_all_its_tests(tmp_path, recipe):
    folder = make(tmp_path / "alone", recipe)
    run(sys.executable, "-m", "pytest", "-m", "not exhaustive", cwd=folder)
    run(sys.executable, "-m", "ruff", "check", cwd=folder)


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.exhaustive
def test_an_install_gives_the_command_and_nothing_else(tmp_path, source):
    """From a copy littered with runs, data and caches. The environment borrows this one's packages."""
    checkout = tmp_path / "checkout"
    litter = [
        "saved/a/run.json",
        "data/train.csv",
        ".cache/x.py",
        "model/__pycache__/m.pyc",
        "configs/rows.csv",
        ".env",
    ]
    for name in [*template_files(), "new_project.py", "hatch_build.py", "README.md", *litter]:
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (checkout / name).write_text("litter") if name in litter else shutil.copy(ROOT / name, checkout / name)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", cwd=checkout)  # by way of the source archive
        (target,) = checkout.glob("dist/*.whl")
        assert {name for name in zipfile.ZipFile(target).namelist() if "dist-info" not in name} == {
            "firelighter/new_project.py",
            "firelighter/template.zip",
        }
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", "copy"]):
            run("git", *command, cwd=checkout)
        target = f"git+{checkout.as_uri()}"

    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env", cwd=tmp_path)
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = tmp_path / "env/bin/python"
    alone = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    run(python, "-m", "pip", "install", *alone, target, cwd=tmp_path)
    assert not {path.stem for path in site.rglob("*")} & {"base", "model", "utils", "trainer", "data_loader"}
    shutil.rmtree(checkout)

    run(tmp_path / "env/bin/firelighter", "new", "mine", "--recipe", "infilling", cwd=tmp_path)
    assert contents(tmp_path / "mine") == project_files("mine", ["infilling"])
    assert b"litter" not in contents(tmp_path / "mine").values()
    assert "Training finished" in run(python, "train.py", "-c", "config.json", "--debug", cwd=tmp_path / "mine")
