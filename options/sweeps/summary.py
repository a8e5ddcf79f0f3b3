"""What came of a sweep: its table, the best setting, and that setting's held-out predictions."""

import csv
import io
import json
import math
from collections.abc import Iterator, Sequence

from options.statistics.summaries import mean_and_std
from options.sweeps.folder import HELD_OUT, Result, SweepFolder
from options.sweeps.plan import Goal, Plan, Setting, value_text
from utils.files import to_json, write_json, write_lines, writing
from utils.log import log
from utils.types import JsonObject


def results_of(setting: Setting, folder: SweepFolder) -> list[Result]:
    return [result for run in setting.runs if (result := folder.result(run))]


def mean_score(setting: Setting, folder: SweepFolder, goal: Goal) -> float | None:
    """None unless every run finished, as leaving out the ones that went wrong would flatter a setting."""
    scores = [result.scores.get(goal.name) for result in results_of(setting, folder) if result.status == "finished"]
    defined = [score for score in scores if score is not None]
    if len(defined) < len(setting.runs):
        return None
    return mean_and_std(defined)[0]


def best_first(settings: Sequence[Setting], folder: SweepFolder, goal: Goal) -> list[Setting]:
    """A tie is broken by val_loss."""

    def rank(setting: Setting) -> tuple[bool, float, float]:
        score, loss = (mean_score(setting, folder, each) for each in (goal, Goal("min", "val_loss")))
        return score is None, goal.signed_score(score or 0.0), math.inf if loss is None else loss

    return sorted(settings, key=rank)


def score_names(settings: Sequence[Setting], folder: SweepFolder) -> list[str]:
    results = [result for setting in settings for result in results_of(setting, folder)]
    return list(dict.fromkeys(name for result in results for name in result.scores))


def write_table(settings: Sequence[Setting], folder: SweepFolder) -> None:
    """A row for each run. It has no times, so that it is the same however the sweep was run."""
    names = score_names(settings, folder)
    text = io.StringIO()
    table = csv.writer(text, lineterminator="\n")
    table.writerow(["folder", "seed", "fold", *settings[0].values, *names, "status"])
    for setting in settings:
        values = [value_text(value) for value in setting.values.values()]
        for run, result in zip(setting.runs, results_of(setting, folder), strict=True):
            place = folder.run_folder(run).relative_to(folder.path).as_posix()
            table.writerow([place, run.seed, run.fold, *values, *map(result.scores.get, names), result.status])
    write_lines(folder.path / "results.csv", [text.getvalue().removesuffix("\n")])


def write_best(best: Setting | None, plan: Plan, folder: SweepFolder) -> None:
    """What an earlier command left is removed if this one has nothing to put in its place."""
    config_file = folder.path / "best.json"
    predictions_file = folder.path / "predictions.jsonl"
    with writing(folder.path):
        if best:
            write_json(config_file, plan.final_config(best))
        else:
            config_file.unlink(missing_ok=True)
        if best and plan.folds:
            write_lines(predictions_file, _held_out_predictions(best, folder))
        else:
            predictions_file.unlink(missing_ok=True)


def _held_out_predictions(setting: Setting, folder: SweepFolder) -> Iterator[str]:
    """For each seed, in the order of the training data."""
    for seed in dict.fromkeys(run.seed for run in setting.runs):
        entries: list[JsonObject] = []
        for run in (run for run in setting.runs if run.seed == seed):
            with (folder.run_folder(run) / HELD_OUT).open("rb") as file:
                entries += map(json.loads, file)
        yield from map(to_json, sorted(entries, key=lambda entry: entry.get("example", 0)))


def warn_if_unfair(settings: Sequence[Setting], folder: SweepFolder) -> None:
    rows_by_fold: dict[int | None, set[str]] = {}
    for setting in settings:
        for run, result in zip(setting.runs, results_of(setting, folder), strict=True):
            if result.validation_rows:
                rows_by_fold.setdefault(run.fold, set()).add(result.validation_rows)
    if any(len(rows) > 1 for rows in rows_by_fold.values()):
        log.warning("The runs were not all validated on the same rows, so some may have had easier ones.")
