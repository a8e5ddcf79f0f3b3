"""Clicks simulated from graded judgments, under the position-based model."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import NonNegativeFloat, PositiveInt

from recipes.ranking.logs import FILE_FIELDS, Result
from utils.files import atomic_write
from utils.seeding import generator
from utils.validation import Fraction


@dataclass
class ClickSimulator:
    """The logging ranker sorts by grade plus noise. Both kinds of noise are standard deviations, in grades."""

    top: PositiveInt = 10  # results shown
    eta: NonNegativeFloat = 1.0  # a position is examined with probability 1 / position ** eta
    click_noise: Fraction = 0.1  # the probability of a click on an examined document of grade 0
    ranking_noise: NonNegativeFloat = 2.0  # drawn once per document: the ranker's lasting mistakes
    # Drawn at each showing. Without it, position and relevance cannot be told apart.
    showing_noise: NonNegativeFloat = 1.0
    seed: int = 0

    def propensities(self) -> dict[int, float]:
        return {position: position**-self.eta for position in range(1, self.top + 1)}

    def simulate(self, judged: Sequence[list[Result]], showings: range, keep_order: bool = False) -> Iterator[Result]:
        """Each query once for each number in `showings`. Other numbers give other clicks from the same ranker.

        With `keep_order`, the logging ranking is the order of `judged`.
        """
        best_grade = max(result.grade or 0 for results in judged for result in results)
        examination = np.array(list(self.propensities().values()))
        for results in judged:
            query_id = results[0].query_id
            query = results[0].query
            grades = np.array([result.grade for result in results])
            attractiveness = self._attractiveness(grades, best_grade)
            ranker_rng = generator(self.seed, "ranker", query_id, query)
            ranker_scores = ranker_rng.normal(grades, self.ranking_noise)
            if keep_order:
                ranker_scores = -np.arange(len(results), dtype=float)

            for showing in showings:
                rng = generator(self.seed, "showing", showing, query_id, query)
                scores = rng.normal(ranker_scores, self.showing_noise)
                shown = np.argsort(-scores, kind="stable")[: self.top]

                # A document is clicked if its position is examined and it is found attractive.
                click_probabilities = examination[: len(shown)] * attractiveness[shown]
                clicks = rng.random(len(shown)) < click_probabilities

                showing_id = f"{query_id}#{showing}"
                for position, (index, click) in enumerate(zip(shown, clicks, strict=True), 1):
                    yield results[index]._replace(query_id=showing_id, position=position, click=int(click))

    def _attractiveness(self, grades: np.ndarray, best_grade: int) -> np.ndarray:
        """The probability of a click once examined: `click_noise` at grade 0, rising with the gain to 1."""
        gains = 2**grades - 1
        best_gain = max(2**best_grade - 1, 1)
        return self.click_noise + (1 - self.click_noise) * gains / best_gain


def write_results(path: Path, results: Iterable[Result], fields: Sequence[str] = FILE_FIELDS) -> None:
    """As CSV, with the columns that the loader looks for by default."""
    with atomic_write(path) as file:
        text = io.TextIOWrapper(file, "utf-8", newline="")
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(fields)
        for result in results:
            writer.writerow([getattr(result, field) for field in fields])
        text.detach()  # flushes, and leaves the file for atomic_write to close
