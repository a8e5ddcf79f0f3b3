"""What this option adds to test.py: intervals, baselines, scores by column, and --fit."""

import argparse
import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from base.base_data_loader import held_out_part
from base.evaluation import Evaluation, Evaluator
from base.inference import Inference, seen_keys, validation_loader
from base.seen_rows import LEFT_OUT
from data_loader.data_loaders import TextClassificationLoader
from options.statistics.baselines import Baselines, BaselineScorer, HasBaselines, baseline_table
from options.statistics.bootstrap import MIN_GROUPS, RESAMPLES, bootstrap, scores_by_value
from options.statistics.calibration import Calibration, save_calibration
from options.statistics.checks.trial import try_scoring
from options.statistics.curves import training_curves
from options.statistics.evaluation import RescoringEvaluator
from options.statistics.fitting import calibration_path, fit_and_calibrate
from options.statistics.frozen import FrozenModelCheck
from options.statistics.groups import group_column, groups_of
from options.statistics.rescoring import Rescorer
from options.statistics.scores import Scores
from options.statistics.terminal import as_text
from options.statistics.tested_rows import check_columns, column_values, rows_digest
from options.statistics.thresholds import with_thresholds
from utils.config.lookup import Modules
from utils.errors import UserError, one_line
from utils.files import to_json
from utils.hardware.processes import is_main, run_on_rank_zero
from utils.log import log
from utils.publish.outputs import write_output_lines
from utils.publish.sections import Section, Table
from utils.run.resume import CheckpointSource
from utils.types import JsonObject

_TO_SCORE = "For scores, give test.py other rows with --data, or remove what was fitted with --fit none."


