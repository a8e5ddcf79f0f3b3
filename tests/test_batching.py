"""Seeded properties of the order, the batches and the split."""

import random

import numpy as np
import pytest
import torch
import toys

from base import BaseDataLoader, batching


class Rows(list):
    def __init__(self, count, seed=0):
        super().__init__((index, 0) for index in range(count))
        self.lengths = np.random.default_rng(seed).integers(1, 40, count)


@pytest.mark.parametrize("seed", range(25))
def test_an_epoch_has_each_example_once_within_the_limits(seed):
    rng = random.Random(seed)
    rows, size, tokens = Rows(rng.randint(1, 400), seed), rng.randint(1, 9), rng.choice([None, 30, 100])
    options = {"max_tokens": tokens, "group_by_length": bool(tokens or seed % 2), "seed": seed}
    loader = BaseDataLoader(rows, size, shuffle=seed % 3 > 0, **options)
    for epoch in (1, 2, 3):
        batches = list(loader.plan(epoch))
        assert sorted(np.concatenate(batches)) == list(range(len(rows)))
        assert len(batches) == len(loader)
        for batch in batches:
            assert 0 < len(batch) <= size
            assert not tokens or len(batch) == 1 or len(batch) * rows.lengths[batch].max() <= tokens
            shares = batching.shard_batch(batch, rows.lengths, rng.randint(1, 4), 2, 50)
            pieces = [piece for share in shares for piece in share]
            assert sorted(np.concatenate(pieces)) == sorted(batch)
            assert all(len(piece) == 1 or (len(piece) == 2 and rows.lengths[piece].max() <= 25) for piece in pieces)


def test_order_depends_on_the_seed_and_the_epoch_alone():
    def order(seed, epoch):
        torch.rand(3), np.random.rand(), random.random()
        return np.concatenate(list(BaseDataLoader(Rows(100), 8, seed=seed).plan(epoch))).tolist()

    assert order(1, 1) == order(1, 1)
    assert len({tuple(order(*place)) for place in [(1, 1), (1, 2), (2, 1), (2, 2)]}) == 4


def test_an_example_is_drawn_afresh_each_epoch_but_not_in_evaluation():
    def draws(loader, epoch):
        batches = [batch for step in loader.steps(epoch) for batch in step]
        return {i: row.tolist() for batch in batches for i, row in zip(batch.indices, batch.data, strict=True)}

    loader, other = (BaseDataLoader(toys.Points(20, 0, 1.0), size, seed=1) for size in (4, 7))
    assert draws(loader, 1) == draws(other, 1)
    assert all(row != draws(loader, 2)[index] for index, row in draws(loader, 1).items())
    assert draws(loader.for_evaluation(), 1) == draws(other.for_evaluation(), 2)


def test_grouping_removes_most_padding():
    rows = Rows(3200)
    padded = [
        sum(len(batch) * rows.lengths[batch].max() for batch in BaseDataLoader(rows, 32, group_by_length=on).plan(1))
        for on in (True, False)
    ]
    assert padded[0] < 1.05 * rows.lengths.sum() < 0.6 * padded[1]


@pytest.mark.parametrize("seed", range(20))
def test_a_stratified_split_gives_each_class_its_share(seed):
    rng = np.random.default_rng(seed)
    sizes = np.array([1, 2, *rng.integers(10, 200, 6)])
    classes = np.repeat(np.arange(8), sizes)
    kept, held = batching.hold_out(len(classes), 0.2, rng, classes)
    assert sorted([*kept, *held]) == list(range(len(classes)))
    assert len(held) == round(0.2 * len(classes))
    assert np.abs(np.bincount(classes[held], minlength=8) - 0.2 * sizes).max() < 1.5
    assert set(classes[kept]) == set(range(8))
