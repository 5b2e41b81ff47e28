"""`kl` against exact arithmetic, on logits that are masked in each of the ways that models mask them."""

from collections import Counter
from decimal import Context, Decimal, localcontext

import ml_dtypes
import numpy as np
import pytest

import tensorql as tql
from tensorql.core.boxes import BLOCK

BF16 = ml_dtypes.bfloat16
PAIRS = [(np.float32, np.float32), (np.float32, BF16), (np.float16, np.float32), (np.float64, np.float64)]
kernels = pytest.mark.parametrize("kernel", ["numpy", "compiled"])


def log_softmax(logits, counts):
    below = [Context(prec=400).subtract(Decimal(x), Decimal(max(logits))) for x in logits]
    log_mass = sum(x.exp() * count for x, count in zip(below, counts) if x > -2000).ln()
    return [x - log_mass for x in below]


def exact_kl(ref, act):
    """Over the positions at which both sides are finite."""
    rows = []
    with localcontext(prec=90):
        for r, a in zip(ref.astype(float), act.astype(float)):
            finite = np.isfinite(r) & np.isfinite(a)
            if pairs := Counter(zip(r[finite].tolist(), a[finite].tolist())):
                log_p, log_q = (log_softmax(side, pairs.values()) for side in zip(*pairs))
                terms = zip(log_p, log_q, pairs.values())
                rows.append(sum(p.exp() * (p - q) * count for p, q, count in terms if p > -2000))
        return float(sum(rows) / len(rows))


def masked_logits(random, dtypes, shape):
    ref = random.normal(0, random.choice([0.1, 3, 20]), shape)
    act = ref + random.choice([0, 100]) + random.choice([0, 1e-7, 1e-3, 1]) * random.normal(size=shape)
    where, minus_inf = random.random(shape) < 0.3, random.random(shape) < random.choice([0, 0.2])
    minus_inf[:, 0] = False
    sides = []
    for values, dtype in zip((ref, act), dtypes):
        limits = ml_dtypes.finfo(dtype)
        fills = [max(-1e9, float(limits.min)), float(limits.min), -1e4, float(limits.max)]
        places = [where, where, random.random(shape) < 0.3, np.arange(shape[0])[:, None] == 0, False]
        filled = np.where(places[random.integers(5)], random.choice(fills, p=[0.4, 0.4, 0.1, 0.1]), values)
        sides.append(np.where(minus_inf, -np.inf, filled).astype(dtype))
    return sides


def assert_exact(pairs, kernel):
    refs, acts = map(list, zip(*pairs))
    *_, result = tql.connect().execute(f"set kernel = {kernel}; diff $r $a select kl", r=refs, a=acts)
    wanted = [exact_kl(*pair) for pair in pairs]
    assert [row["kl"] for row in result] == pytest.approx(wanted, rel=1e-9, abs=1e-35)


@kernels
@pytest.mark.parametrize("dtypes", PAIRS, ids=lambda pair: "-".join(np.dtype(d).name for d in pair))
def test_masked_logits(dtypes, kernel):
    random = np.random.default_rng(0)
    assert_exact([masked_logits(random, dtypes, (2, size)) for size in [2, 5, 19] * 12], kernel)


@pytest.mark.heavy
@kernels
@pytest.mark.parametrize("dtypes", [PAIRS[1], PAIRS[3]], ids=["narrow", "float64"])
def test_rows_longer_than_a_block(dtypes, kernel):
    random = np.random.default_rng(1)
    picks = np.sort(random.integers(0, 6, BLOCK + 50_000))  # Sorted, so that whole blocks are masked.
    pairs = [[side[:, picks] for side in masked_logits(random, dtypes, (2, 6))] for _ in range(3)]
    assert_exact(pairs, kernel)


@kernels
def test_one_logit_above_a_flat_row(kernel):
    ref, act = np.zeros((2, 1, BLOCK), np.float32)
    act[0, 7] = 0.14
    assert_exact([(ref, act)], kernel)


@kernels
def test_a_row_masked_by_mistake_fails_a_gate_and_another_filler_does_not(kernel):
    ref, lowest = np.random.default_rng(0).normal(0, 3, (4, 50)).astype(np.float32), np.finfo("f4").min
    row, columns = np.arange(4)[:, None] == 0, np.arange(50) < 5
    db = tql.connect()
    db.execute(f"set kernel = {kernel}")
    gate = "diff $r $a expect kl < 1e-30"
    assert not db.query(gate, r=ref, a=np.where(row, lowest, ref)).passed
    assert db.query(gate, r=np.where(columns, lowest, ref), a=np.where(columns, -1e9, ref)).passed
