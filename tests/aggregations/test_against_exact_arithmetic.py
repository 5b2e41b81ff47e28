"""The kernels, numpy, stored statistics and `shortcuts = false` all give the exact answer, to 1e-9."""

import ml_dtypes
import numpy as np
import pytest
from support import exact

import tensorql as tql
from tensorql.core.boxes import BLOCK
from tensorql.core.dtypes import dtype_of


@pytest.fixture(autouse=True)
def _as_users_run_them(monkeypatch):
    """Other tests compile the kernels with bounds checks. These test the code that is released."""
    monkeypatch.delenv("TENSORQL_CHECK_BOUNDS")


BF16, F8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
PAIRS = [
    *(
        (dtype, dtype)
        for dtype in (np.float32, np.float16, BF16, F8, np.float64, np.int64, np.uint64, np.int8, bool)
    ),
    (ml_dtypes.float8_e5m2, F8),
    (np.float32, BF16),
    (np.float16, np.float32),
    (np.float64, np.float32),
    (np.int64, np.uint64),
    (np.int64, np.float64),
    (np.int32, np.uint8),
]
SMALL = [(), (1,), (2,), (7,), (3, 5), (2, 1, 33), (4097,)]
AT_BOUNDARIES = [(BLOCK - 1,), (BLOCK,), (BLOCK + 1,), (3, BLOCK - 7)]
ROUTES = {
    "numpy": "set kernel = numpy; let r = $ref; let a = $act",
    "compiled": "set kernel = compiled; let r = $ref; let a = $act",
    "stored by kernels": "set kernel = compiled; ingest $ref as r; ingest $act as a",
    "stored by numpy": "set kernel = numpy; ingest $ref as r; ingest $act as a",
    "stored, read whole": "set shortcuts = false; ingest $ref as r; ingest $act as a",
}


def palette(random, dtype, style):
    """A few values of `dtype`."""
    if dtype is bool:
        return random.random(8) < 0.5
    if np.dtype(dtype).kind in "iu":
        limits = np.iinfo(dtype)
        if style == "offset":
            return dtype(limits.max) - random.integers(0, 5, 8).astype(dtype)
        return np.append(
            random.integers(limits.min, limits.max, 5, dtype), np.array([limits.min, limits.max, 0], dtype)
        )
    limits = ml_dtypes.finfo(dtype)
    top, least = min(float(limits.max), 1e300), max(float(limits.smallest_subnormal) * 8, 1e-300)
    values = {
        "plain": random.normal(size=8),
        "offset": min(1e4, top / 2) * (1 + float(limits.eps) * random.integers(-9, 9, 8) / 2),
        "huge": top * random.uniform(-1, 1, 8),
        "tiny": least * random.uniform(-1, 1, 8),
        "mixed": np.array([top, -least, 0.0, -0.0, 1, -3, least, -top / 2]),
        "constant": np.full(8, 0.1),
        "zero": np.zeros(8),
    }[style]
    return values.astype(dtype)


def random_pair(random, ref_dtype, act_dtype, shape):
    styles = random.choice(["plain", "offset", "huge", "tiny", "mixed", "constant", "zero"], 2)
    numel = int(np.prod(shape))
    picks = random.integers(0, 8, numel)
    if random.random() < 0.3:
        picks.sort()  # So that blocks differ in scale.
    ref = palette(random, ref_dtype, styles[0])[picks]
    other = palette(random, act_dtype, styles[random.integers(2)])[random.integers(0, 8, numel)]
    changed = random.random(numel) < random.choice([0, 1e-5, 0.3, 1])
    changed[-1] |= random.random() < 0.5
    act = (
        np.where(changed, other.view(f"V{other.itemsize}"), ref.view(f"V{ref.itemsize}")).view(act_dtype)
        if ref_dtype is act_dtype
        else other
    )
    return ref.reshape(shape), act.reshape(shape)


