"""Copy the core and the folders that you choose into a git repository of your own, or bring such a copy up to date."""

import argparse
import functools
import json
import os
import posixpath
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

ROOT = Path(__file__).parent
ARCHIVE = "template.zip"  # holds the files in an installed copy: see hatch_build.py
BRANCH = "template"  # in a project, it holds the template's files with none of the user's edits
TREE_NOTE = "Template-Tree: "  # ends the message of each commit there

SCRIPTS = ["train", "test", "predict", "export", "parse_config", "sweep", "compare", "ranking_tools"]
COPIED = [
    *(f"{name}.py" for name in SCRIPTS),
    *(f"{name}/**/*.py" for name in ["base", "data_loader", "model", "trainer", "utils"]),
    *(
        f"{name}/**/*.{kind}"
        for name in ["recipes", "options"]
        for kind in ["py", "toml", "json", "md", "svg", "jinja"]
    ),
    *["utils/templates/*.jinja", "config.json", "configs/*.json", "docs/*.md", "tests/for_projects/*"],
    *["pyproject.toml", "constraints.txt", "slurm.sh", "example.ipynb", "CHANGELOG.md", "LICENSE", ".gitignore"],
    ".github/workflows/*.yml",
]
NOT_COPIED = ["docs/speed.md", "configs/korean_small.json", "recipes/*/tests/*", "options/*/tests/*"]
USERS_OWN = ["config.json", "README.md"]  # written once, and left alone by updates

Files = dict[str, bytes]


class Refusal(Exception):
    """The command cannot go on, and the message says why."""


# The template


def template_files() -> Files:
    """Return its files by path. Only the listed kinds of file are taken, so runs, data and caches never are."""
    if (ROOT / ARCHIVE).exists():
        with zipfile.ZipFile(ROOT / ARCHIVE) as archive:
            return {name: archive.read(name) for name in archive.namelist()}
    paths = {path.relative_to(ROOT).as_posix(): path for pattern in COPIED for path in ROOT.glob(pattern)}
    return {
        name: path.read_bytes().replace(b"\r\n", b"\n")
        for name, path in sorted(paths.items())
        if path.is_file() and not matches(name, NOT_COPIED)
    }


def matches(path: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(path, pattern) for pattern in patterns)


@dataclass
class Manifest:
    """A folder's manifest.toml. The template's CONTRIBUTING.md explains each key."""

    about: str = ""
    default: bool = False
    needs: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    config: str = ""
    extras: dict[str, list[str]] = field(default_factory=dict)
    variants: dict[str, dict[str, str | list[str]]] = field(default_factory=dict)


def manifests(files: Files) -> dict[str, Manifest]:
    """Return one for each folder, under a name such as "options/lora". A folder need not have the file."""
    found = {}
    for folder in sorted({match[1] for path in files if (match := re.match(r"((?:recipes|options)/\w+)/", path))}):
        try:
            found[folder] = Manifest(**tomllib.loads(files.get(f"{folder}/manifest.toml", b"").decode()))
        except (TypeError, ValueError) as error:
            raise Refusal(f"{folder}/manifest.toml: {error}") from None
    return found


def extras_of(folders: Iterable[Manifest], own: dict[str, list[str]]) -> dict[str, list[str]]:
    """Return the packages of each extra, and of "all"."""
    extras: dict[str, set[str]] = {}
    for listed in [*(folder.extras for folder in folders), own]:
        for name, packages in listed.items():
            extras.setdefault(name, set()).update(packages)
            extras.setdefault("all", set()).update(packages)
    return {name: sorted(extras[name]) for name in sorted(extras)}


def template_extras() -> dict[str, list[str]]:
    files = template_files()
    own = tomllib.loads(files["pyproject.toml"].decode())["tool"]["firelighter"]["extras"]
    return extras_of(manifests(files).values(), own)


# Choosing folders


def recipe_choices(folders: dict[str, Manifest]) -> dict[str, Manifest]:
    """Return what --recipe takes, each with its config and the folders that it needs."""
    choices = {"classification": Manifest(config="config.json")}
    for folder, manifest in folders.items():
        kind, _, name = folder.partition("/")
        if kind == "recipes":
            choices[name] = Manifest(config=manifest.config or f"{folder}/config.json", needs=[folder])
            for variant, changes in manifest.variants.items():
                choices[variant] = Manifest(config=str(changes["config"]), needs=[folder, *changes.get("needs", [])])
    return choices


def chosen(given: Sequence[str], choices: Collection[str], flag: str) -> list[str]:
    """Return the names that a flag was given, in order, with "all" spelt out."""
    for name in given:
        if name != "all" and name not in choices:
            raise Refusal(f"{flag}: there is no {name!r}. Choose from: {', '.join(choices)}, all.")
    return list(dict.fromkeys(name for each in given for name in (choices if each == "all" else [each])))


