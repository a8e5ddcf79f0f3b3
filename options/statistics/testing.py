"""What this option adds to test.py: intervals, scores by column, and --fit."""

import argparse
from dataclasses import replace
from pathlib import Path

from base.evaluation import Evaluation, Evaluator
from base.inference import Inference, validation_loader
from options.statistics.bootstrap import RESAMPLES, bootstrap, scores_by_value
from options.statistics.calibration import Calibration, save_calibration
from options.statistics.curves import training_curves
from options.statistics.evaluation import RescoringEvaluator
from options.statistics.fitting import calibration_path, fit_and_calibrate
from options.statistics.rescoring import Rescorer
from options.statistics.scores import Scores
from options.statistics.terminal import as_text
from options.statistics.tested_rows import check_columns, column_values, rows_digest
from utils.config.lookup import Modules
from utils.errors import UserError
from utils.hardware.processes import is_main, run_on_rank_zero
from utils.log import log
from utils.publish.sections import Section
from utils.run.resume import CheckpointSource


class Statistics:
    """Runs test.py's evaluation. It reads its flags --by, --fit and --resamples."""

    scores: Scores  # on the main process, after `evaluate`

    def __init__(self, args: argparse.Namespace) -> None:
        self.by: list[str] = args.by or []
        self.fit: list[str] = args.fit or []
        self.resamples: int = RESAMPLES if args.resamples is None else args.resamples

        if self.resamples and self.resamples < 100:
            raise UserError("--resamples takes 100 or more, or 0 for no intervals.")
        if self.fit and not args.resume:
            raise UserError("--fit needs a checkpoint: give -r.")
        if self.fit != ["none"] and not set(self.fit) <= {"temperature", "thresholds"}:
            raise UserError("--fit takes temperature, thresholds or both, or else none alone.")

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

    def write(
        self, folder: Path, source: CheckpointSource, sections: list[Section]
    ) -> tuple[dict[str, tuple[float, float]], list[Section]]:
        """Write intervals.json and resamples.json. Return the intervals, and the report's sections with more added."""
        self.scores.write(folder)
        curves = training_curves(source.run_dir.path) if source.run_dir else []
        return self.scores.intervals(), [*curves, *sections, *self.scores.column_tables()]