@pytest.mark.parametrize(
    "number", range(len(PAIRS)), ids=["-".join(np.dtype(d).name for d in pair) for pair in PAIRS]
)
def test_every_route_gives_the_exact_metrics(number):
    random = np.random.default_rng(number)
    shapes = [*SMALL * 6, *AT_BOUNDARIES]
    pairs = {f"t{at}": random_pair(random, *PAIRS[number], shape) for at, shape in enumerate(shapes)}
    expected = {name: exact.diff(ref, act, 0.25, 0.125) for name, (ref, act) in pairs.items()}
    expected_stats = {name: exact.stats(ref) for name, (ref, _) in pairs.items()}
    refs, acts = ({name: pair[side] for name, pair in pairs.items()} for side in (0, 1))
    for route, setup in ROUTES.items():
        db = tql.connect(route)
        db.execute(setup, ref=refs, act=acts)
        rows = (
            db.query("diff r a with atol=0.25, rtol=0.125 select *").rows + db.query("stats r select *").rows
        )
        wanted = [*expected.items(), *expected_stats.items()]
        assert [row["name"] for row in rows] == [name for name, _ in wanted]
        for row, (name, want) in zip(rows, wanted):
            is_narrow = all(dtype_of(side.dtype).is_narrow for side in pairs[name])
            in_float32 = is_narrow and "compiled" in setup
            assert not exact.disagreements(row, want, in_float32), (route, name, pairs[name])
        assert [row["bitwise"] for row in rows[: len(pairs)]] == [
            r.dtype == a.dtype and r.tobytes() == a.tobytes() for r, a in pairs.values()
        ]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16, ml_dtypes.float8_e5m2, np.float64])
@pytest.mark.parametrize("route", ROUTES)
def test_special_values_anywhere(dtype, route):
    random, refs, acts = np.random.default_rng(5), {}, {}
    for number, size in enumerate([*[1, 3, 50] * 8, BLOCK + 2]):
        ref, act = random.integers(-2, 3, (2, size)).astype(dtype)
        for at in [*random.integers(0, size, random.integers(3)), size - 1]:
            ref[at], act[at] = random.choice([np.nan, np.inf, -np.inf, 1.0], 2)
        refs[f"t{number}"], acts[f"t{number}"] = ref, act
    db = tql.connect()
    db.execute(ROUTES[route], ref=refs, act=acts)
    for row in db.query("stats r select *"):
        assert not exact.disagreements(row, exact.stats(refs[row["name"]]))
    for equal_nan in (False, True):
        for row in db.query("diff r a with equal_nan=$equal_nan select *", equal_nan=equal_nan):
            r, a = refs[row["name"]].astype(float), acts[row["name"]].astype(float)
            finite = np.isfinite(r) & np.isfinite(a)
            unmatched = ~finite & (r != a) & ~(equal_nan & np.isnan(r) & np.isnan(a))
            assert (row["n_nonfinite"], row["n_compared"]) == (unmatched.sum(), r.size)
            assert row["n_diff"] == unmatched.sum() + (r != a)[finite].sum()
            assert (row["status"] == "nonfinite") == unmatched.any()
            if unmatched.any():
                assert (row["max_abs"], row["worst_index"]) == (None, [unmatched.argmax()])
            else:
                assert row["mean_abs"] == pytest.approx(np.abs(a[finite] - r[finite]).sum() / r.size)
    for row in db.query("diff r a with finite_only=true, atol=0 select *"):
        r, a = refs[row["name"]], acts[row["name"]]
        finite = np.isfinite(r.astype(float)) & np.isfinite(a.astype(float))
        assert row["n_masked"] == (~finite).sum()
        if finite.any():
            want = exact.diff(r[finite], a[finite], 0, 0)
            want["worst_index"] = [np.flatnonzero(finite)[want["worst_index"][0]]]
            assert not exact.disagreements(row, want)
        else:
            assert row["status"] == "unchecked"


