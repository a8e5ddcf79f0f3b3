"""Nested training sets, for learning curves."""

import itertools

import numpy as np
import pytest

from base import BaseDataLoader


class Labelled:
    def __init__(self, labels, groups=None):
        self.strata = np.array(labels)
        self.group_keys = groups

    def __len__(self):
        return len(self.strata)


def loader(dataset, **options):
    return BaseDataLoader(dataset, 4, **options)


def test_smaller_training_sets_lie_within_larger_ones_and_the_held_out_rows_stay():
    data = Labelled([0] * 150 + [1] * 45 + [2] * 5)
    sizes = [3, 20, 0.5, 100, 1.0]
    loaders = [loader(data, validation_split=0.2, train_size=size, seed=seed) for seed, size in enumerate(sizes)]
    assert [each.n_samples for each in loaders] == [3, 20, 80, 100, 160]
    for smaller, larger in itertools.pairwise(loaders):
        assert set(smaller.sampler) < set(larger.sampler)
        assert np.array_equal(smaller.held_out, larger.held_out)
    assert sorted(data.strata[loaders[0].sampler]) == [0, 1, 2]
    assert np.bincount(data.strata[loaders[2].sampler]) == pytest.approx([60, 18, 2], abs=1.5)
