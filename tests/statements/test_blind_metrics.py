"""A metric is unknown in a row with an error that it cannot see, and known in a sound one."""

import ml_dtypes
import numpy as np
import pytest

import tensorql as tql
from tensorql.compat.mindspore import watchpoint_records
from tensorql.core.boxes import BLOCK

W = np.arange(1, 9, dtype=np.float32)
LOGITS = np.random.default_rng(0).normal(0, 3, (6, 40)).astype(np.float32)
PROBABILITIES = np.exp(LOGITS) / np.exp(LOGITS).sum(-1, keepdims=True)
LOG_PROBABILITIES = np.log(PROBABILITIES)
UP_AND_DOWN = np.float32([[1], [-1]] * 3)
kernels = pytest.mark.parametrize("kernel", ["numpy", "compiled"])


def query(text, ref, act=None, kernel="numpy"):
    return tql.connect().execute(f"set kernel = {kernel}; {text}", r=ref, a=act)[-1]


@pytest.mark.parametrize(
    ("metric", "test", "ref", "act"),
    [
        ("max_rel", "< 1e-3", W - 1, np.maximum(W - 1, 0.5)),
        ("rel_err", "< 1e-3", W * 0, W * 1e-5),
        ("update_ratio", "< 0.01", W * 1e-13, W * 3e-13),
        ("n_mismatch", "= 0", W * 1e-8, W * 0),
        ("mismatch_pct", "< 20", W * 1e-8, np.append(W[:7] * 0, 1).astype(np.float32)),
        ("pearson", "> 0.9", W, W * 0),
        ("top1", "= 1", W[:, None], -W[:, None]),
        ("kl", "< 1e-3", W / W.sum() / 2, W * 0),
        ("top1", "= 1", W + 0j, W * 1j),
        ("kl", "< 1e-6", W[:, None], -W[:, None]),
        ("kl", "< 1e-3", LOG_PROBABILITIES, LOG_PROBABILITIES + 2),
        ("kl", "< 1e-3", LOG_PROBABILITIES, LOG_PROBABILITIES + UP_AND_DOWN / 4),
        ("kl", "< 0.1", PROBABILITIES, PROBABILITIES[::-1]),
    ],
)
def test_the_value_is_unknown_and_the_failure_names_a_metric_that_sees(metric, test, ref, act):
    result = query(f"diff $r $a expect {metric} {test}", ref, act)
    assert result.passed is False and result.rows[0][metric] is None
    remedy = str(result).rpartition(f"{metric} does not see")[2].partition("; ")[2].split()[0]
    assert query(f"diff $r $a expect {remedy} > 0", ref, act).passed
    assert query(f"diff $r $a expect not {metric} {test}", ref, act).passed is False
    assert len(query(f"diff $r $a having not {metric} {test}", ref, act).rows) == 1
    assert query(f"diff $r $a expect {metric} {test}", ref, ref).passed


@pytest.mark.parametrize(
    "statement",
    [
        "diff $r $a group by () expect max_rel < 1",
        "diff $r $a group by () expect max(max_rel) < 1",
        "diff $r $a per axis 0 expect max_rel < 1",
        "diff $r $a select max_rel as m expect m < 1",
        "from (diff $r $a select name, max_rel as m) expect m < 1",
    ],
)
def test_it_stays_unknown_through_groups_and_results(statement):
    result = query(statement, {"b": W * 0, "w": W}, {"b": W, "w": W})
    assert result.passed is False and "max_abs does" in str(result)


@kernels
def test_another_test_can_stand_in_where_one_is_blind(kernel):
    ref = np.append(np.ones(BLOCK, np.float32), np.float32(0))
    gate = "diff $r $a expect max_rel < 1e-5 or max_abs < 1e-6"
    assert query(gate, ref, np.maximum(ref, 1e-7), kernel).passed
    assert query(gate, ref, np.maximum(ref, 1e-3), kernel).passed is False


