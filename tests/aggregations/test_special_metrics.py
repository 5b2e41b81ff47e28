"""Row metrics, ulps, sketches and digests, against direct computations."""

from decimal import Decimal, getcontext

import ml_dtypes
import numpy as np
import pytest
import xxhash

import tensorql as tql
from tensorql.core.boxes import BLOCK
from tensorql.core.dtypes import DTYPES


def one(columns, ref, act, setup="", clauses=""):
    (row,) = tql.connect().execute(f"{setup}; diff $r $a {clauses} select {columns}", r=ref, a=act)[-1]
    return list(row.values())


def log_softmax(x):
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


@pytest.mark.parametrize("shape", [(5,), (7, 2), (3, 4, 50), (700, 333), (2, 2 * BLOCK + 5)])
@pytest.mark.parametrize("order", "CF")
def test_row_metrics(shape, order):
    random = np.random.default_rng(0)
    r = random.normal(0, 3, shape)
    a = np.asarray(r + random.normal(0, 0.5, shape), order=order)
    p, q = log_softmax(r), log_softmax(a)
    assert one("max_row_rel_l2, kl, top1", r, a) == pytest.approx(
        [
            (np.linalg.norm(a - r, axis=-1) / np.linalg.norm(r, axis=-1)).max(),
            (np.exp(p) * (p - q)).sum(-1).mean(),
            (r.argmax(-1) == a.argmax(-1)).mean(),
        ],
        rel=1e-9,
    )


@pytest.mark.parametrize("noise", [1e-7, 1e-3, 1, 100, 1e4])
def test_kl_keeps_its_digits_for_tiny_and_huge_differences(noise):
    getcontext().prec = 60
    random = np.random.default_rng(0)
    r = random.normal(0, 4, 200)
    a = r + noise * random.normal(size=200)
    x, y = [Decimal(v) for v in r], [Decimal(v) for v in a]
    mass_x, mass_y = sum(v.exp() for v in x), sum(v.exp() for v in y)
    want = sum(u.exp() / mass_x * (u - v) for u, v in zip(x, y)) + (mass_y / mass_x).ln()
    assert one("kl", r, a) == pytest.approx([float(want)], rel=1e-9, abs=0)


def test_logits_masked_with_minus_infinity():
    r, a = np.array([[0, 1, -np.inf]]), np.array([[1, 0, -np.inf]])
    p, q = log_softmax(r[:, :2]), log_softmax(a[:, :2])
    assert one("kl, top1", r, a) == pytest.approx([(np.exp(p) * (p - q)).sum(), 0])


@pytest.mark.parametrize("kernel", ["numpy", "compiled"])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_max_ulp_counts_the_representable_values_between(kernel, dtype):
    width = np.dtype(dtype).itemsize
    with np.errstate(invalid="ignore"):
        every = np.arange(256**width, dtype=f"u{width}").view(dtype).astype(float)
    every = np.unique(every[np.isfinite(every)])
    random = np.random.default_rng(0)
    first = np.append(random.integers(0, len(every), 60), len(every) // 2 + np.arange(-20, 20))
    second = random.permutation(first)
    ref, act = list(every[first].astype(dtype)[:, None]), list(every[second].astype(dtype)[:, None])
    *_, result = tql.connect().execute(f"set kernel = {kernel}; diff $r $a select max_ulp", r=ref, a=act)
    assert [row["max_ulp"] for row in result] == np.abs(first - second).tolist()


@pytest.mark.parametrize("kernel", ["numpy", "compiled"])
def test_max_ulp_of_wide_and_mixed_types(kernel):
    setup, x = f"set kernel = {kernel}", np.random.default_rng(0).normal(size=99).astype(np.float32)
    assert one("max_ulp", x, np.nextafter(np.nextafter(x, 9), 9), setup) == [2]
    assert one("max_ulp", x.astype(float), np.nextafter(x.astype(float), 9), setup) == [1]
    assert one("max_ulp", x, x.astype(ml_dtypes.bfloat16), setup) == [0]
    assert one("max_ulp", np.array([1, 9], np.int8), np.array([4, 9], np.int8), setup) == [3]


@pytest.mark.parametrize("scale", [1e-310, 1e-5, 1, 1e300])
def test_quantiles_are_within_one_percent(scale):
    random = np.random.default_rng(0)
    r = random.standard_t(5, BLOCK + 1000) * scale
    a = r * random.choice([1, 1.5, 0.99], r.shape)
    for q in (0, 0.1, 0.6, 0.999, 1):
        want = [np.quantile(np.abs(a - r), q), np.quantile(r, q)]
        assert one(f"quantile_abs({q}), ref_quantile({q})", r, a) == pytest.approx(want, rel=0.01, abs=0)


def test_digest_is_the_same_in_place_stored_and_transposed_and_sees_block_order():
    x = np.random.default_rng(0).normal(size=(4, BLOCK)).astype(np.float32)
    tensors = {"a": x, "b": np.asfortranarray(x), "c": x[[0, 2, 1, 3]], "d": x[0, :9], "e": x[:0]}
    db = tql.connect()
    db.ingest(tensors, "s")
    a, b, c, d, e = found = [row["digest"] for row in db.query("stats $t select digest", t=tensors)]
    assert found == [row["digest"] for row in db.query("stats s select digest")]
    assert a == b != c
    assert [d, e] == [xxhash.xxh3_128_hexdigest(x[0, :9].tobytes()), xxhash.xxh3_128_hexdigest(b"")]


@pytest.mark.parametrize("dtype", [d for d in DTYPES if not d.native], ids=str)
def test_small_floats_decode_as_ml_dtypes_does(dtype):
    codes = np.arange(1 << dtype.bits, dtype=dtype.storage)
    np.testing.assert_array_equal(dtype.decode(codes), codes.view(dtype.numpy).astype(np.float32))
    limits = ml_dtypes.finfo(dtype.numpy)
    assert (dtype.epsilon, 2.0**dtype.min_exponent) == (float(limits.eps), float(limits.smallest_normal))


@pytest.mark.parametrize("seed", range(6))
def test_the_kernels_of_worst_and_hist_agree_with_numpy_on_ties_edges_and_nan(seed):
    random, sizes = np.random.default_rng(seed), [300_000, 7, 1, 150_001, 513]
    levels = [3, 40, 10**6][seed % 3]
    ref, act = (
        {
            f"t{9 - n}": (random.integers(0, levels, size) / 4).astype(np.float32)
            for n, size in enumerate(sizes)
        }
        for _ in range(2)
    )
    act["t6"][-1] = np.nan if seed > 3 else 0
    ref["same"] = act["same"] = np.full(200_000, 2, np.float32)
    script = """set kernel = $kernel; worst $r $a limit 30;
        hist $r $a with bins=13; hist $a; hist $r $a group by ()"""
    by_kernels, by_numpy = (
        [repr(result.rows) for result in tql.connect().execute(script, kernel=kernel, r=ref, a=act)[1:]]
        for kernel in ("compiled", "numpy")
    )
    assert by_kernels == by_numpy
    counts = [
        row["count"] for row in tql.connect().execute("set kernel = compiled; hist $r", r=ref["t9"])[1].rows
    ]
    assert counts == np.histogram(ref["t9"].astype(float), 20)[0].tolist()
