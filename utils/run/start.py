"""What each start of train.py works on: a new run folder, or an earlier run's folder and checkpoint."""

from pathlib import Path
from typing import Any

from utils.config.check import check_folder_name
from utils.config.read import Config, differences, read_config
from utils.errors import UserError, listing
from utils.files import write_json
from utils.hardware.processes import is_main, on_main
from utils.run.checkpoint import load_checkpoint
from utils.run.folder import RunFolder
from utils.run.resume import Found, find_for_training
from utils.text_files import local_path


def find_run(path: Path) -> Found:
    """The main process chooses the checkpoint and holds the lock. The others load what it chose."""
    mine: list[Found] = []

    def choose() -> tuple[Path | None, Path | None, bool]:
        mine.append(found := find_for_training(path))
        return found.path, found.home.path if found.home else None, found.in_place

    file, home, in_place = on_main(choose)
    if is_main():
        return mine[0]
    return Found(file, load_checkpoint(file) if file else None, RunFolder(home) if home else None, in_place)


def saved_config(found: Found) -> Config:
    if found.checkpoint:
        return found.checkpoint["config"]
    assert found.home
    return read_config(found.home.path / "config.json")


def runs_folder(config: Config) -> Path:
    return local_path(config["trainer"].get("save_dir", "saved/")) / local_path(config["name"])


def find_same_run(config: Config, run_id: str, **info: Any) -> Found | None:
    """The run that --run-id names, if it exists. It must be the same experiment."""
    check_folder_name(run_id, "--run-id")
    folder = runs_folder(config) / local_path(run_id)
    if not on_main((folder / "config.json").exists):
        return None
    found = find_run(folder)
    assert found.home
    changed = differences(saved_config(found), config)
    changed += [f"--{key}" for key, value in info.items() if found.home.info.get(key) != value]
    if changed:
        found.home.close()
        raise UserError(
            f"{folder} is a run that differs in {listing(changed)}. "
            f"Choose another --run-id, or continue that run with: python train.py -r {folder}"
        )
    return found


def new_run(config: Config, run_id: str | None, **info: Any) -> RunFolder:
    mine: list[RunFolder] = []

    def create() -> Path:
        mine.append(folder := RunFolder.create(runs_folder(config), run_id, **info))
        write_json(folder.path / "config.json", config)
        return folder.path

    path = on_main(create)
    return mine[0] if mine else RunFolder(path)
