"""`why` names a temperature on one side, states only what the tokens support, and names nothing else so."""

import numpy as np
import pytest
from support.sampling import log_softmax, made_up_logits, noisy, sampled, stated_temperatures, truncated

import tensorql as tql


def distributions(random, temperature, noise=0.03, **sizes):
    logits = made_up_logits(random, **sizes)
    return log_softmax(noisy(random, logits)), log_softmax(noisy(random, logits, noise) / temperature)


def tokens(temperature, seed=0, source=0, **options):
    random = np.random.default_rng(seed)
    sides = distributions(random, temperature, **options)
    return sampled(random, sides[source], *sides)


def assert_holds(row, temperature):
    low, high = stated_temperatures(row, "actual")
    assert low <= temperature <= high
    assert (low - 1) * (high - 1) > 0
    assert high < 1.7 * low
    assert row["detail"].startswith(f"the {'actual' if temperature < 1 else 'reference'} is sharper")
    assert (row["exception"], row["fix"]) == (True, None)


@pytest.mark.parametrize("source", [0, 1])
@pytest.mark.parametrize("temperature", [0.5, 0.6, 0.8, 1.2, 1.5])
def test_sampled_tokens_bound_the_temperature(temperature, source):
    [row] = tql.why(*tokens(temperature, source=source)).rows
    assert_holds(row, temperature)


@pytest.mark.parametrize("temperature", [0.5, 0.6, 0.9, 1.25])
def test_whole_rows_give_the_temperature(temperature):
    ref, act = (side.reshape(4, 8, 200) for side in distributions(np.random.default_rng(0), 1, n_tokens=32))
    ref[..., :3] = act[..., :3] = -np.inf
    [row] = tql.why(log_softmax(ref), log_softmax(act / temperature)).rows
    assert stated_temperatures(row, "actual") == (temperature, temperature)
    assert "whole rows" in row["detail"]


@pytest.mark.parametrize("align", [False, True])
def test_it_is_no_convention_even_in_every_tensor(align):
    pairs = {f"batch.{seed}": np.reshape(tokens(0.6, seed), (2, 4, -1)) for seed in range(3)}
    ref, act = ({name: pair[side] for name, pair in pairs.items()} for side in (0, 1))
    result = tql.why(ref, act, expect="not exception", align=align)
    assert result.passed is False
    assert result.summary["causes"] == {"temperature": 3}
    assert not result.summary["fix"]
    assert not result.summary["view"]
    assert tql.diff(ref, act, align=align, expect="rel_l2 < 0.1").passed is False


@pytest.mark.parametrize("padding", [np.nan, 7.0, -3.0])
def test_a_mask_leaves_out_the_padding(padding):
    ref, act = np.reshape(tokens(0.7), (2, 8, 128))
    mask = np.arange(128) >= np.arange(8, 72, 8)[:, None]
    sides = (
        {"mask": mask, "x": np.where(mask, side, padding * sign)} for side, sign in ((ref, 1), (act, -1))
    )
    [row] = tql.why(*sides, mask="mask").rows
    assert_holds(row, 0.7)
    assert f"{mask.sum()} tokens" in row["detail"]


def test_short_sequences_are_judged_together_and_a_broken_one_alone():
    cuts = np.cumsum(np.random.default_rng(0).integers(1, 30, 50))
    ref, act = (np.split(side, cuts) for side in tokens(0.6))
    act[3][0] = np.nan
    rows = {row["name"]: row for row in tql.why(ref, act).rows}
    broken = rows.pop("3")
    assert (broken["status"], broken["cause"] == "temperature") == ("nonfinite", False)
    assert len(rows) == 50
    for row in rows.values():
        assert_holds(row, 0.6)


def test_a_neighbour_that_has_only_noise_is_told_apart():
    ref, act = ({"old": hot, "new": sound} for hot, sound in zip(tokens(0.6), tokens(1, seed=1)))
    assert {row["name"]: row["cause"] == "temperature" for row in tql.why(ref, act).rows} == {
        "old": True,
        "new": False,
    }


def test_a_large_tensor_is_sampled():
    ref, act = (np.tile(side, (300, 1)) for side in tokens(0.6))
    [row] = tql.why(ref, act).rows
    assert_holds(row, 0.6)
    assert "65,536 tokens" in row["detail"]


def other_faults(random):
    ref, act = distributions(random, 1)
    ours, theirs = sampled(random, ref, ref, act)
    yield "rounding", ours, theirs
    yield "shift", ours, np.roll(theirs, 1)
    for size in (0.2, 1, 3):
        sides = distributions(random, 1, noise=size)
        yield "stale weights", *sampled(random, sides[0], *sides)
        yield "stale rows", *sides
    for kept in (truncated(act, top_k=5), truncated(act, top_p=0.9), truncated(act, top_k=1)):
        yield "truncation", *sampled(random, kept, ref, kept)
    for values in (ours, -random.exponential(1, 1024), random.uniform(-5, -0.3, 1024), ref):
        for size in (0, 0.01):
            yield "scale", values, -np.abs(noisy(random, values * 1.6, size))
    values = random.uniform(-5, -0.4, 1024)
    yield "scale and offset", values, noisy(random, 1.5 * values + 0.4, 0.01)


@pytest.mark.parametrize("seed", range(2))
def test_no_other_fault_is_called_a_temperature(seed):
    for fault, ref, act in other_faults(np.random.default_rng(seed)):
        for pair in ((ref, act), (act, ref)):
            [row] = tql.why(*pair).rows
            assert row["cause"] != "temperature", fault


def test_log_probabilities_that_are_scaled_are_still_called_so():
    ref, _ = tokens(1)
    [row] = tql.why(ref, ref / 0.6).rows
    assert row["cause"] == "scaled"
