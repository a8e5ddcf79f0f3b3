"""Train many settings of one config, with seeds and folds, and choose among them on validation data."""

import argparse
import dataclasses
import functools
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import SupportsFloat

import data_loader as module_data
import model as module_model
from base.dry_run import dry_run
from base.experiment import Experiment
from base.inference import Inference, all_predictions, validation_loader
from options.statistics.terminal import as_text
from options.statistics.tested_rows import rows_digest
from options.sweeps.folder import HELD_OUT, Result, SweepFolder
from options.sweeps.plan import Goal, Plan, Run, Setting
from options.sweeps.processes import Processes, share_machine
from options.sweeps.report import SweepReport
from options.sweeps.runs import curve_of, drop_training_state
from options.sweeps.search import Search, parse_ranges, should_prune
from options.sweeps.summary import mean_score, warn_if_unfair, write_best, write_table
from options.sweeps.worker import Worker
from trainer import Trainer
from utils import shell
from utils.config.check import changed_config
from utils.config.command_line import changes_from
from utils.config.read import parse_override, read_config
from utils.errors import ConfigError, RunError, UserError, printable
from utils.files import to_json, write_lines
from utils.hardware.devices import prepare_device
from utils.hardware.tuning import tune_process
from utils.isolation import isolated
from utils.log import log, start_logging
from utils.options import load_option
from utils.publish.predictions import with_other_columns
from utils.run.result import read_result
from utils.text.files import local_path
from utils.types import JsonObject

TRIALS = 20

BuildTrainer = Callable[..., Trainer]  # train.py's, so that a sweep has your edits to it


# Each of these two runs in a process of its own.


def try_run(run: Run, build_trainer: BuildTrainer) -> dict[str, str]:
    """Do all that train.py does before step 1, in a temporary folder. Return the digests of the data."""
    with tempfile.TemporaryDirectory() as scratch, isolated():
        with Experiment(SweepFolder(Path(scratch)).placed_config(run)) as config:
            trainer = build_trainer(config)
            if "val" not in trainer.eval_loaders:
                ways = "--folds, data_loader.data_files.valid or data_loader.args.validation_split"
                raise ConfigError(f"a sweep chooses by validation scores, so it needs {ways}.")
            trainer.check_setup()
            dry_run(trainer, trainer.loss_fn, trainer.compute_loss)
        return data_digests(trainer)


def do_run(run: Run, folder: SweepFolder, goal: Goal, keep_optimizer: bool, build_trainer: BuildTrainer) -> None:
    """Train the run and record its result. This may be killed at any point, and called again."""
    if not folder.has_pending_result(run):
        folder.write_pending_result(run, train_run(run, folder, goal, build_trainer))
    if not keep_optimizer:
        keeps_all_steps = run.config["trainer"].get("keep_checkpoints", 1) is None
        drop_training_state(folder.run_folder(run), keeps_all_steps)
    folder.confirm_result(run)


def train_run(run: Run, folder: SweepFolder, goal: Goal, build_trainer: BuildTrainer) -> Result:
    path = folder.run_folder(run)
    if (path / "config.json").exists():
        config = Experiment(None, resume=path)
    else:
        config = Experiment(folder.placed_config(run), run_id=run.id)
    tune_process(config["n_gpu"])
    with isolated(), config:
        trainer = build_trainer(config)
        if run.completed_trials:
            prune_if_behind(trainer, run.completed_trials, goal)
        trainer.train()

    trained = read_result(trainer.checkpoints.run, config.resume)
    result = Result("finished", dict(trained.scores), curve_of(path, goal, trainer.state.step))
    result.validation_rows = rows_digest(trainer.eval_loaders["val"], config.config, is_validation=True)
    if trainer.intervals.settings != trainer.settings:
        result.status = "pruned"
    elif run.fold is not None:
        del trainer, config  # to make room for the best weights
        write_held_out_predictions(run, trained.best)
    return result


def data_digests(trainer: Trainer) -> dict[str, str]:
    return {name: digest for files in trainer.data_loader.fingerprints().values() for name, digest in files.items()}


def prune_if_behind(trainer: Trainer, completed_trials: list[list[float | None]], goal: Goal) -> None:
    """After each validation, end the run there if it has fallen behind."""
    record_scores = trainer.record_scores

    def judge() -> None:
        curve = curve_of(trainer.config.save_dir, goal, trainer.state.step)
        if curve and not trainer.finished and should_prune(curve, completed_trials, goal):
            trainer.intervals.settings = dataclasses.replace(trainer.settings, max_steps=trainer.state.step)

    def record_and_judge(scores: Mapping[str, SupportsFloat]) -> None:
        record_scores(scores)
        judge()

    trainer.record_scores = record_and_judge  # type: ignore[method-assign]
    judge()  # it may have been killed just after it was stopped


def validation_predictions(config: Experiment) -> list[JsonObject]:
    device, _ = prepare_device(config["n_gpu"])
    loader = validation_loader(config, module_data)
    assert loader is not None
    with Inference(config, module_model, device, calibrated=False).evaluator(loader) as evaluator:
        return all_predictions(evaluator.run(), evaluator, loader)


