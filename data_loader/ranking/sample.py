"""sample://clicks: simulated searches in a made-up clothes shop."""

import itertools
from pathlib import Path

from data_loader.ranking.logs import Result
from data_loader.ranking.propensities import write_propensities
from data_loader.ranking.simulation import ClickSimulator, write_results
from utils.seeding import generator

COLOURS = ["red", "green", "blue", "black"]
ITEMS = ["scarf", "coat", "hat", "shirt", "jumper"]
FABRICS = ["wool", "cotton", "linen", "silk", "fleece", "denim"]
STOCK = ["sold out", "in stock"]


def shop_judgments() -> list[list[Result]]:
    """Ten products a query. The right item earns two grades, and the right colour and being in stock one each."""
    rng, judged = generator("shop"), []
    for number, (colour, item) in enumerate(itertools.product(COLOURS, ITEMS), 1):
        products: dict[tuple[str, str], int] = {}
        while len(products) < 10:
            its_colour = colour if rng.random() < 0.3 else rng.choice(COLOURS)
            its_item = item if rng.random() < 0.4 else rng.choice(ITEMS)
            stock = int(rng.integers(2))
            texts = f"{its_colour} {its_item}", f"{rng.choice(FABRICS)} and {STOCK[stock]}"
            products[texts] = 2 * (its_item == item) + (its_colour == colour) + stock
        query = f"{colour} {item}"
        judged.append(
            [Result("", 0, str(number), query, *texts, grade=int(grade)) for texts, grade in products.items()]
        )
    return judged


def sample_clicks(folder: Path) -> None:
    """The splits are different showings of the same queries."""
    judged, simulator = shop_judgments(), ClickSimulator()
    write_results(folder / "judgments.csv", itertools.chain(*judged), [*Result._fields[2:6], "grade"])
    write_propensities(folder / "propensities.csv", simulator.propensities())
    for split, showings in {"train": range(300), "valid": range(300, 320), "test": range(320, 340)}.items():
        write_results(folder / f"{split}.csv", simulator.simulate(judged, showings))
