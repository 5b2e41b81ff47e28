"""The default tolerance shrinks with a small tensor, and never accepts what torch.testing's refuses."""

import ml_dtypes
import numpy as np
import pytest

import tensorql as tql
from tensorql.core.boxes import BLOCK

NORMAL = np.random.default_rng(0).standard_normal(20_000).astype(np.float32)
kernels = pytest.mark.parametrize("kernel", ["numpy", "compiled"])


def statuses(pairs, kernel="numpy", clauses=""):
    ref, act = ({name: pair[side] for name, pair in pairs.items()} for side in (0, 1))
    *_, result = tql.connect().execute(f"set kernel = {kernel}; diff $r $a {clauses}", r=ref, a=act)
    return {row["name"]: row["status"] for row in result}


def changed(values, where, to):
    values = values.copy()
    values[where] = to
    return values


@kernels
def test_errors_in_small_tensors_differ(kernel):
    pairs = {f"1% at {size}": (NORMAL * size, NORMAL * size * 1.01) for size in (1e-4, 3e-5, 1e-12, 1e-30)}
    for large in (1e-3, 0.1, 1):
        ref = changed(NORMAL * 1e-6, 7, large)
        pairs[f"zeroed beside {large}"] = ref, changed(ref * 0, 7, large)
    many = np.full(3 * BLOCK, 2e-6, np.float32)
    pairs["one of many"] = many, changed(many, BLOCK + 5000, 0)
    pairs["from nothing"] = NORMAL * 0, NORMAL * 1e-9
    assert statuses(pairs, kernel) == dict.fromkeys(pairs, "differs")


@kernels
def test_noise_in_small_tensors_is_close(kernel):
    noise = np.roll(NORMAL, 1) * 2e-4
    pairs = {f"at {size}": (NORMAL * size, (NORMAL + noise) * size) for size in (1e-3, 1e-6, 1e-30)}
    heavy_tail = NORMAL**8 * 1e-12
    pairs["heavy tail"] = heavy_tail, heavy_tail * (1 + noise)
    late_peak = changed(NORMAL * 1e-6, -1, 1)
    pairs["late peak"] = late_peak, changed(late_peak, -1, 1 + 1e-6)
    pairs["flushed"] = NORMAL * 1e-39, NORMAL * 0
    assert statuses(pairs, kernel) == dict.fromkeys(pairs, "close")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_a_cast_is_close_at_every_size(dtype):
    values = {str(power): NORMAL[:500].astype(float) * 0.1**power for power in range(1, 50)}
    pairs = {name: (ref, ref.astype(dtype)) for name, ref in values.items()}
    assert set(statuses(pairs).values()) == {"close"}


def test_an_error_of_several_subnormal_steps_differs():
    ref = NORMAL * 3e-5
    assert statuses({"w": (ref, (ref * 1.01).astype(np.float16))}) == {"w": "differs"}


def test_it_is_never_looser_than_numpys_test_and_the_same_at_ordinary_sizes():
    random = np.random.default_rng(1)
    pairs = {}
    for number in range(300):
        ref = NORMAL[:50] * 10 ** random.uniform(-8, 2)
        pairs[str(number)] = ref, ref + NORMAL[50:100] * 10 ** random.uniform(-8, -4)
    for name, status in statuses(pairs).items():
        ref, act = (side.astype(float) for side in pairs[name])
        within = np.allclose(act, ref, rtol=1.3e-6, atol=1e-5)
        if not within or np.abs(ref).mean() > 1 / 256:
            assert (status != "differs") == within


def test_a_given_tolerance_is_used_as_it_is():
    assert statuses({"w": (NORMAL * 1e-6, NORMAL * 0)}, clauses="with atol = 1e-5") == {"w": "close"}


@pytest.mark.parametrize(("shared", "status"), [(1e-9, "differs"), (1e-3, "close")])
def test_blocks_that_are_skipped_by_digest_count_towards_the_size(shared, status):
    ref = changed(np.full(2 * BLOCK, 1e-9, np.float32), slice(BLOCK), shared)
    db = tql.connect()
    db.ingest({"w": ref}, "ref")
    db.ingest({"w": changed(ref, slice(BLOCK, None), 0)}, "act")
    for shortcuts in ("true", "false"):
        *_, result = db.execute(f"set shortcuts = {shortcuts}; diff ref act expect false")
        assert result.rows[0]["status"] == status


def test_a_group_has_the_status_of_its_worst_member():
    ref = {"large": NORMAL, "small": NORMAL * 1e-9}
    act = {"large": NORMAL, "small": NORMAL * 0}
    (row,) = tql.connect().query("diff $r $a group by ()", r=ref, a=act)
    assert row["status"] == "differs"