def write_held_out_predictions(run: Run, checkpoint: Path) -> None:
    with isolated(), Experiment(None, checkpoint, training=False) as config:
        predictions = validation_predictions(config)
    record = (config.checkpoint or {}).get("held_out") or {}
    held_out = sorted(map(int, record.get("indices", [])))
    rows = []
    for place, prediction in enumerate(predictions):
        place_in_sweep = {"seed": run.seed, "fold": run.fold}
        if len(predictions) == len(held_out):  # not so for a ranker, whose examples have many rows
            place_in_sweep["example"] = held_out[place]
        rows.append(with_other_columns(place_in_sweep, prediction))
    write_lines(checkpoint.parent / HELD_OUT, map(to_json, rows))


# The sweep as a whole


def sweep(args: argparse.Namespace, build_trainer: BuildTrainer) -> None:
    given = read_config(args.config), changes_from(vars(args), (), training=True)
    base = changed_config(*given)
    start_logging(main_process=True)
    if base["trainer"].get("teacher"):  # so that a sweep which goes on later cannot have another
        load_option("distillation", "trainer.teacher").pin_teacher(base)
    folder = SweepFolder(local_path(args.output))
    folder.check_base(base)
    folder.retry_failures()
    plan = Plan(base, args.grid, args.seeds, args.folds)

    # With --search, each point of the grid has a search of its own.
    grid: list[Setting] = []
    searches: list[Search] = []
    if ranges := parse_ranges(args.search, plan):
        at_once = args.at_once or max(2, args.jobs)
        searches = [Search(plan, point, ranges, args.trials or TRIALS, at_once, folder) for point in plan.grid_points()]
    else:
        grid = [plan.setting(point) for point in plan.grid_points()]
    for run in (run for setting in grid for run in setting.runs):
        if (result := folder.result(run)) and result.status == "pruned":
            raise UserError(f"A search stopped {folder.run_folder(run)} early. To run it whole, remove that folder.")

    def known_settings() -> list[Setting]:
        settings = [*grid, *(setting for search in searches for setting in search.settings())]
        by_first_run: dict[str, Setting] = {}  # as two trials may draw the same values
        for setting in settings:
            by_first_run.setdefault(setting.runs[0].id, setting)
        return list(by_first_run.values())

    to_check = [*grid, *(setting for search in searches for setting in search.extremes())]
    plan.check_comparable(to_check)
    command = [*given, args.data, dict(map(parse_override, args.grid))]
    processes = Processes(share_machine(args.jobs, base["n_gpu"]), command)
    with Worker(folder, plan.goal, processes) as worker:
        worker.check(to_check, functools.partial(try_run, build_trainer=build_trainer))
        folder.create(base, worker.data)
        task = functools.partial(
            do_run, folder=folder, goal=plan.goal, keep_optimizer=args.keep_optimizer, build_trainer=build_trainer
        )
        settings = worker.run_all(known_settings, task)
    write_summary(settings, plan, folder)


def write_summary(settings: list[Setting], plan: Plan, folder: SweepFolder) -> None:
    report = SweepReport(settings, plan, folder)
    best = report.ranked[0]
    has_best = mean_score(best, folder, plan.goal) is not None
    write_table(settings, folder)
    write_best(best if has_best else None, plan, folder)
    report.write()

    warn_if_unfair(settings, folder)
    if others := folder.all_results().keys() - {run.id for setting in settings for run in setting.runs}:
        log.info("The table leaves out %d earlier run(s) that this command does not ask for.", len(others))
    print(as_text(report.table(most=20)))
    if not has_best:
        raise RunError(f"No setting has a {plan.goal.name} from all its runs. See {folder.path / 'report.html'}")
    print(printable(f"Best by {plan.goal.name}: {best}. See {folder.path / 'report.html'}"))
    print(printable(f"Next: python train.py -c {shell.quote(folder.path / 'best.json')}"))


def main(argv: Sequence[str] | None, build_trainer: BuildTrainer) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-c", "--config", required=True, help="the base config")
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help="the sweep's folder, new or to go on in")
    parser.add_argument("--data", metavar="FILE", help="train on this one file, holding out a tenth or each fold")
    parser.add_argument("--set", action="append", metavar="KEY=VALUE", help="override a value of the base config")
    parser.add_argument("--grid", action="append", default=[], metavar="KEY=JSON_LIST", help="try each of these values")
    parser.add_argument("--seeds", type=int, metavar="N", help="run each setting with N seeds, from the config's up")
    parser.add_argument("--folds", type=int, metavar="K", help="cross-validate on the training data")
    parser.add_argument("--search", action="append", default=[], metavar="KEY=RANGE", help="LOW:HIGH or LOW:HIGH:log")
    parser.add_argument("--trials", type=int, metavar="N", help=f"of the search ({TRIALS})")
    parser.add_argument("--at-once", type=int, metavar="N", help="trials that may run side by side (2, or --jobs)")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="runs at a time on this machine")
    parser.add_argument("--keep-optimizer", action="store_true", help="so that a finished run can be trained further")
    args = parser.parse_args(argv)
    for flag, least in {"seeds": 1, "folds": 2, "trials": 1, "at_once": 1, "jobs": 1}.items():
        if getattr(args, flag) is not None and getattr(args, flag) < least:
            parser.error(f"--{flag.replace('_', '-')} must be {least} or more")
    if (args.trials or args.at_once) and not args.search:
        parser.error("--trials and --at-once need --search")
    if local_path(args.output).is_file():
        parser.error(f"-o takes a folder, and {args.output} is a file")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        parser.error("a sweep starts its own processes: use --jobs in place of torchrun")
    os.environ.pop("SLURM_STEP_NUM_TASKS", None)  # each of srun's tasks is a worker, and not a part of one run
    with isolated():
        sweep(args, build_trainer)
