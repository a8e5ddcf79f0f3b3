"""new_project.py and `firelighter`, as a user runs them: making a project, and bringing it up to date."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest
import trials
from support import ROOT, write_topics
from tiny_classifier import tiny
from warm import run_python

from new_project import manifests, template_files

FOLDERS = manifests(template_files())
IDENTITY = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]


def run(*command, cwd, status=0):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def git(folder, *args):
    return run("git", *IDENTITY, *args, cwd=folder)


def commit(folder):
    git(folder, "add", "-A")
    git(folder, "commit", "-m", "Edit")


def script(folder, *args, status=0):
    done = run_python(*map(str, args), cwd=folder)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and ".git" not in path.parts)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def folders_of(project):
    return {path.parent.relative_to(project).as_posix() for path in project.glob("*/*/manifest.toml")}


@pytest.fixture
def template(tmp_path):
    """A copy, which a test may move on."""
    for name, content in (template_files() | {"new_project.py": (ROOT / "new_project.py").read_bytes()}).items():
        (tmp_path / "template" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "template" / name).write_bytes(content)
    return tmp_path / "template"


@pytest.fixture
def new(template):
    return lambda *args, status=0: run(sys.executable, "new_project.py", *args, cwd=template, status=status)


@pytest.fixture
def mine(tmp_path, new):
    new(tmp_path / "mine")
    return tmp_path / "mine"


# Making one


def test_a_default_project_has_two_options_and_a_branch_for_the_template(mine):
    assert folders_of(mine) == {"options/fast_paths", "options/statistics"}
    assert [path.name for path in (mine / "tests").iterdir()] == ["test_my_config.py"]
    assert json.loads((mine / "config.json").read_text())["name"] == "mine"
    assert git(mine, "status", "--porcelain") == git(mine, "diff", "template", "main") == ""
    assert not (mine / "slurm.sh").exists()
    for page in mine.rglob("*.md"):
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), page


def test_flags_choose_the_folders(tmp_path, new):
    new(tmp_path / "all", "--with", "all", "--recipe", "all")
    assert folders_of(tmp_path / "all") == FOLDERS.keys()
    new(tmp_path / "chat", "--recipe", "chat", "--without", "fast_paths")
    assert {"recipes/generation", "options/lora", "options/tokens"} <= folders_of(tmp_path / "chat")
    assert "options/fast_paths" not in folders_of(tmp_path / "chat")
    assert json.loads((tmp_path / "chat/config.json").read_text())["model"]["type"] == "ChatModel"
    assert "peft" in (tmp_path / "chat/pyproject.toml").read_text()


def test_a_mistake_writes_nothing(tmp_path, new, mine):
    assert "lora" in new(tmp_path / "other", "--with", "lorra", status=2)
    assert "statistics" in new(tmp_path / "other", "--with", "sweeps", "--without", "statistics", status=2)
    assert not (tmp_path / "other").exists()
    before = contents(mine)
    assert "--update" in new(mine, status=2)
    assert contents(mine) == before


def test_with_every_folder_deleted_the_scripts_run_and_name_what_is_missing(tmp_path, mine):
    for folder in ("recipes", "options"):
        shutil.rmtree(mine / folder)
    (mine / "tiny.json").write_text(json.dumps(tiny(write_topics(tmp_path / "data"))))
    script(mine, "train.py", "-c", "tiny.json", "--set", "data_loader.args.num_workers=2")
    assert "accuracy" in script(mine, "test.py", "-r", "saved/best.pth")
    assert "prediction" in script(mine, "predict.py", "-r", "saved/best.pth", "purr")
    script(mine, "export.py", "-r", "saved/best.pth", "-o", "exported")
    assert (mine / "exported/model.safetensors").exists()

    for setting, option in {
        "model.args.lora={}": "lora",
        "model.args.keep_layers=[0]": "distillation",
        "trainer.teacher.checkpoint=saved/best.pth": "distillation",
        "trainer.wandb=true": "trackers",
        "trainer.strategy=fsdp": "sharding",
        "trainer.push_to_hub=me/model": "hub",
        "trainer.fast_paths=true": "fast_paths",
        "optimizer.type=MuonAdamW": "muon",
        "data_loader.args.folds=3": "sweeps",
        "data_loader.args.split_column=split": "layouts",
    }.items():
        assert f"--with {option}" in script(mine, "train.py", "-c", "tiny.json", "--set", setting, status=2)
    assert "--with statistics" in script(mine, "test.py", "-r", "saved/best.pth", "--by", "label", status=2)
    assert "--with sweeps" in script(mine, "sweep.py", "-c", "tiny.json", "-o", "sweep", status=2)
    assert "--with tables" in script(mine, "predict.py", "-r", "saved/best.pth", "purr", "-o", "a.xlsx", status=2)


@pytest.mark.parametrize("recipe", trials.NAMES[1:])
@pytest.mark.quick_cases(1)
def test_a_recipe_runs_with_only_what_it_needs(tmp_path, new, recipe):
    new(tmp_path / "mine", "--recipe", recipe, "--without", "fast_paths", "--without", "statistics")
    config = next(iter(trials.configs_of(recipe, tmp_path).values()))
    (tmp_path / "mine/tiny.json").write_text(json.dumps(config))
    script(tmp_path / "mine", "train.py", "-c", "tiny.json")
    script(tmp_path / "mine", "test.py", "-r", "saved/best.pth")
    script(tmp_path / "mine", "export.py", "-r", "saved/best.pth", "-o", "exported")


def test_a_project_s_own_tests_pass(tmp_path, mine):
    (mine / "config.json").write_text(json.dumps(tiny(write_topics(tmp_path / "data"))))
    assert "3 passed" in run(sys.executable, "-m", "pytest", "-p", "no:cacheprovider", cwd=mine)


# Updating one


def test_an_update_brings_fixes_and_folders_and_keeps_edits(template, new, mine):
    edit(mine / "trainer/trainer.py", "        self.scaler.update()\n", "        self.scaler.update()  # mine\n")
    edit(mine / "config.json", '"epochs": 3', '"epochs": 9')
    shutil.rmtree(mine / "options/fast_paths")
    commit(mine)
    edit(template / "trainer/trainer.py", "The training loop.", "The newer loop.")
    edit(template / "config.json", '"epochs": 3', '"epochs": 4')
    edit(template / "options/fast_paths/__init__.py", "the same mathematics", "the very same mathematics")
    (template / "utils/shell.py").rename(template / "utils/quoting.py")

    new(mine, "--update", "--with", "clusters", "--recipe", "tagging")
    assert os.access(mine / "slurm.sh", os.X_OK)
    assert all(text in (mine / "trainer/trainer.py").read_text() for text in ("# mine", "The newer loop."))
    assert '"epochs": 9' in (mine / "config.json").read_text()
    assert (mine / "utils/quoting.py").exists() and not (mine / "utils/shell.py").exists()
    assert folders_of(mine) == {"options/statistics", "options/clusters", "recipes/tagging"}
    assert git(mine, "status", "--porcelain") == ""
    assert "# mine" not in git(mine, "show", "template:trainer/trainer.py")

    head = git(mine, "rev-parse", "HEAD")
    assert "up to date" in new(mine, "--update")
    assert git(mine, "rev-parse", "HEAD") == head


def test_a_deleted_folder_comes_back_when_it_is_asked_for(new, mine):
    whole = contents(mine)
    shutil.rmtree(mine / "options/statistics")
    commit(mine)
    new(mine, "--update", "--with", "statistics")
    assert contents(mine) == whole


def test_a_conflict_is_left_to_finish_or_undo(template, new, mine):
    edit(mine / "trainer/trainer.py", "The training loop.", "My loop.")
    commit(mine)
    before = contents(mine)
    edit(template / "trainer/trainer.py", "The training loop.", "The newer loop.")

    message = new(mine, "--update", status=1)
    assert "trainer/trainer.py" in message and "git merge --abort" in message
    assert "<<<<<<<" in (mine / "trainer/trainer.py").read_text()
    new(mine, "--update", status=2)
    git(mine, "merge", "--abort")
    assert contents(mine) == before

    new(mine, "--update", status=1)
    (mine / "trainer/trainer.py").write_bytes(before["trainer/trainer.py"])
    commit(mine)
    assert "up to date" in new(mine, "--update")


@pytest.mark.parametrize("file", ["train.py", "model/untracked.py"])
def test_uncommitted_work_is_refused_and_nothing_is_touched(template, new, mine, file):
    edit(template / "trainer/trainer.py", "The training loop.", "The newer loop.")
    (mine / file).write_text("# unsaved")
    before = contents(mine), git(mine, "show-ref")
    assert file in new(mine, "--update", status=2)
    assert (contents(mine), git(mine, "show-ref")) == before


def test_a_clone_is_updated_and_a_rebase_loses_no_edit(tmp_path, template, new, mine):
    first = git(mine, "rev-parse", "HEAD").strip()
    edit(mine / "train.py", "Train a model", "Train my model")
    commit(mine)
    edit(template / "test.py", "Score a checkpoint", "Score one checkpoint")
    new(mine, "--update")
    git(mine, "rebase", "--force-rebase", first)
    git(tmp_path, "clone", mine, "clone")

    edit(template / "export.py", "Write a checkpoint", "Write one checkpoint")
    new(tmp_path / "clone", "--update")
    for name, text in {"train": "my model", "test": "one checkpoint", "export": "one checkpoint"}.items():
        assert text in (tmp_path / f"clone/{name}.py").read_text()


def test_the_changelog_s_commands_adopt_an_earlier_copy(tmp_path, template, new):
    if subprocess.run(["git", "cat-file", "-e", "013f727"], cwd=ROOT, capture_output=True).returncode:
        pytest.skip("needs the template's history")
    project = tmp_path / "my-project"
    git(tmp_path, "clone", "-q", ROOT, "earlier")
    git(tmp_path / "earlier", "checkout", "-q", "013f727")
    run(sys.executable, "earlier/new_project.py", project, cwd=tmp_path)
    edit(project / "trainer/trainer.py", "        self.scaler.update()\n", "        self.scaler.update()  # mine\n")
    git(project, "init", "-b", "main")
    commit(project)
    assert "CHANGELOG.md" in new(project, "--update", status=2)

    commands = (ROOT / "CHANGELOG.md").read_text().partition("```bash\n")[2].partition("```")[0]
    names = {
        "/tmp": tmp_path,
        "clone TEMPLATE": f"clone {ROOT}",
        "TEMPLATE": template,
        "OLD": "013f727",
        "PROJECT": project,
        "python": sys.executable,
    }
    commands = re.sub("|".join(names), lambda match: str(names[match[0]]), commands)
    run("bash", "-ec", f'git() {{ command git {" ".join(IDENTITY)} "$@"; }}\n{commands}', cwd=tmp_path)

    assert "# mine" in (project / "trainer/trainer.py").read_text()
    assert not (project / "utils/compat").exists()
    (project / "tiny.json").write_text(json.dumps(tiny(write_topics(tmp_path / "data"))))
    script(project, "train.py", "-c", "tiny.json")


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
        git(checkout, "init")
        commit(checkout)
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
    run(sys.executable, ROOT / "new_project.py", "plain/mine", "--recipe", "infilling", cwd=tmp_path)
    assert contents(tmp_path / "mine") == contents(tmp_path / "plain/mine")

    run(tmp_path / "env/bin/firelighter", "update", "--with", "lora", cwd=tmp_path / "mine")
    assert "options/lora" in folders_of(tmp_path / "mine")
