"""Clicks simulated from graded judgments, under the position-based model."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data_loader.ranking.logs import Result
from utils.config.arguments import Amount, Positive, Share
from utils.files import atomic_write
from utils.seeding import generator


@dataclass
class ClickSimulator:
    """The logging ranker sorts by grade plus noise. Both kinds of noise are standard deviations, in grades."""

    top: Positive = 10  # results shown
    eta: Amount = 1.0  # a position is examined with probability 1 / position ** eta
    click_noise: Share = 0.1  # the chance of a click on an examined document of grade 0
    ranking_noise: Amount = 2.0  # drawn once per document: the ranker's lasting mistakes
    showing_noise: Amount = 1.0  # drawn at each showing; without it, position and relevance cannot be told apart
    seed: int = 0

    def propensities(self) -> dict[int, float]:
        return {position: position**-self.eta for position in range(1, self.top + 1)}

    def simulate(self, judged: Sequence[list[Result]], showings: range) -> Iterator[Result]:
        """Each query once for each number in `showings`. Other numbers give other clicks from the same ranker."""
        best = max(result.grade or 0 for results in judged for result in results)
        examined = np.array(list(self.propensities().values()))
        for results in judged:
            query = results[0].query_id, results[0].query
            grades = np.array([result.grade for result in results])
            attractive = self.click_noise + (1 - self.click_noise) * (2**grades - 1) / max(2**best - 1, 1)
            scores = generator(self.seed, "ranker", *query).normal(grades, self.ranking_noise)
            for showing in showings:
                rng = generator(self.seed, "showing", showing, *query)
                order = np.argsort(-rng.normal(scores, self.showing_noise), kind="stable")[: self.top]
                clicks = rng.random(len(order)) < examined[: len(order)] * attractive[order]
                for position, (index, click) in enumerate(zip(order, clicks, strict=True), 1):
                    yield results[index]._replace(query_id=f"{query[0]}#{showing}", position=position, click=int(click))


def write_results(path: Path, results: Iterable[Result], fields: Sequence[str] = Result._fields[2:]) -> None:
    """As CSV, with the columns that the loader looks for by default."""
    with atomic_write(path) as file:
        text = io.TextIOWrapper(file, "utf-8", newline="")
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(fields)
        writer.writerows([getattr(result, field) for field in fields] for result in results)
        text.detach()