def choose_folders(args: argparse.Namespace, folders: dict[str, Manifest], start: Iterable[str]) -> set[str]:
    """Return those of `start`, those that the flags ask for, and all that any of them needs."""
    recipes = recipe_choices(folders)
    options = [folder.removeprefix("options/") for folder in folders if folder.startswith("options/")]
    unwanted = {f"options/{name}" for name in chosen(args.without, options, "--without")}

    waiting = [folder for name in chosen(args.recipe, recipes, "--recipe") for folder in recipes[name].needs]
    waiting += {*start, *(f"options/{name}" for name in chosen(args.options, options, "--with"))} - unwanted
    wanted = set()
    while waiting:
        folder = waiting.pop()
        if folder in unwanted:
            raise Refusal(f"--without: {folder} is needed by another of the folders that you chose.")
        if folder not in folders:
            raise Refusal(f"{folder} is needed by another folder, and this template lacks it.")
        if folder not in wanted:
            wanted.add(folder)
            waiting += folders[folder].needs
    return wanted


# A project's files


def project_files(name: str, template: Files, wanted: set[str], first_recipe: str) -> Files:
    folders = manifests(template)
    config = recipe_choices(folders)[first_recipe].config
    if config not in template:
        raise Refusal(f"The recipe {first_recipe} has no config to start from. Name one in its manifest.toml.")

    def patterns(names: Iterable[str]) -> list[str]:
        return [pattern for folder in names for pattern in [f"{folder}/*", *folders[folder].files]]

    theirs, ours = patterns(folders.keys() - wanted), patterns(wanted)
    texts = {path: data.decode() for path, data in template.items() if matches(path, ours) or not matches(path, theirs)}

    # A project has a Makefile, a README and tests of its own.
    for path in [path for path in texts if path.startswith("tests/for_projects/")]:
        file = posixpath.basename(path)
        texts[f"tests/{file}" if file.endswith(".py") else file] = texts.pop(path)
    texts["README.md"] = texts["README.md"].replace("{name}", name)
    texts["pyproject.toml"] = pyproject(texts["pyproject.toml"], name, [folders[folder] for folder in wanted])
    texts["saved/.gitkeep"] = ""

    # config.json is the user's to edit, so the classifier's example gets another name.
    title = json.dumps(re.sub(r"[^\w-]+", "_", name), ensure_ascii=False)
    texts["configs/classification.json"] = texts["config.json"]
    texts["config.json"] = re.sub(r'(?<="name": )"\w+"', lambda _: title, template[config].decode(), count=1)
    texts["example.ipynb"] = texts["example.ipynb"].replace('\\"config.json', '\\"configs/classification.json')

    pages = sorted(path for path in texts if path.endswith(".md") and "/" in path)
    titles = {page: texts[page].partition("\n")[0].lstrip("# ") for page in pages}
    links = [f"- [{titles[page]}]({posixpath.relpath(page, 'docs')})\n" for page in pages]
    texts["docs/README.md"] = "# The manual\n\n" + "".join(links)
    for page in [*pages, "CHANGELOG.md"]:
        texts[page] = without_dead_links(page, texts)
    return {path: text.encode(errors="surrogateescape") for path, text in texts.items()}


def without_dead_links(page: str, texts: dict[str, str]) -> str:
    """Return a page in which a link to what the project lacks is plain text."""

    def keep_or_drop(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(posixpath.dirname(page), link[2]))
        return link[0] if target in texts else link[1]

    return re.sub(r"\[([^]]*)]\((?!https?:)([^)#]+)[^)]*\)", keep_or_drop, texts[page])


def pyproject(text: str, name: str, folders: list[Manifest]) -> str:
    """Return the template's pyproject.toml as a project's, which installs only what its code depends on."""
    notebook = tomllib.loads(text)["tool"]["firelighter"]["extras"]["notebook"]
    extras = extras_of(folders, {"notebook": notebook, "dev": ["pytest>=9,<10", "ruff>=0.15", "mypy>=1.15"]})
    package = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-") or "project"

    head = text.partition("[project.scripts]")[0]
    head = re.sub(r"(?m)^(description|dynamic) = .*\n", "", head).replace('"firelighter"', f'"{package}"', 1)
    sections = [
        head.strip(),
        "\n".join(["[project.optional-dependencies]", *(f"{key} = {json.dumps(extras[key])}" for key in extras)]),
        '[build-system]\nrequires = ["setuptools>=77"]\nbuild-backend = "setuptools.build_meta"',
        "# The code runs from this folder. Installing the project installs only what it depends on.\n"
        "[tool.setuptools]\npackages = []",
        '[tool.pytest.ini_options]\ntestpaths = ["tests"]\npythonpath = ["."]',
        text[text.index("[tool.ruff]") :],
    ]
    return "\n\n".join(sections)


