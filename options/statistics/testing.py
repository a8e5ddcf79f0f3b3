"""What this option adds to test.py: intervals, scores by column, and --fit."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from base.evaluation import Evaluation, Evaluator
from base.inference import Inference, calibration_path, validation_loader
from options.statistics.bootstrap import RESAMPLES, bootstrap, scores_by_value
from options.statistics.calibration import Calibration, save_calibration
from options.statistics.evaluation import RescoringEvaluator
from options.statistics.fitting import fit_and_calibrate
from options.statistics.rescoring import Rescorer
from options.statistics.scores import Scores
from options.statistics.terminal import as_text
from options.statistics.tested_rows import check_columns, column_values, rows_digest
from utils.config.lookup import Modules
from utils.errors import UserError
from utils.hardware.processes import is_main, run_on_rank_zero
from utils.log import log
from utils.publish.sections import Section


class Statistics:
    """Runs test.py's evaluation. The arguments are its flags --by, --fit and --resamples."""

    scores: Scores  # on the main process, after `evaluate`

    def __init__(self, by: Sequence[str] = (), fit: list[str] | None = None, resamples: int = RESAMPLES) -> None:
        self.by = by
        self.fit = fit
        self.resamples = resamples

    def evaluate(self, inference: Inference, evaluator: Evaluator, loaders: Modules, is_validation: bool) -> Evaluation:
        """Fit what --fit asks for, score the data, and work out the intervals and the scores by column."""
        config, loader = inference.config, evaluator.loader
        if self.by:
            sample = replace(evaluator, loss_fn=None, metrics=(), max_batches=1).run()
            check_columns(self.by, loader, sample, config.config)
        if self.fit:
            self._fit(inference, evaluator, loaders, self.fit)

        rescorers: dict[str, Rescorer] = {}
        if self.by or self.resamples:
            evaluator = RescoringEvaluator(evaluator, every_example=bool(self.by))
            rescorers = evaluator.rescorers
        result = evaluator.run()
        if not is_main():
            return result

        digest = rows_digest(loader, config.config, is_validation)
        self.scores = scores = Scores(result.scores, loader.n_samples, digest)
        if isinstance(calibration := inference.calibration, Calibration) and calibration.fitted_on == scores.rows:
            log.warning("These are the rows on which %s had been fitted, so the scores flatter the model.", calibration)
        if self.resamples and scores.examples > 1:  # every resample of one example is the same
            scores.resamples = bootstrap(result.scores, rescorers, scores.examples, self.resamples)
            log.info("%s", as_text(scores.interval_table()))
        for column in self.by:
            values = column_values(column, loader, result, config.config)
            scores.by_column[column] = scores_by_value(column, values, rescorers)
        for table in scores.column_tables():
            log.info("%s", as_text(table))
        return result

    def _fit(self, inference: Inference, evaluator: Evaluator, loaders: Modules, wanted: list[str]) -> None:
        config = inference.config
        calibration = None
        if wanted != ["none"]:
            loader = validation_loader(config, loaders)
            if loader is None:
                raise UserError("--fit needs validation data, and this run has none.")
            loader.micro_limits = evaluator.loader.micro_limits
            calibration = fit_and_calibrate(replace(evaluator, loader=loader), wanted)
            calibration.fitted_on = rows_digest(loader, config.config, is_validation=True)

        inference.calibration = calibration
        path = calibration_path(config.source)
        assert path
        run_on_rank_zero(lambda: save_calibration(path, calibration))

    def write(self, folder: Path) -> tuple[dict[str, tuple[float, float]], list[Section]]:
        """Write intervals.json and resamples.json, and return the intervals and the sections for the report."""
        self.scores.write(folder)
        return self.scores.intervals(), list(self.scores.column_tables())