@kernels
def test_a_count_is_known_unless_it_lets_too_much_through(kernel):
    small = LOGITS * 1e-7
    spiked = np.where(small == small.max(), 1, small)
    ref = {"all": small, "one": small}
    act = {"all": spiked * 2, "one": spiked}
    rows = query("diff $r $a select n_mismatch", ref, act, kernel).rows
    assert [row["n_mismatch"] for row in rows] == [None, 1]


@kernels
def test_kl_tells_a_shift_of_logits_and_rounding_from_a_shift_of_log_probabilities(kernel):
    def rounded(values):
        return values.astype(ml_dtypes.bfloat16).astype(np.float32)

    long_row = np.tile(LOG_PROBABILITIES[0], BLOCK // 30)
    pairs = {
        "shifted logits": (LOGITS, LOGITS - 100),
        "normalised logits": (LOGITS, LOG_PROBABILITIES),
        "rounded": (LOG_PROBABILITIES, rounded(LOG_PROBABILITIES)),
        "negative logits": (LOGITS - 100, rounded(LOGITS - 100 + UP_AND_DOWN)),
        "wrong": (LOG_PROBABILITIES, LOG_PROBABILITIES - 0.5),
        "wrong and long": (long_row, long_row - 0.5),
    }
    ref, act = ({name: pair[side] for name, pair in pairs.items()} for side in (0, 1))
    failed = query("diff $r $a expect kl < 0.05", ref, act, kernel).rows
    assert [row["name"] for row in failed] == ["wrong", "wrong and long"]


@pytest.mark.parametrize(("metric", "act"), [("cosine", W * 100), ("pearson", W + 100)])
def test_a_similarity_ignores_scale_and_says_so(metric, act):
    result = tql.diff(W, act, expect=f"{metric} > 0.99")
    assert result.passed and result.warnings[0].startswith(f"{metric} does not see")
    assert not tql.diff(W, W, expect=f"{metric} > 0.99").warnings


def test_an_overflow_fails_a_stats_gate_that_does_not_ask_about_it():
    overflowed = np.append(W, np.inf)
    assert query("stats $r expect n_nan = 0", overflowed).passed is False
    assert query("stats $r expect n_inf <= 1", overflowed).passed
    assert query("stats $r with finite_only = true expect max = 8", overflowed).passed


def test_a_mask_fails_only_statistics_that_leave_it_out():
    mask = np.append(W, -np.inf)
    result = query("stats $r expect zero_pct < 50", mask)
    assert result.passed and "infinities" in result.warnings[0]
    for gate in ("n_neg = 0", "min > 0"):
        result = query(f"stats $r expect {gate}", mask)
        assert result.passed is False and "finite_only" in str(result)


@pytest.mark.parametrize(("condition", "value"), [("has_inf", np.nan), ("has_nan", np.inf)])
def test_a_watch_gate_fails_on_what_its_condition_does_not_look_for(condition, value):
    result = query(f"watch $r for {condition} expect not hit", W * value)
    assert result.passed is False and "general_overflow does" in str(result)
    assert watchpoint_records(result) == []
    assert query(f"watch $r for {condition} expect not hit", W).passed
    assert query("watch $r for has_nan expect not hit", W * -np.inf).passed


def test_a_watchpoint_on_change_is_unknown_where_its_constants_decide():
    for step, factor in enumerate([1, 3.59]):
        np.savez(f"s{step}", moment=W * 1e-12 * factor, frozen=W * 1e-12)

    def watch(condition, gate=""):
        return tql.connect().query(f"watch 's{{step}}.npz' for {condition} where step = 1 {gate}")

    def hits(condition):
        return {row["name"]: row["hit"] for row in watch(condition)}

    assert hits("not_changed") == {"moment": None, "frozen": True}
    assert hits("not_changed(atol = 0)") == {"frozen": True}
    assert hits("not_changed(atol = 1e-8)") == {"moment": True, "frozen": True}
    assert hits("change_too_large") == {"moment": None}
    assert watch("change_too_large", "expect not hit").passed is False
    assert len(watchpoint_records(watch("not_changed"))) == 2
    assert watchpoint_records(watch("change_too_large")) == []
