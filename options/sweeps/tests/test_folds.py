"""Cross-validation folds."""

import numpy as np
import pytest
from sklearn.model_selection import StratifiedGroupKFold

from base import BaseDataLoader
from options.sweeps.folds import assign_folds
from utils.errors import ConfigError


class Labelled:
    def __init__(self, labels, groups=None):
        self.strata = np.array(labels)
        self.group_keys = groups

    def __len__(self):
        return len(self.strata)


def loader(dataset, **options):
    return BaseDataLoader(dataset, 4, **options)


@pytest.mark.parametrize("seed", range(5))
def test_folds_hold_every_row_out_once_with_classes_spread_evenly(seed):
    rng = np.random.default_rng(seed)
    data = Labelled(rng.choice(4, size=rng.integers(20, 200), p=[0.6, 0.3, 0.08, 0.02]))
    count = int(rng.integers(2, 7))
    folds = [loader(data, folds=count, fold=fold, seed=fold) for fold in range(count)]
    assert sorted(np.concatenate([fold.held_out for fold in folds])) == list(range(len(data)))
    for fold in folds:
        assert sorted([*fold.sampler, *fold.held_out]) == list(range(len(data)))
    by_class = np.array([np.bincount(data.strata[fold.held_out], minlength=4) for fold in folds])
    assert np.ptp(by_class, axis=0).max() <= 1
    assert not np.array_equal(loader(data, folds=count, split_seed=1).held_out, folds[0].held_out)


@pytest.mark.parametrize("seed", range(5))
def test_grouped_folds_keep_groups_whole_and_are_about_as_even_as_those_of_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    groups = np.unique(rng.zipf(1.3, 400) % 80 + rng.integers(20, size=400), return_inverse=True)[1]
    classes = (groups + (rng.random(400) < 0.2)) % 3
    fold_of_row = assign_folds(groups, classes, 4, rng)
    assert all(len(set(fold_of_row[groups == group])) == 1 for group in set(groups))

    def unevenness(folds):
        return np.std([np.bincount(classes[rows], minlength=3) for rows in folds], axis=0).mean()

    theirs = [rows for _, rows in StratifiedGroupKFold(4).split(classes, classes, groups)]
    assert unevenness([np.flatnonzero(fold_of_row == fold) for fold in range(4)]) <= unevenness(theirs) + 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fold": 1}, "needs data_loader.args.folds"),
        ({"folds": 1}, "2 or more"),
        ({"folds": 3, "fold": 3}, "from 0 to 2"),
        ({"folds": 9}, "cannot fill 9 folds"),
    ],
)
def test_impossible_folds_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        loader(Labelled([0, 1] * 4), **options)