class Statistics:
    """Runs test.py's evaluation. It reads its flags --by, --fit, --resamples and --no-baselines."""

    scores: Scores  # on the main process, after `evaluate`

    def __init__(self, args: argparse.Namespace) -> None:
        self.by: list[str] = args.by or []
        self.fit: list[str] = args.fit or []
        self.resamples: int = RESAMPLES if args.resamples is None else args.resamples
        self.skips_slow_metrics = args.resamples is None
        self.wants_baselines = not args.no_baselines
        self.baselines: Baselines = {}
        self.label_errors: list[JsonObject] = []
        self.tables: list[Table] = []  # of those two

        if self.resamples and self.resamples < 100:
            raise UserError("--resamples takes 100 or more, or 0 for no intervals.")
        if self.fit and not args.resume:
            raise UserError("--fit needs a checkpoint: give -r.")
        if self.fit != ["none"] and not set(self.fit) <= {"temperature", "thresholds"}:
            raise UserError("--fit takes temperature, thresholds or both, or else none alone.")

    def evaluate(self, inference: Inference, evaluator: Evaluator, loaders: Modules, is_validation: bool) -> Evaluation:
        """Fit what --fit asks for, score the data, and work out the intervals and the scores by column."""
        config, loader = inference.config, evaluator.loader
        try_scoring(evaluator)
        if self.by:
            sample = replace(evaluator, loss_fn=None, metrics=(), max_batches=1).run()
            check_columns(self.by, loader, sample, config.config)
        metrics = evaluator.metrics  # without the model's thresholds, for the baselines
        if self.fit:
            self._fit(inference, evaluator, loaders, self.fit)

        if isinstance(calibration := inference.calibration, Calibration):
            # The evaluator itself is changed, as test.py has it predict the rows that are not scored.
            calibration.move_predictions(loader)
            loader = calibration.without_fitted_rows(loader, rows_digest(loader, config.config, is_validation))
            evaluator.loader = loader
            if calibration.thresholds:
                evaluator.metrics = [with_thresholds(metric, calibration.thresholds) for metric in evaluator.metrics]
        if not loader.n_samples:
            if not self.fit:
                raise UserError(f"These are the rows that --fit has used, so they would flatter the model. {_TO_SCORE}")
            log.info(_TO_SCORE)
            self.scores = Scores({LEFT_OUT: loader.rows_left_out}, examples=0, rows="")
            return Evaluation(self.scores.values, predictions=[], examples=[])

        rescorers: dict[str, Rescorer] = {}
        scorer = BaselineScorer(config, replace(evaluator, metrics=metrics))
        if self.by or self.resamples:
            evaluator = RescoringEvaluator(evaluator, every_example=bool(self.by or group_column(config.config)))
            rescorers = evaluator.rescorers
        result = evaluator.run()
        if self.wants_baselines and evaluator.metrics:
            self._find_baselines(scorer, result)
        if not is_main():
            return result

        digest = rows_digest(loader, config.config, is_validation)
        self.scores = scores = Scores(result.scores, loader.n_samples, digest)
        if self.resamples and scores.examples > 1:  # every resample of one example is the same
            self._resample(rescorers, groups_of(loader, result, config.config))
        for column in self.by:
            values = column_values(column, loader, result, config.config)
            scores.by_column[column] = scores_by_value(column, values, rescorers)
        for table in [*scores.column_tables(), *self.tables[:1]]:
            log.info("%s", as_text(table))
        if self.label_errors:
            log.info("The report and label_errors.jsonl list the labels that are most in doubt.")
        return result

    def _find_baselines(self, scorer: BaselineScorer, result: Evaluation) -> None:
        loader = scorer.evaluator.loader
        try:
            if isinstance(loader, HasBaselines):
                self.baselines = loader.baselines(scorer)
            elif isinstance(loader, TextClassificationLoader):
                check = FrozenModelCheck(scorer)
                check.run()
                self.baselines, self.label_errors = check.baselines, check.label_errors
                self.tables += [check.table()] if check.label_errors else []
        except Exception as error:  # the model's own scores are still wanted
            log.info("The baselines could not be scored: %s", one_line(error))
        if any(self.baselines.values()):
            self.tables.insert(0, baseline_table(result.scores, self.baselines, scorer.config.settings.monitor))

    def _resample(self, rescorers: dict[str, Rescorer], groups: np.ndarray | None) -> None:
        scores = self.scores
        if groups is None:
            log.info("There are no intervals: the rows go in groups, and this loader cannot tell an example's.")
            return
        if (count := groups.max() + 1) < scores.examples:
            if count < MIN_GROUPS:
                log.info("There are no intervals, which take %d groups. group_column has %d here.", MIN_GROUPS, count)
                return
            log.info("The intervals resample %d groups (data_loader.args.group_column).", count)
            scores.groups = hashlib.sha256(groups.astype("<i8").tobytes()).hexdigest()
        scores.resamples = bootstrap(scores.values, rescorers, groups, self.resamples, self.skips_slow_metrics)
        log.info("%s", as_text(scores.interval_table()))

    def _fit(self, inference: Inference, evaluator: Evaluator, loaders: Modules, wanted: list[str]) -> None:
        config = inference.config
        calibration = None
        if wanted != ["none"]:
            loader = validation_loader(config, loaders)
            if loader is None:
                raise UserError("--fit needs validation data, and this run has none.")
            loader.score_trained_rows = False  # the model is too sure of those
            loader = held_out_part(loader, seen_keys(config, loaders), "validation")
            loader.micro_limits = evaluator.loader.micro_limits
            calibration = fit_and_calibrate(replace(evaluator, loader=loader), wanted)
            calibration.fitted_on = rows_digest(loader, config.config, is_validation=True)
            if (keys := loader.row_keys()) is not None:
                calibration.fitted_keys = np.unique(keys[loader.sampler]).tolist()

        inference.calibration = calibration
        path = calibration_path(config.source)
        assert path
        run_on_rank_zero(lambda: save_calibration(path, calibration))

    def write(
        self, folder: Path, source: CheckpointSource, sections: list[Section]
    ) -> tuple[dict[str, tuple[float, float]], list[Section]]:
        """Write this option's files. Return the intervals, and the report's sections with more added."""
        self.scores.write(folder)
        if self.wants_baselines:
            write_output_lines(folder / "baselines.json", [to_json(self.baselines, indent=2)])
            write_output_lines(folder / "label_errors.jsonl", map(to_json, self.label_errors))
        curves = training_curves(source.run_dir.path) if source.run_dir else []
        return self.scores.intervals(), [
            *self.tables[:1],
            *curves,
            *sections,
            *self.tables[1:],
            *self.scores.column_tables(),
        ]
