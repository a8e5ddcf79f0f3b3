"""What each start of training works on: a new run folder, or an earlier run's folder and checkpoint."""

from pathlib import Path

from utils.config.check import check_folder_name
from utils.config.read import differences, read_config
from utils.config.schema import TrainerSettings
from utils.errors import UserError, listing
from utils.files import write_json
from utils.hardware.processes import run_on_rank_zero
from utils.run.checkpoint import load_checkpoint
from utils.run.folder import RunFolder, child_folder
from utils.run.resume import Found, find_for_training
from utils.text_files import local_path
from utils.types import Config, Json


def find_run(path: Path) -> Found:
    """Rank 0 chooses the checkpoint and holds the lock. The others load what it chose."""
    found = None

    def choose() -> tuple[Path | None, Path | None, bool]:
        nonlocal found
        found = find_for_training(path)
        return found.path, getattr(found.run_dir, "path", None), found.in_place

    file, folder, in_place = run_on_rank_zero(choose)
    if found is None:
        found = Found(file, None, None, in_place)
        if file:
            found.checkpoint = load_checkpoint(file)
        if folder:
            found.run_dir = RunFolder(folder)
    return found


def saved_config(found: Found) -> Config:
    if found.checkpoint:
        return found.checkpoint["config"]
    assert found.run_dir
    return read_config(found.run_dir.path / "config.json")


def runs_folder(config: Config) -> Path:
    """Where the runs of this experiment go."""
    save_dir = config["trainer"].get("save_dir", TrainerSettings.save_dir)
    return child_folder(local_path(save_dir), config["name"])


def find_same_run(config: Config, run_id: str, **info: Json) -> Found | None:
    """The run that --run-id names, if it exists. It must be the same experiment."""
    check_folder_name(run_id, "--run-id")
    folder = child_folder(runs_folder(config), run_id)
    if not run_on_rank_zero((folder / "config.json").exists):
        return None
    found = find_run(folder)
    assert found.run_dir
    changed = differences(saved_config(found), config)
    changed += [f"--{key}" for key, value in info.items() if found.run_dir.info.get(key) != value]
    if changed:
        found.run_dir.close()
        raise UserError(
            f"{folder} is a run that differs in {listing(changed)}. "
            f"Choose another --run-id, or continue that run with: python train.py -r {folder}"
        )
    return found


def new_run(config: Config, run_id: str | None, **info: Json) -> RunFolder:
    """Rank 0 makes the folder and holds the lock."""
    folder = None

    def create() -> Path:
        nonlocal folder
        folder = RunFolder.create(runs_folder(config), run_id, **info)
        write_json(folder.path / "config.json", config)
        return folder.path

    path = run_on_rank_zero(create)
    return folder or RunFolder(path)