def write_files(folder: Path, files: Files) -> None:
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)
        if path.endswith(".sh"):
            (folder / path).chmod(0o755)


# Git


class Repository:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.environment = {
            key: value for key, value in os.environ.items() if not re.match("GIT_(DIR|WORK|INDEX)", key)
        }

        # Git needs an author, and a new machine may have none set.
        if not self.ask("var", "GIT_COMMITTER_IDENT") or not self.ask("var", "GIT_AUTHOR_IDENT"):
            for role in ("AUTHOR", "COMMITTER"):
                self.environment |= {f"GIT_{role}_NAME": "Firelighter", f"GIT_{role}_EMAIL": "firelighter@localhost"}

    def run(self, *args: str, **environment: str) -> subprocess.CompletedProcess[bytes]:
        return subprocess.run(["git", *args], cwd=self.folder, env=self.environment | environment, capture_output=True)

    def ask(self, *args: str) -> str:
        """Return git's answer, or "" if it has none."""
        done = self.run(*args)
        return "" if done.returncode else done.stdout.decode(errors="replace").strip()

    def do(self, *args: str, **environment: str) -> str:
        done = self.run(*args, **environment)
        if done.returncode:
            raise Refusal(f"git {args[0]} failed: {(done.stderr + done.stdout).decode(errors='replace').strip()}")
        return done.stdout.decode(errors="replace").strip()

    def last_template(self) -> str:
        """Return the commit of the template that was merged last. A clone has it too, even without the branch."""
        notes = self.ask("log", "--topo-order", "-F", f"--grep={TREE_NOTE}", "--format=%H %T %B%x00", "HEAD")
        for note in filter(None, notes.split("\0")):
            commit, tree, *_ = note.split()
            if TREE_NOTE + tree in note:  # a rebase would have mixed the user's edits into it
                return commit
        return self.ask("merge-base", "HEAD", f"refs/heads/{BRANCH}")

    def commit_template(self, files: Files, parent: str | None) -> str:
        """Return a commit of exactly these files, which is `parent` if that has them. No file or branch changes."""
        with tempfile.TemporaryDirectory() as scratch:
            write_files(Path(scratch, "files"), files)
            place = {"GIT_INDEX_FILE": f"{scratch}/index", "GIT_WORK_TREE": f"{scratch}/files"}
            place["GIT_DIR"] = self.do("rev-parse", "--absolute-git-dir")
            self.do("add", "--all", "--force", **place)
            tree = self.do("write-tree", **place)
        if parent and tree == self.do("rev-parse", f"{parent}^{{tree}}"):
            return parent
        message = f"{'Update' if parent else 'Copy'} the Firelighter template\n\n{TREE_NOTE}{tree}"
        return self.do("commit-tree", "--no-gpg-sign", "-m", message, *(["-p", parent] if parent else []), tree)

    def merge(self, commit: str) -> list[str]:
        """Merge a commit of the template, and point its branch there. Returns the files that are in conflict."""
        flags = ["--ff", "--no-edit", "--no-overwrite-ignore", "--allow-unrelated-histories"]
        try:
            self.do("merge", *flags, "-m", "Merge the newer Firelighter template", commit)
        except Refusal:
            if not self.ask("rev-parse", "--verify", "--quiet", "MERGE_HEAD"):  # so git has changed nothing
                raise
        self.do("update-ref", f"refs/heads/{BRANCH}", commit)
        return self.do("diff", "--name-only", "--diff-filter=U").splitlines()


# The commands


def create(args: argparse.Namespace) -> None:
    folder: Path = args.folder.expanduser()
    if any(entry.name != ".git" for entry in folder.iterdir()) if folder.is_dir() else os.path.lexists(folder):
        raise Refusal(f"{folder} already holds something. Give a new or empty folder, or add --update.")

    template = template_files()
    folders = manifests(template)
    wanted = choose_folders(args, folders, [name for name in folders if folders[name].default])
    recipes = chosen(args.recipe, recipe_choices(folders), "--recipe") or ["classification"]
    files = project_files(folder.resolve().name, template, wanted, recipes[0])

    folder.mkdir(parents=True, exist_ok=True)
    if shutil.which("git"):
        repository = Repository(folder)
        repository.do("init", "--quiet", *([] if (folder / ".git").exists() else ["--initial-branch=main"]))
        check_is_clean(repository)
        repository.merge(repository.commit_template(files, None))
    else:
        write_files(folder, files)
        print("There is no git here, so this project cannot take updates until you adopt it: see CHANGELOG.md.")

    quoted = f'"{folder}"' if sys.platform == "win32" else shlex.quote(str(folder))
    print(f"Made {folder}, with {', '.join(['the core', *sorted(wanted)])}. Its README says how to install. Then:")
    print(f"  cd {quoted}\n  python train.py -c config.json")


