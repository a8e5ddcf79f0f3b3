"""Copy the core and the recipes you choose into a project of your own. Needs only the standard library."""

import argparse
import json
import os
import re
import shlex
import sys
import tomllib
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

ROOT = Path(__file__).parent
ARCHIVE = "template.zip"  # holds the files in an installed copy: see hatch_build.py
FOLDERS = {
    **dict.fromkeys(["base", "data_loader", "model", "trainer", "utils", "benchmarks"], "**/*.py"),
    **{"configs": "*.json", "docs": "*", "tests": "**/*.py", "tests/fixtures": "*"},
}
TOP = ["train.py", "test.py", "predict.py", "export.py", "parse_config.py", "ranking_tools.py", "config.json"]
TOP += ["sweep.py", "compare.py"]
TOP += ["pyproject.toml", "constraints.txt", "Makefile", "slurm.sh", "LICENSE", ".gitignore", "example.ipynb"]
NOT_COPIED = [
    # About the template itself.
    "docs/new_project.md",
    "docs/report.png",
    "tests/test_new_project.py",
    # Tests against the template's earlier releases, which a project's own edits are free to break.
    "tests/test_released*.py",
    "tests/test_classification_formats.py",
    "tests/fixtures/released_names.json",
    "tests/fixtures/format1*",
    # Measurements of the template's code.
    "docs/speed.md",
    "benchmarks/speed/*",
    "benchmarks/gpu_check/*",
    "benchmarks/readers.py",
    "benchmarks/*_scaling.py",
    "configs/korean_small.json",
    # In need of several recipes.
    "benchmarks/distillation.py",
    "benchmarks/pretraining.py",
    "tests/test_across_recipes.py",
    "tests/test_architectures.py",
    "tests/test_starts_trained.py",
]
TEMPLATE_PACKAGES = ["accelerate", "lightning", "trl", "build", "hatchling"]


@dataclass
class Recipe:
    config: str
    files: str  # patterns. A file that no recipe claims is core.
    packages: str = ""
    extras: str = ""  # those that its config cannot run without


_CACHE = " data_loader/token_cache.py data_loader/masking.py tests/test_token_cache.py"
_TOKENS = " model/projection.py model/token_scores.py tests/test_projection.py tests/test_padding_free.py"
_GENERATION = "*generation* *chat* configs/seq2seq.json configs/causal_lm.json configs/shakespeare.json configs/e2e_*"
_GENERATION += _TOKENS
_TEXT_METRICS = "sacrebleu rouge-score jiwer nltk bert-score"
RECIPES = {
    "classification": Recipe(
        "configs/classification.json",
        "*classification* data_loader/data_loaders.py data_loader/label*.py model/model.py configs/banking77.json "
        "configs/goemotions.json configs/korean_hate_speech.json example.ipynb",
        "markdown nbclient nbformat",
    ),
    "masked_lm": Recipe("configs/masked_lm.json", "*masked_lm*" + _CACHE + _TOKENS),
    "generation": Recipe("configs/seq2seq.json", _GENERATION, _TEXT_METRICS),
    "chat": Recipe("configs/chat.json", _GENERATION, _TEXT_METRICS, extras="lora,metrics"),
    "infilling": Recipe("configs/infilling.json", "*infilling* configs/yelp.json", "sacrebleu"),
    "ranking": Recipe("configs/ranking.json", "*ranking* *cranfield* benchmarks/seeds.py" + _CACHE + _TOKENS),
    "tagging": Recipe("configs/tagging.json", "*tagging* configs/wnut17.json", "regex seqeval"),
}

README = """# {name}

Trains transformers on text with one plain-PyTorch loop. Made from the Firelighter template: the code is yours to edit.

```bash
python -m venv .venv && source .venv/bin/activate
{install:36} # which keeps a torch that is already there
python train.py -c config.json       # {first}, on sample data; add --data FILE for your own
python train.py -r saved/ckpt.pth    # continue after Ctrl-C or a crash
python test.py -r saved/best.pth     # scores, predictions and report.html
python predict.py -r saved/best.pth --data new.csv -o out.csv
python export.py -r saved/best.pth -o exported
make test
```

The step is in `trainer/trainer.py`, models and losses are in `model/`, and loaders are in `data_loader/`.

{pages}
"""
BUILD = """[build-system]
requires = ["setuptools>=77"]
build-backend = "setuptools.build_meta"

# The code runs from this folder. Installing the project installs only what it depends on.
[tool.setuptools]
packages = []

"""


def template_files() -> dict[str, bytes]:
    """By path. Only the listed kinds of file are taken, so runs, data and caches never are."""
    if (ROOT / ARCHIVE).exists():
        with zipfile.ZipFile(ROOT / ARCHIVE) as archive:
            return {name: archive.read(name) for name in archive.namelist()}
    paths = [ROOT / name for name in TOP] + [
        path for name, kind in FOLDERS.items() for path in (ROOT / name).glob(kind)
    ]
    return {path.relative_to(ROOT).as_posix(): path.read_bytes() for path in sorted(paths) if path.is_file()}


def owners(path: str) -> set[str]:
    return {name for name, recipe in RECIPES.items() if any(fnmatch(path, pattern) for pattern in recipe.files.split())}


