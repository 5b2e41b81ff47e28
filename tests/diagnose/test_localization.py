from itertools import pairwise

import numpy as np
import pytest

from tensorql.aggregations.batch import Batch, Segments, Side
from tensorql.core.dtypes import FLOAT64
from tensorql.diagnose.evidence.localization import MAX_LISTED, Extent, OutlierCriteria, Outliers

SHAPE = (3, 20, 30)


def profile_in_parts(ref, act, rng):
    """Cut at random places, and merged in two rounds as a scan of several tasks would."""
    outliers = Outliers({0: OutlierCriteria(SHAPE, atol=0.01, rtol=0, background=1, limit=2, unit=4)})
    cuts, zero, states = np.unique([0, *rng.integers(ref.size, size=7), ref.size]), np.zeros(1, int), []
    for start, stop in pairwise(cuts):
        sides = (Side(values.reshape(-1)[start:stop], FLOAT64) for values in (ref, act))
        batch = Batch(*sides, Segments(zero, stop - start), zero, zero, np.arange(start, stop).take)
        states.append(outliers.reduce(batch))
    return outliers.profile(outliers.merge([outliers.merge(states[:3]), outliers.merge(states[3:])]), FLOAT64)


@pytest.mark.parametrize("n_outliers", [1, 2, 8, 9, 10, 12, 300])
def test_a_profile_agrees_with_numpy_however_the_pair_is_cut(n_outliers):
    rng = np.random.default_rng(n_outliers)
    ref = rng.standard_normal(SHAPE)
    act = ref + 0.01 * rng.standard_normal(SHAPE)
    act.flat[rng.choice(act.size, n_outliers, replace=False)] += 5
    error = np.abs(act - ref)
    outlier = error > 1

    profile = profile_in_parts(ref, act, rng)

    indices = [np.unique(along).tolist() for along in np.nonzero(outlier)]
    assert profile.extents == [Extent(i[0], i[-1], i if len(i) <= MAX_LISTED else None) for i in indices]
    assert profile.n_outliers == n_outliers
    assert profile.n_other_mismatches == (error > 0.01).sum() - n_outliers
    assert profile.n_too_large == (np.abs(ref[outlier]) > 2).sum()
    assert profile.outlier_error == pytest.approx(np.square(error[outlier] / 4).sum())
    assert profile.other_signal == pytest.approx(np.square(ref[~outlier] / 4).sum())
    assert profile.only_value is None


@pytest.mark.parametrize("value", [0.0, np.inf, np.nan])
def test_a_constant_must_hold_in_every_part(value):
    rng = np.random.default_rng(0)
    ref, act = rng.standard_normal(SHAPE), np.full(SHAPE, value)
    np.testing.assert_equal(profile_in_parts(ref, act, rng).only_value, value)
    act[-1, -1, -1] = 1
    assert profile_in_parts(ref, act, rng).only_value is None