def test_a_group_pools_the_elements_of_its_tensors():
    random = np.random.default_rng(1)
    for _ in range(20):
        pairs = [random_pair(random, np.float64, np.float64, (size,)) for size in (5, 1, 40)]
        refs, acts = zip(*pairs)
        want = exact.diff(np.concatenate(refs), np.concatenate(acts), 0, 0)
        want = {column: value for column, value in want.items() if not column.endswith(("_index", "_value"))}
        db = tql.connect()
        (row,) = db.query("diff $r $a with atol=0 group by () select *", r=list(refs), a=list(acts))
        assert not exact.disagreements(row, want)
        (row,) = db.query("stats $r group by () select *", r=list(refs))
        assert not exact.disagreements(row, exact.stats(np.concatenate(refs)))


def test_a_difference_too_large_for_float64_still_gives_right_ratios():
    ref, act = np.array([1.5e308, -1e308, 1.0]), np.array([-1.5e308, -1e308, 2.0])
    (row,) = tql.connect().query("diff $r $a select max_abs, rel_l2, mean_abs, cosine, max_rel", r=ref, a=act)
    want = exact.diff(ref, act, 0, 0)
    assert not exact.disagreements(row, {column: want[column] for column in row})


@pytest.mark.parametrize("stored", [False, True])
def test_complex_values(stored):
    random = np.random.default_rng(0)
    r = (random.normal(size=BLOCK + 9) + 1j * random.normal(3, size=BLOCK + 9)).astype(np.complex64)
    a = r.copy()
    a[-5:] *= 1j
    db = tql.connect()
    db.execute(ROUTES["stored by numpy" if stored else "numpy"], ref=r, act=a)
    (row,) = db.query("diff r a select *, ref_mean")
    r, a = r.astype(complex), a.astype(complex)
    d = a - r
    want = {
        "max_abs": np.abs(d).max(),
        "bias": abs(d.mean()),
        "rel_l2": np.linalg.norm(d) / np.linalg.norm(r),
        "cosine": np.vdot(r, a).real / np.linalg.norm(r) / np.linalg.norm(a),
        "pearson": np.corrcoef(r, a)[0, 1].real,
        "nmse": np.mean(np.abs(d) ** 2) / r.var(),
        "ref_mean": np.abs(r).mean(),
        "act_value": a[np.abs(d).argmax()],
    }
    assert {column: row[column] for column in want} == pytest.approx(want, rel=1e-9)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16])
def test_one_element_at_the_edge_of_the_tolerance_decides_the_status(dtype):
    """The kernel screens for mismatches in float32, which must never hide one."""
    random, limits, db = np.random.default_rng(3), ml_dtypes.finfo(dtype), tql.connect()
    db.execute("set kernel = compiled")
    for scale in [1.0, float(limits.smallest_subnormal) * 30, float(limits.max)] * 12:
        r, a = (random.uniform(0.1, 1, 2) * [1, random.choice([-1, 1])] * scale).astype(dtype)
        ref = np.zeros(9000, dtype)
        ref[at := random.integers(9000)] = r
        act = np.where(np.arange(9000) == at, a, ref)
        error, share = abs(float(a) - float(r)), random.choice([0, 0.5, 1])
        for nudge in (1 - 1e-12, 1, 1 + 1e-12):
            atol, rtol = share * error * nudge, (1 - share) * error / float(r) * nudge
            wanted = "differs" if error > atol + rtol * float(r) else "close" if error else "equal"
            query = "diff $ref $act with atol=$atol, rtol=$rtol select status"
            assert db.query(query, ref=ref, act=act, atol=atol, rtol=rtol).rows == [{"status": wanted}]
    query = "diff $ref $act with atol=0, rtol=1e39 select status"
    assert db.query(query, ref=np.zeros(9, dtype), act=np.ones(9, dtype)).rows == [{"status": "differs"}]