def check_is_clean(repository: Repository) -> None:
    changes = repository.do("status", "--porcelain", "--untracked-files=normal")
    if changes or repository.ask("rev-parse", "--verify", "--quiet", "MERGE_HEAD"):
        raise Refusal(f"{repository.folder} has uncommitted changes. Commit or stash them first.\n{changes}")
    own_commits = repository.ask("log", "-1", "--format=%B", f"refs/heads/{BRANCH}")
    is_merged = repository.run("merge-base", "--is-ancestor", f"refs/heads/{BRANCH}", "HEAD").returncode == 0
    if repository.ask("branch", "--show-current") == BRANCH:
        raise Refusal(f"The branch {BRANCH} is for the template alone. Switch to your own branch first.")
    if own_commits and TREE_NOTE not in own_commits and not is_merged:
        raise Refusal(f"The branch {BRANCH} has commits of your own, which would be lost. Rename it first.")


def update(args: argparse.Namespace) -> None:
    folder: Path = args.folder.expanduser()
    if args.without:
        raise Refusal("--without is for a new project. To drop an option, delete its folder and commit that.")
    if not shutil.which("git") or not folder.is_dir():
        raise Refusal(f"An update needs git, and a project at {folder}.")
    repository = Repository(folder)
    base = (folder / ".git").exists() and repository.last_template()
    if not base:
        raise Refusal(
            f"{folder} has no branch {BRANCH} to merge through. To adopt it, see the template's CHANGELOG.md."
        )
    check_is_clean(repository)

    # The project keeps the folders that it was given and has not deleted. One from before folders gets the defaults.
    template = template_files()
    folders = manifests(template)
    given = [name for name in folders if repository.ask("ls-tree", base, name)]
    kept = [name for name in given if repository.ask("ls-tree", "HEAD", name)]
    if not repository.ask("ls-tree", base, "options"):
        kept = [name for name in folders if folders[name].default]
    wanted = choose_folders(args, folders, kept)

    name = re.search(r'(?m)^name = "(.*)"', repository.ask("show", f"{base}:pyproject.toml"))
    files = project_files(name[1] if name else folder.resolve().name, template, wanted, "classification")
    for path in USERS_OWN:
        files[path] = repository.run("show", f"{base}:{path}").stdout
    commit = repository.commit_template(files, base)

    # A merge would leave deleted what the user once deleted, and now asks for again.
    if deleted := sorted(wanted.intersection(given).difference(kept)):
        repository.do("checkout", base, "--", *deleted)
        repository.do("commit", "--quiet", "-m", f"Restore {', '.join(deleted)}")
    if commit == base and not deleted:
        print(f"{folder} is up to date.")
        return

    conflicts = repository.merge(commit)
    if conflicts or repository.ask("rev-parse", "--verify", "--quiet", "MERGE_HEAD"):
        sys.exit(
            "The merge is not finished. Your edits and the template's conflict in: "
            f"{', '.join(conflicts) or 'no file'}.\n"
            "To finish, edit those files, and run: git add -A && git commit. To undo, run: git merge --abort"
        )
    print(f"Updated {folder}, with {', '.join(['the core', *sorted(wanted)])}. CHANGELOG.md says what has changed.")
    print('To install any new packages, and check the result: pip install ".[all]" && python -m pytest')


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = functools.partial(parser.add_argument, action="append", default=[])
    add("--recipe", metavar="NAME", help="a recipe, or all. In a new project, the first gives config.json")
    add("--with", dest="options", metavar="OPTION", help="a folder under options/, or all")
    add("--without", metavar="OPTION", help="one that a new project would have by default")


def run(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> None:
    args = parser.parse_args(argv)
    try:
        if args.update:
            update(args)
        else:
            create(args)
    except Refusal as refusal:
        parser.exit(2, f"error: {refusal}\n")
    except OSError as error:
        sys.exit(f"error: could not write {error.filename or args.folder}: {error.strerror}.")


def command() -> None:
    """The installed `firelighter`."""
    parser = argparse.ArgumentParser("firelighter", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="new|update")

    new = commands.add_parser("new", help="make a project")
    new.add_argument("folder", type=Path, help="a new or empty folder, whose name the project takes")
    new.set_defaults(update=False)
    add_flags(new)

    newer = commands.add_parser("update", help="merge this template into a project, or add folders to it")
    newer.add_argument("folder", type=Path, nargs="?", default=Path(), help="the project (default: this folder)")
    newer.set_defaults(update=True)
    add_flags(newer)
    run(parser, None)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new or empty folder, whose name the project takes")
    parser.add_argument("--update", action="store_true", help="merge this template into the project in that folder")
    add_flags(parser)
    run(parser, argv)


if __name__ == "__main__":
    main()