def _without_packages(text: str, unwanted: set[str]) -> str:
    """pyproject.toml, without those packages and without any extra that this leaves empty."""
    for package in unwanted:  # among the dependencies, which have a line each
        text = re.sub(rf'    "{package}[<>=][^"]*",\n', "", text)
    lines = ["[project.optional-dependencies]"]
    for extra, wanted in tomllib.loads(text)["project"]["optional-dependencies"].items():
        if kept := [entry for entry in wanted if re.split(r"[<>=\[]", entry)[0] not in unwanted]:
            lines.append(f"{extra} = {json.dumps(kept)}")
    return re.sub(r"\[project\.optional-dependencies].*?\n\n", "\n".join(lines) + "\n\n", text, flags=re.DOTALL)


def project_files(name: str, recipes: Sequence[str]) -> dict[str, bytes]:
    files = template_files()
    files[RECIPES["classification"].config] = files.pop("config.json")
    files = {
        path: content
        for path, content in files.items()
        if not any(fnmatch(path, pattern) for pattern in NOT_COPIED) and (not owners(path) or owners(path) & {*recipes})
    }
    texts = {
        path: data.decode().replace("\r\n", "\n") for path, data in files.items() if not path.endswith((".pth", ".zip"))
    }
    if "classification" not in recipes:  # one edit subclasses its model
        sections = texts["docs/editing.md"].split("\n## ")
        texts["docs/editing.md"] = "\n## ".join(section for section in sections if "TextClassifier" not in section)

    # The tests read the recipe's own copy, which leaves config.json free to edit.
    package = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-") or "project"
    title = json.dumps(re.sub(r"[^\w-]+", "_", name), ensure_ascii=False)
    texts["config.json"] = re.sub(r'(?<="name": )"\w+"', title, texts[RECIPES[recipes[0]].config], count=1)
    for path in (path for path in texts if "classification" in owners(path) or path == "docs/masked_lm.md"):
        texts[path] = re.sub(
            r'(ROOT / "|-c |`|train\(\\")config\.json', rf"\1{RECIPES['classification'].config}", texts[path]
        )

    needed = {package for recipe in recipes for package in RECIPES[recipe].packages.split()}
    unwanted = {*TEMPLATE_PACKAGES, *(package for r in RECIPES.values() for package in r.packages.split())} - needed
    project = _without_packages(texts["pyproject.toml"], unwanted)
    project = re.sub(r"\[project\.scripts].*?(?=\[tool\.pytest)", BUILD, project, flags=re.DOTALL)
    project = re.sub(r"name = .*(\nversion = .*)\ndescription = .*", rf'name = "{package}"\1', project, count=1)
    extras = ",".join(tomllib.loads(project)["project"]["optional-dependencies"])
    pins = [line for line in texts["constraints.txt"].splitlines(True) if line.partition("==")[0] not in unwanted]
    headings = {path: texts[path].partition("\n")[0].lstrip("# ") for path in texts if fnmatch(path, "docs/*.md")}
    pages = [f"- [{headings[path]}]({path})" for path in sorted(headings, key=lambda path: not owners(path))]
    makefile = re.sub(r"# It installs nothing.*?\n\n| gpu-check", "", texts["Makefile"], flags=re.DOTALL)
    first_extras = RECIPES[recipes[0]].extras
    install = f'pip install ".[{first_extras}]"' if first_extras else "pip install ."
    texts |= {
        "pyproject.toml": project,
        "constraints.txt": "".join(pins),
        "Makefile": re.sub(r"\.\[.*]", f".[{extras}]", makefile),
        ".gitignore": texts[".gitignore"].replace("gpu-check.md\n", ""),
        "README.md": README.format(name=name, first=recipes[0], install=install, pages="\n".join(pages)),
        "saved/.gitkeep": "",
    }
    return files | {path: text.encode(errors="surrogateescape") for path, text in texts.items()}


def _add_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument("folder", type=Path, help="a new or empty folder, whose name the project takes")
    about = "may be repeated; the first gives config.json (default: classification)"
    parser.add_argument("--recipe", action="append", choices=[*RECIPES, "all"], help=about)
    return parser


def _create(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    folder, asked = args.folder.expanduser(), args.recipe or ["classification"]
    recipes = list(dict.fromkeys(name for given in asked for name in (RECIPES if given == "all" else [given])))
    try:
        if any(entry.name != ".git" for entry in folder.iterdir()) if folder.is_dir() else os.path.lexists(folder):
            parser.error(f"{folder} already holds something. Give a new or empty folder")
        for path, content in project_files(folder.resolve().name, recipes).items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            with (folder / path).open("xb") as file:
                file.write(content)
    except OSError as error:
        sys.exit(f"error: could not write {error.filename or folder}: {error.strerror}.")
    print(f"Made {folder}, with {', '.join(recipes)}. Its README says how to install. Then:")
    quoted = f'"{folder}"' if sys.platform == "win32" else shlex.quote(str(folder))
    print(f"  cd {quoted}\n  python train.py -c config.json")


def command() -> None:
    """The installed `firelighter`."""
    parser = argparse.ArgumentParser("firelighter")
    new = _add_arguments(parser.add_subparsers(required=True, metavar="new").add_parser("new", help=__doc__))
    _create(new, parser.parse_args())


def main(argv: Sequence[str] | None = None) -> None:
    parser = _add_arguments(argparse.ArgumentParser(description=__doc__))
    _create(parser, parser.parse_args(argv))


if __name__ == "__main__":
    main()
