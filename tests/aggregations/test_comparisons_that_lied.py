"""Inputs on which comparison scripts have reported a false pass or a wrong number."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import tensorql as tql
from tensorql.core.boxes import BLOCK

GATES = [
    "max_abs < 1e9",
    "cosine > -2",
    "true",
    "not (max_abs > 1)",
    "status != 'differs'",
    "max_abs is null",
]


@pytest.fixture(params=["memory", "files", "stored", "compiled"])
def load(request):
    def load(ref, act):
        db = tql.connect()
        db.execute(f"set kernel = {'compiled' if request.param == 'compiled' else 'auto'}")
        for name, source in (("ref", ref), ("act", act)):
            source = source if isinstance(source, dict) else {"x": source}
            if request.param == "files":
                save_file(source, f"{name}.safetensors")
                source = f"{name}.safetensors"
            db.execute(
                f"ingest $s as {name} replace" if request.param == "stored" else f"let {name} = $s", s=source
            )
        return db

    return load


def f32(*values):
    return np.array(values, np.float32)


LONG = np.ones(2 * BLOCK + 3, np.float32)
NAN_PAIRS = {
    "one": (f32(1, 2, 3), f32(1, np.nan, 3)),
    "all": (f32(1, 2, 3), f32(np.nan, np.nan, np.nan)),
    "last block": (LONG, np.append(LONG[1:], f32(np.nan))),
    "both sides": (f32(1, np.nan), f32(1, np.nan)),
}


@pytest.mark.parametrize("case", NAN_PAIRS)
def test_nan_is_kept_and_fails_every_gate(load, case):
    db = load(*NAN_PAIRS[case])
    for having in ("max_abs > 1e-3", "cosine < 0.999"):
        assert [(r["status"], r["max_abs"]) for r in db.query(f"diff ref act having {having}")] == [
            ("nonfinite", None)
        ]
    assert db.query("diff ref act having max_abs < 1e-3").rows == []
    assert [db.query(f"diff ref act expect {gate}").passed for gate in GATES] == [False] * len(GATES)
    assert db.query("diff ref act with equal_nan=true expect max_abs=0").passed is (case == "both sides")


@pytest.mark.parametrize(
    ("dtype", "first", "second", "want"),
    [
        (np.uint8, [0, 1], [1, 254], 253),
        (np.int8, [-128], [127], 255),
        (np.float16, [60000], [-60000], 120000),
        (np.int64, [2**53], [2**53 + 1], 1),
        (bool, [True], [False], 1),
    ],
)
def test_differences_do_not_wrap(load, dtype, first, second, want):
    db = load(np.array(first, dtype), np.array(second, dtype))
    assert [db.query(f"diff {pair}").rows[0]["max_abs"] for pair in ("ref act", "act ref")] == [want, want]


def test_cosine_and_pearson_of_degenerate_sides(load):
    x = f32(1, 2, 3, 4)
    db = load({"ones": x, "twice": x, "zeros": x}, {"ones": x * 0 + 1, "twice": 2 * x, "zeros": x * 0})
    ones, twice, zeros = db.query("diff ref act select cosine, pearson, rel_l2")
    assert (ones["cosine"], ones["pearson"]) == (pytest.approx(0.912871, abs=1e-6), None)
    assert (zeros["cosine"], twice["cosine"], twice["rel_l2"]) == (0, pytest.approx(1, abs=1e-15), 1)


@pytest.mark.parametrize("value", [1e-4, 300])
def test_float16_sums_neither_underflow_nor_overflow(load, value):
    x = np.full(4, value, np.float16)
    assert load(x, x).query("diff ref act").rows[0]["cosine"] == 1


@pytest.mark.parametrize(
    ("ref", "act", "where"),
    [
        ({"model.layers.0.q_proj.weight": f32(1)}, {"blk.0.attn_q.weight": f32(1)}, ""),
        ({"model.w": f32(1)}, {"model.w": f32(1)}, "where prefix='modle'"),
        ({"w": f32()}, {"w": f32()}, ""),
    ],
)
def test_a_gate_that_compared_nothing_fails(load, ref, act, where):
    result = load(ref, act).query(f"diff ref act {where} allow missing, extra expect max_abs < 1")
    assert result.passed is False
    assert any("nothing was compared" in warning for warning in result.warnings)


def test_the_last_element_of_an_odd_size_counts(load):
    ref = np.ones(1000003, np.float16)
    act = np.append(ref[1:], np.float16(2))
    assert load(ref, act).query("diff ref act select max_abs, worst_index, n_diff").rows == [
        {"max_abs": 1, "worst_index": [1000002], "n_diff": 1}
    ]


def test_zeroed_optimiser_moments_differ(load):
    db = load(f32(1e-8, 2e-8), f32(0, 0))
    assert db.query("diff ref act").rows[0]["status"] == "differs"
    assert db.query("diff ref act with atol=1e-5").rows[0]["status"] == "close"


def test_pooling_does_not_hide_a_small_bad_tensor(load):
    good, small = np.ones(10**6, np.float32), np.ones(64, np.float32)
    db = load({"good": good, "small": small}, {"good": good, "small": -small})
    assert db.query("diff ref act expect rel_l2 < 0.1").passed is False
    (row,) = db.query("diff ref act group by ()")
    assert (row["count"], row["status"], row["max(rel_l2)"]) == (2, "differs", 2)
    assert row["rel_l2"] < 0.1
