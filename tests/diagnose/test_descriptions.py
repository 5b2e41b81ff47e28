"""An error that no repair removes is still described, above whatever noise lies on it."""

import numpy as np
import pytest

import tensorql as tql


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def only_row(ref, act, noise=0.0):
    noisy = act + np.float32(noise * np.nanstd(ref)) * normal(*ref.shape, seed=5)
    [row] = tql.why({"w": ref}, {"w": np.where(act == 0, 0, noisy).astype(np.float32)}).rows
    return row


def spoilt(ref, where, value=None):
    act = ref.copy()
    act[where] = normal(*ref.shape, seed=3)[where] if value is None else value
    return act


X = normal(4, 100, 64)


@pytest.mark.parametrize("noise", [0, 0.01, 0.05])
@pytest.mark.parametrize(
    ("where", "value", "words"),
    [
        (np.s_[:, 96:], None, "96:100 of axis 1 (its last 4)"),
        (np.s_[:, 96:], 0, "96:100 of axis 1 (its last 4)"),
        (np.s_[:, 96:], 0, "the actual is zero"),
        (np.s_[:, [0, 1, 98, 99]], None, "the border of axis 1 (its first 2 and last 2)"),
        (np.s_[..., 7::8], None, "position 7 of every 8 along axis 2"),
        (np.s_[2], None, "index 2 of axis 0"),
        (np.s_[:, [3, 40, 41]], None, "indices [3, 40, 41] of axis 1"),
        (np.s_[:, 50:], np.nan, "NaN or inf, all at 50:100 of axis 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_positions(where, value, words, noise):
    row = only_row(X, spoilt(X, where, value), noise)
    assert row["cause"] == "localized" and words in row["detail"], row


def test_an_error_that_grows():
    drift = normal(4, 100, 64, seed=1) * np.linspace(0, 0.2, 100, dtype=np.float32)[:, None]
    assert "grows along axis 1" in only_row(X, X + drift, 0.01)["detail"]


def softmax(x, extra=0):
    return np.exp(x) / (np.exp(x).sum(-1, keepdims=True) + extra)


@pytest.mark.parametrize("noise", [0, 0.002])
@pytest.mark.parametrize(
    ("ref", "act", "words"),
    [
        (softmax(X), softmax(X, 300 * np.abs(X[..., :1])), "times a factor for each row"),
        (X, X + normal(4, 100, 1), "plus an offset for each row"),
        (X, X * np.exp(normal(64)), "times a factor for each index of axis 2"),
        (X, X * np.exp(normal(4, 100, 2)).repeat(32, -1), "times a factor for each block of 32"),
        (
            np.log(softmax(X)),
            np.log(softmax(X / 0.7)) + 9,  # Rows that are normalised have the cause `temperature`.
            "times a factor plus an offset for each row, from 1.4",
        ),
    ],
    ids=["denominator", "offsets", "columns", "group scales", "factors and offsets"],
)
def test_a_factor_or_an_offset_for_each_group(ref, act, words, noise):
    row = only_row(ref, act, noise)
    assert row["cause"] == "channel_scaled" and words in row["detail"], row


@pytest.mark.parametrize("seed", range(8))
def test_noise_has_no_place_and_no_factors(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.choice([3, 16, 64, 96], rng.integers(2, 4)))
    ref = rng.standard_t(3, shape).astype(np.float32)
    row = only_row(ref, ref, 10 ** rng.uniform(-3, -0.5))
    assert row["cause"] == "unknown" and "axis" not in row["detail"] and "factor" not in row["detail"], row


def test_the_counts_of_a_tensor_of_many_tiles_are_those_of_numpy():
    ref = normal(3, 700, 256)
    act = ref.copy()
    act[1, 300:650, 10:200] = 0
    detail = only_row(ref, act)["detail"]
    assert f"{np.count_nonzero(ref != act):,} of {ref.size:,} elements" in detail
    assert "index 1 of axis 0 and 300:650 of axis 1 and 10:200 of axis 2" in detail


def test_pruning_is_zeros_and_not_quantisation():
    detail = only_row(X, np.where(np.abs(X) < 0.5, 0, X))["detail"]
    assert "zero wherever it differs" in detail and "quantisation" not in detail


def test_noise_on_one_large_channel_is_no_factor_for_each_row():
    ref = X * np.where(np.arange(64) == 5, 40, 1).astype(np.float32)
    assert "factor" not in only_row(ref, ref * (1 + normal(*X.shape, seed=2) / 100))["detail"]
