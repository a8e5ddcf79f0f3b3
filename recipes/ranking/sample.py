"""sample://searches and sample://clicks: simulated searches in a made-up clothes shop."""

import itertools
from pathlib import Path

import numpy as np

from recipes.ranking.logs import TEXT_FIELDS, Result
from recipes.ranking.propensities import write_propensities
from recipes.ranking.simulation import ClickSimulator, write_results
from utils.seeding import generator

COLOURS = ["red", "green", "blue", "black"]
ITEMS = ["scarf", "coat", "hat", "shirt", "jumper"]
FABRICS = ["wool", "cotton", "linen", "silk", "fleece", "denim"]
STOCK = ["sold out", "in stock"]

_SHOWINGS = {"train": range(300), "valid": range(300, 320), "test": range(320, 340)}


def shop_judgments(colours: list[str] = COLOURS, items: list[str] = ITEMS) -> list[list[Result]]:
    """Ten products a query. The right item earns two grades, and the right colour and being in stock one each."""
    rng = generator("shop")
    judged = []
    for number, (colour, item) in enumerate(itertools.product(colours, items), 1):
        grades: dict[tuple[str, str], int] = {}
        while len(grades) < 10:  # the same product may be drawn twice
            title, abstract, grade = _draw_product(rng, colours, items, colour, item)
            grades[title, abstract] = grade

        query = f"{colour} {item}"
        results = []
        for (title, abstract), grade in grades.items():
            results.append(Result("", 0, str(number), query, title, abstract, grade=grade))
        judged.append(results)
    return judged


def _draw_product(
    rng: np.random.Generator, colours: list[str], items: list[str], wanted_colour: str, wanted_item: str
) -> tuple[str, str, int]:
    """Its title, its abstract, and its grade for a query."""
    colour = _draw_favouring(rng, colours, wanted_colour, 0.3)
    item = _draw_favouring(rng, items, wanted_item, 0.4)
    in_stock = int(rng.integers(2))
    fabric = rng.choice(FABRICS)

    grade = 0
    if item == wanted_item:
        grade += 2
    if colour == wanted_colour:
        grade += 1
    if in_stock:
        grade += 1
    return f"{colour} {item}", f"{fabric} and {STOCK[in_stock]}", grade


def _draw_favouring(rng: np.random.Generator, options: list[str], favourite: str, probability: float) -> str:
    """`favourite` with that probability, and otherwise any of the options."""
    if rng.random() < probability:
        return favourite
    return rng.choice(options)


def sample_searches(folder: Path) -> None:
    """Write a log for each split, with queries of its own, and the true propensities."""
    judged = shop_judgments([*COLOURS, "white", "grey", "pink", "brown"], [*ITEMS, "dress", "skirt", "jacket"])
    judged = [judged[index] for index in generator("searches").permutation(len(judged))]
    simulator = ClickSimulator()
    write_propensities(folder / "propensities.csv", simulator.propensities())
    write_results(folder / "train.csv", simulator.simulate(judged[:44], range(40)))
    write_results(folder / "valid.csv", simulator.simulate(judged[44:54], range(5)))
    write_results(folder / "test.csv", simulator.simulate(judged[54:], range(5)))


def sample_clicks(folder: Path) -> None:
    """Write different showings of the same queries for each split. So score_trained_rows is its default."""
    judged = shop_judgments()
    write_results(folder / "judgments.csv", itertools.chain(*judged), [*TEXT_FIELDS, "grade"])

    simulator = ClickSimulator()
    write_propensities(folder / "propensities.csv", simulator.propensities())
    for split, showings in _SHOWINGS.items():
        write_results(folder / f"{split}.csv", simulator.simulate(judged, showings))
