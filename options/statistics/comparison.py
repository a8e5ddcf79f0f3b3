"""What compare.py shows. Runs that were tested on the same rows are each set against the first of them."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from base.seen_rows import LEFT_OUT
from options.statistics.calibration import Calibration
from options.statistics.compared_runs import ComparedRun
from options.statistics.curves import MAX_LINES, overlaid_curves
from options.statistics.example_rows import examples
from options.statistics.scores import Scores
from options.statistics.summaries import bootstrap_interval
from utils.config.paths import differences, value_at
from utils.errors import format_names
from utils.files import to_json
from utils.publish.predictions import with_other_columns
from utils.publish.sections import Curves, Table, number_text
from utils.types import Json, JsonObject

MAX_TABLES = 10  # of disagreements


@dataclass
class Pair:
    baseline: ComparedRun
    run: ComparedRun

    @property
    def losses_differ(self) -> bool:
        losses = [run.tested.get("loss", run.config.get("loss")) for run in (self.baseline, self.run)]
        return losses[0] != losses[1]

    @property
    def groups_differ(self) -> bool:
        """If so, their resamples are not paired."""
        return len({run.test_scores.groups for run in (self.baseline, self.run) if run.test_scores}) > 1

    def differences(self) -> Iterator[list[object]]:
        """Both were scored on the same resamples, so what the rows do to both alike cancels out."""
        before, after = self.baseline.test_scores, self.run.test_scores
        assert before and after
        for name, score in after.values.items():
            if score is None or before.values.get(name) is None or name == LEFT_OUT:
                continue
            if self.losses_differ and (name == "loss" or name.endswith("_loss")):
                continue
            old, new = (np.array(scores.resamples.get(name, []), dtype=float) for scores in (before, after))
            count = 0 if self.groups_differ else min(len(old), len(new))
            difference = score - before.values[name]
            interval = bootstrap_interval(difference, new[:count] - old[:count])
            low, high = interval or (None, None)
            yield [self.run.name, self.baseline.name, name, difference, low, high, _verdict(interval)]

    @functools.cached_property
    def disagreements(self) -> list[JsonObject]:
        """In the data's order. Where the prediction is a number, the largest gaps come first."""
        rows = []
        for number, (old, new) in enumerate(zip(self.baseline.predictions(), self.run.predictions(), strict=False), 1):
            if _decision(old.get("prediction")) != _decision(new.get("prediction")):
                shared = {key: value for key, value in old.items() if new.get(key) == value}
                both = {"baseline_prediction": old.get("prediction"), "prediction": new.get("prediction")}
                rows.append({"line": number} | with_other_columns(both, shared, ("line", "run", "baseline")))
        return sorted(rows, key=_gap, reverse=True)


def _gap(row: JsonObject) -> float:
    old, new = row["baseline_prediction"], row["prediction"]
    if isinstance(old, float) and isinstance(new, float):
        return abs(new - old)
    return 0.0


def _verdict(interval: tuple[float, float] | None) -> str:
    if interval is None:
        return "no interval"
    if interval[0] > 0:
        return "higher"
    if interval[1] < 0:
        return "lower"
    return "could be chance"


def _decision(prediction: Json) -> Json:
    """Return the prediction without the confidence of its parts, which always differs a little."""
    if isinstance(prediction, list):
        return list(map(_decision, prediction))
    if isinstance(prediction, dict):
        return {key: _decision(value) for key, value in prediction.items() if not isinstance(value, float)}
    return prediction


