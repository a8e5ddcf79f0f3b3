"""A sweep's report.html."""

from collections.abc import Sequence

from options.statistics.compared_runs import short_name
from options.statistics.curves import MAX_LINES, overlaid_curves
from options.statistics.summaries import mean_and_std
from options.sweeps.folder import SweepFolder
from options.sweeps.plan import Plan, Setting, value_text
from options.sweeps.summary import best_first, mean_score, results_of, score_names
from utils.publish.report import write_report
from utils.publish.sections import Curves, Section, Table, number_text

Points = list[tuple[float, float]]


class SweepReport:
    def __init__(self, settings: Sequence[Setting], plan: Plan, folder: SweepFolder) -> None:
        self.settings = settings
        self.plan = plan
        self.goal = plan.goal
        self.folder = folder
        self.ranked = best_first(settings, folder, plan.goal)
        self.paths = list(settings[0].values)

    def write(self) -> None:
        sections: list[Section] = [self.table(), *map(self._against, self.paths), *self._curves()]
        if failures := self._failures():
            sections.append(Table("Runs that failed", ["setting", "run", "error"], failures))
        runs = sum(len(setting.runs) for setting in self.settings)
        about = f"{runs} runs of {len(self.settings)} settings, compared by {self.goal.name}, on validation data."
        write_report(self.folder.path / "report.html", f"Sweep of {self.plan.base['name']}", about, {}, sections)

    def table(self, most: int | None = None) -> Table:
        names = score_names(self.settings, self.folder)
        rows = []
        for setting in self.ranked[:most]:
            results = results_of(setting, self.folder)
            cells = [_mean_text([result.scores.get(name) for result in results]) for name in names]
            statuses = [result.status for result in results]
            counts = ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses))
            rows.append([*map(value_text, setting.values.values()), *cells, counts])
        note = "Best first. Each score is the mean ± the standard deviation over seeds and folds."
        return Table("Settings", [*self.paths, *names, "runs"], rows, note)

    def _curves(self) -> list[Curves]:
        shown = self.ranked[:MAX_LINES]
        runs = {short_name(setting.values): self.folder.run_folder(setting.runs[0]) for setting in shown}
        curves = overlaid_curves(runs)
        for chart in curves:
            chart.note = f"The first run of each of the {len(shown)} best settings."
        return curves

    def _against(self, path: str) -> Curves:
        """A line for each choice of the other keys, or where there are too many of those, a point for each setting."""
        values = [setting.values[path] for setting in self.settings]
        texts = list(dict.fromkeys(map(value_text, values)))
        is_numeric = {type(value) for value in values} in ({int}, {float})  # 100 rows and 1.0 of them share no axis

        lines: dict[str, Points] = {}
        single_runs: Points = []
        for setting, value in zip(self.settings, values, strict=True):
            if (score := mean_score(setting, self.folder, self.goal)) is None:
                continue
            x = value if is_numeric else texts.index(value_text(value))
            others = {key: other for key, other in setting.values.items() if key != path}
            lines.setdefault(short_name(others) if others else "mean", []).append((x, score))
            single_runs += [(x, result.scores[self.goal.name] or 0.0) for result in results_of(setting, self.folder)]

        chart = Curves(f"{self.goal.name} against {path}", path, {}, scattered=["settings", "single runs"])
        if len(lines) >= MAX_LINES or all(len(points) == 1 for points in lines.values()):
            chart.series["settings"] = [point for points in lines.values() for point in points]
        else:
            chart.series |= {name: sorted(points) for name, points in lines.items()}
        if len(self.settings[0].runs) > 1 and len(lines) == 1:
            chart.series["single runs"] = single_runs
        if is_numeric:
            chart.log_x = 0 < 10 * min(values) <= max(values)
        else:
            chart.x_names = texts
        return chart

    def _failures(self) -> list[list[str]]:
        rows = []
        for setting in self.settings:
            for run, result in zip(setting.runs, results_of(setting, self.folder), strict=True):
                if result.error:
                    rows.append([str(setting), run.id, result.error])
        return rows


def _mean_text(scores: list[float | None]) -> str:
    defined = [score for score in scores if score is not None]
    if not defined:
        return ""
    mean, std = mean_and_std(defined)
    if std is None:
        return number_text(mean)
    return f"{number_text(mean)} ± {std:.2g}"