class Comparison:
    def __init__(self, runs: Sequence[ComparedRun]) -> None:
        self.runs = runs
        by_rows: dict[str, list[ComparedRun]] = {}
        for run in runs:
            if run.test_scores and run.test_scores.rows:
                by_rows.setdefault(run.test_scores.rows, []).append(run)
        self.groups = list(by_rows.values())
        self.pairs = [Pair(first, run) for first, *others in self.groups for run in others]
        self.notices = list(self._notices())

    def _notices(self) -> Iterator[str]:
        if len(self.groups) > 1:
            groups = "; ".join(format_names(run.name for run in group) for group in self.groups[:8])
            yield f"These were not tested on the same rows, so their test scores cannot be compared: {groups}."
        trained = [run for run in self.runs if any(run.data)]
        if others := [run.name for run in trained if run.data != trained[0].data]:
            yield f"The training or validation files of {format_names(others)} differ from those of {trained[0].name}."
        if untested := [run.name for run in self.runs if not run.test_scores or not run.test_scores.rows]:
            yield f"For paired differences, first run test.py on {format_names(untested)}."
        if others := [pair.run.name for pair in self.pairs if pair.losses_differ]:
            yield f"The loss is not compared for {format_names(others)}, as the baseline has another loss function."
        if others := [pair.run.name for pair in self.pairs if pair.groups_differ]:
            yield f"For intervals, test {format_names(others)} and the baseline with one data_loader.args.group_column."
        for run in self.runs:
            if run.tested and run.step not in (None, run.tested.get("step")):
                yield f"{run.name} was tested at step {run.tested.get('step')}, and its best is step {run.step}."

    def tables(self) -> list[Table]:
        tables = [self._settings(), self._validation_scores(), self._test_scores(), self._differences()]
        return [table for table in tables if table.rows]

    def _settings(self) -> Table:
        settings = [_settings_of(run) for run in self.runs]
        if not all(run.config for run in self.runs):  # of a test alone, only some are known
            settings = [_tested_settings(run) for run in self.runs]
        paths = dict.fromkeys(path for other in settings for path in differences(settings[0], other))
        paths.pop("trainer.save_dir", None)
        if not paths:
            return Table("Settings that differ", ["none"], [[""]])
        rows = []
        for run, own in zip(self.runs, settings, strict=True):
            values = [value_at(own, path) for path in paths]
            rows.append([run.name, *(value if isinstance(value, str) else to_json(value) for value in values)])
        if all(run.name == run.folder_name for run in self.runs):
            return Table("Settings that differ", ["run", *paths], rows)
        rows = [[*row, run.folder_name] for row, run in zip(rows, self.runs, strict=True)]
        return Table("Settings that differ", ["run", *paths, "folder"], rows)

    def _validation_scores(self) -> Table:
        runs = [run for run in self.runs if run.validation_scores]
        names = list(dict.fromkeys(name for run in runs for name in run.validation_scores))
        rows = [[run.name, run.step, *map(run.validation_scores.get, names)] for run in runs]
        return Table("Validation scores of the best checkpoint", ["run", "step", *names], rows)

    def _test_scores(self) -> Table:
        tested = [(run, run.test_scores) for run in self.runs if run.test_scores]
        names = list(dict.fromkeys(name for _, scores in tested for name in scores.values))
        rows = []
        for run, scores in tested:
            cells = [_with_interval(scores, name) for name in names]
            rows.append([run.name, run.tested.get("data"), scores.examples or None, *cells])
        return Table("Test scores, with 95% intervals", ["run", "data", "examples", *names], rows)

    def _differences(self) -> Table:
        rows = [row for pair in self.pairs for row in pair.differences()]
        note = "An interval covers the choice of test rows, and not the luck of a seed: for that, use sweep.py --seeds."
        columns = ["run", "minus", "score", "difference", "from", "to", ""]
        return Table("Paired differences, with 95% intervals", columns, rows, note)

    def curves(self) -> list[Curves]:
        trained = ((run.name, run.run_dir) for run in self.runs if run.run_dir)
        return overlaid_curves(dict(itertools.islice(trained, MAX_LINES)))

    def disagreements(self) -> Iterator[JsonObject]:
        for pair in self.pairs:
            yield from ({"run": pair.run.name, "baseline": pair.baseline.name} | row for row in pair.disagreements)

    def disagreement_tables(self) -> list[Table]:
        tables = []
        for pair in self.pairs[:MAX_TABLES]:
            shown = [_flattened(row) for row in pair.disagreements[:50]]
            table = examples(shown)
            table.title = f"Where {pair.run.name} disagrees with {pair.baseline.name}"
            table.note = f"{len(shown)} of {len(pair.disagreements):,}. All are in disagreements.jsonl."
            tables.append(table)
        return tables


def _settings_of(run: ComparedRun) -> JsonObject:
    """Its config, with what test.py changed."""
    settings = run.config | {"fitted": _tested_settings(run)["fitted"]}
    if run.tested and run.config:
        args = (run.config["data_loader"].get("args") or {}) | run.tested.get("data_loader", {})
        settings |= {"model": run.tested.get("model"), "data_loader": run.config["data_loader"] | {"args": args}}
    return settings


def _tested_settings(run: ComparedRun) -> JsonObject:
    settings = {
        "model": run.tested.get("model"),
        "data_loader": {"args": run.tested.get("data_loader")},
        "fitted": None,
    }
    if "calibration" in run.tested:
        settings["fitted"] = str(Calibration(**run.tested["calibration"]))
    return settings


def _with_interval(scores: Scores, name: str) -> str:
    if scores.values.get(name) is None:
        return ""
    text = number_text(scores.values[name])
    if interval := scores.interval(name):
        text += f" ({number_text(interval[0])} to {number_text(interval[1])})"
    return text


def _flattened(row: JsonObject) -> JsonObject:
    """Return the row with predictions that fit in a cell."""
    flat = dict(row)
    for key in ("baseline_prediction", "prediction"):
        if isinstance(row[key], dict | list):
            flat[key] = to_json(_decision(row[key]))
    return flat
