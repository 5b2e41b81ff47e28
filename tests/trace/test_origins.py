"""`excess`, `born` and the verdict, on traces whose errors are set by hand."""

import ml_dtypes
import numpy as np
import pytest

import tensorql as tql

VALUES = np.random.default_rng(0).standard_normal(256).astype(np.float32)
BRANCHES = {"x": [], "a.0": ["x"], "a.1": ["a.0"], "b.0": ["x"], "b.1": ["b.0"], "sum": ["a.1", "b.1"]}


@pytest.fixture
def db():
    db = tql.connect()
    write(db, "ref", {})
    return db


def write(db, name, errors, graph=BRANCHES, dtype=np.float32, **options):
    with db.writer(name, replace=True, **options) as writer:
        for tensor, inputs in graph.items():
            writer.tap(tensor, (VALUES * (1 + errors.get(tensor, 0))).astype(dtype), inputs=inputs)


def born(db, statement="diff ref act"):
    return {row["name"]: row["born"] for row in db.query(f"{statement} select name, born").rows}


def test_the_first_fault_on_each_independent_path(db):
    write(db, "act", {"a.0": 0.5, "a.1": 0.6, "b.1": 0.01, "sum": 0.3})
    assert born(db) == {"x": False, "a.0": True, "a.1": None, "b.0": False, "b.1": True, "sum": None}
    result = db.query("diff ref act")
    assert (result.summary["verdict"], result.summary["origins"]) == ("fault", ["a.0", "b.1"])
    assert str(result).splitlines()[-1].startswith("fault: error is born at a.0, and in 1 more place · ")
    assert db.query("diff ref act where name = 'a.1' select excess").rows == [{"excess": pytest.approx(1.2)}]
    assert db.query("diff ref act group by layer order by layer select born").rows == [
        {"born": found} for found in (True, True, None)
    ]


def test_without_inputs_any_earlier_tensor_may_be_to_blame(db):
    for name, errors in (("ref", {}), ("act", {"a.0": 0.5, "b.1": 0.01})):
        write(db, name, errors, dict.fromkeys(BRANCHES))
    assert born(db) == {"x": False, "a.0": True, "a.1": False, "b.0": False, "b.1": None, "sum": False}


def test_a_replayed_tensor_hides_nothing_from_its_own_reference(db):
    write(db, "act", {"a.0": 0.5, "a.1": 0.01}, replay="ref")
    summary = db.query("diff ref act").summary
    assert (summary["origins"], summary["replayed"]) == (["a.0", "a.1"], True)
    write(db, "other", {})
    summary = db.query("diff other act").summary
    assert (summary["origins"], summary["replayed"]) == (["a.0"], False)


@pytest.mark.parametrize("clauses", ["", "per axis 0", "limit 1"])
def test_where_does_not_move_the_origin(db, clauses):
    write(db, "act", {"a.0": 0.5, "a.1": 0.6, "b.1": 0.01})
    assert born(db, f"diff ref act where name = 'a.1' {clauses}") == {"a.1": None}
    assert born(db, f"diff ref act where name = 'b.1' {clauses}") == {"b.1": True}


def test_a_fault_outside_the_selection_leaves_it_undecided(db):
    write(db, "act", {"a.0": 0.5, "a.1": 0.6})
    gate = db.query("diff ref act where name = 'a.1' expect not born")
    assert not gate.passed and "inherit the fault at a.0" in gate.summary["reason"]
    plain = db.query("diff ref act where name = 'a.1'").summary
    assert (plain["verdict"], plain["origins"]) == ("undecided", []) and "were not read" in plain["reason"]


def test_a_tensor_that_one_side_lacks_is_never_an_origin(db):
    write(db, "act", {"a.1": 0.5, "new": 9}, {"new": [], **{k: v for k, v in BRANCHES.items() if k != "a.0"}})
    assert db.query("diff ref act").summary["origins"] == ["a.1"]
    write(db, "act", {}, {"new": []})
    assert db.query("diff ref act").summary["verdict"] == "undecided"


@pytest.mark.parametrize(
    ("errors", "dtype", "verdict"),
    [
        ({}, np.float32, "equal"),
        ({"a.0": 1e-6, "a.1": 2e-6}, np.float32, "rounding"),
        ({"a.0": 0.008, "a.1": 0.02, "sum": 0.05}, ml_dtypes.bfloat16, "rounding"),
        ({"a.0": 0.017}, ml_dtypes.bfloat16, "undecided"),
        ({"a.0": 0.017}, np.float16, "fault"),
        ({"a.0": np.nan}, np.float32, "fault"),
        ({"x": -0.3}, ml_dtypes.float8_e4m3fn, "undecided"),
        ({"x": -1}, ml_dtypes.float4_e2m1fn, "undecided"),
    ],
)
def test_verdicts(db, errors, dtype, verdict):
    write(db, "act", errors, dtype=dtype)
    result = db.query("diff ref act expect not born")
    assert (result.summary["verdict"], result.passed) == (verdict, verdict in ("equal", "rounding"))
    assert verdict != "undecided" or "would tell" in result.summary["reason"]


def test_error_that_creeps_up_is_not_called_rounding(db):
    chain = dict.fromkeys(map(str, range(20)))
    write(db, "ref", {}, chain)
    write(db, "act", {name: 1e-6 * 2 ** int(name) for name in chain}, chain)
    assert db.query("diff ref act").summary["verdict"] == "undecided"


def test_a_known_good_run_sets_the_floor(db):
    write(db, "good", {"a.0": 0.1, "b.0": 1e-5})
    write(db, "act", {"a.0": 0.2, "b.0": 1e-4})
    rows = db.query("diff ref act against good where layer = 0 select excess, born").rows
    assert rows == [
        {"excess": pytest.approx(2), "born": False},
        {"excess": pytest.approx(10, 0.01), "born": True},
    ]
    write(db, "act", {"a.0": 0.2}, replay="ref")
    result = db.query("diff ref act against good")
    assert result.summary["origins"] == ["a.0"] and "estimated from the types" in result.warnings[0]


def test_rounding_may_flip_an_integer_or_be_all_that_a_tensor_holds(db):
    for name, error, index, noise in (("ref", 0, 3, 1e-9), ("act", 1e-6, 4, -1e-9)):
        with db.writer(name, replace=True) as writer:
            writer.add("scores", VALUES * np.float32(1 + error))
            writer.add("cancelled", VALUES * np.float32(noise), inputs=["scores"])
            writer.add("argmax", index, inputs=["scores"])
            writer.add("position", index, inputs=[])
    assert born(db) == {"scores": False, "cancelled": None, "argmax": None, "position": True}


def test_no_verdict_without_execution_order(db):
    result = db.query("diff $r $a expect not born", r={"w": VALUES}, a={"w": VALUES})
    assert (result.summary["verdict"], result.passed) == (None, False)
    assert "no execution order" in result.warnings[0]


def test_why_explains_a_tensor_only_by_what_feeds_it(db):
    rng = np.random.default_rng(1)
    values = {name: rng.standard_normal(256).astype(np.float32) for name in BRANCHES}
    for snapshot, errors in (("ref", {}), ("act", {"a.0": 0.041, "a.1": 0.845, "b.0": 0.03, "b.1": 0.04})):
        with db.writer(snapshot, replace=True) as writer:
            for name, inputs in BRANCHES.items():
                noise = rng.standard_normal(256).astype(np.float32)
                writer.add(name, values[name] + errors.get(name, 0) * noise, inputs=inputs)
    rows = db.query("why ref act with precision = 'float32'").rows
    assert [row["name"] for row in rows if "born here" in row["detail"]] == ["a.0", "b.0"]
    assert [(row["name"], "'b.0'" in row["detail"]) for row in rows if row["cause"] == "inherited"] == [
        ("b.1", True)
    ]


def test_a_run_that_stops_early_is_not_equal(db):
    write(db, "act", {}, {"x": [], "a.0": ["x"]})
    with db.writer("whole") as writer:
        for number, name in enumerate(BRANCHES):
            writer.add(name, VALUES + max(0, number - 1))
    summary = db.query("diff whole act").summary
    assert summary["verdict"] == "undecided" and "ends at a.0" in summary["reason"]
    # What follows only repeats a tensor that was compared.
    assert db.query("diff ref act").summary["verdict"] == "equal"


def chain_of(db, name, change):
    rng = np.random.default_rng(3)
    with db.writer(name, replace=True) as writer:
        for layer in range(4):
            writer.add(f"layers.{layer}.dense", change(layer, rng.standard_normal(512).astype(np.float32)))


def noisy(size):
    return lambda values: values + size * np.random.default_rng(4).standard_normal(512).astype(np.float32)


def test_a_declared_precision_is_not_asked_for_again(db):
    chain_of(db, "ref", lambda layer, values: values)
    chain_of(db, "act", lambda layer, values: noisy(0.02)(values).astype(ml_dtypes.bfloat16))
    assert "option precision" in db.query("diff ref act").summary["reason"]
    reason = db.query("diff ref act with precision = 'bfloat16'").summary["reason"]
    assert "would tell" in reason and "precision" not in reason and "int8" not in reason


def test_values_that_were_saved_wider_keep_their_real_precision(db):
    chain_of(db, "ref", lambda layer, values: values)
    chain_of(db, "act", lambda layer, values: values.astype(ml_dtypes.bfloat16).astype(np.float32))
    assert db.query("diff ref act").summary["verdict"] == "rounding"


def test_noise_from_the_first_step_of_a_kind_on_may_be_coarser_arithmetic(db):
    chain_of(db, "ref", lambda layer, values: values)
    chain_of(db, "act", lambda layer, values: noisy(3e-4)(values))
    summary = db.query("diff ref act").summary
    assert summary["verdict"] == "undecided" and "tf32" in summary["reason"]
    assert db.query("diff ref act with precision = 'tf32'").summary["verdict"] == "rounding"
    assert db.query("diff ref act with precision = 'float32'").summary["origins"] == ["layers.0.dense"]
    chain_of(db, "act", lambda layer, values: noisy(3e-4)(values) if layer >= 2 else values)
    assert db.query("diff ref act").summary["origins"] == ["layers.2.dense"]


def test_a_fault_above_such_noise_is_found_by_diff_and_by_why(db):
    chain_of(db, "ref", lambda layer, values: values)
    chain_of(db, "act", lambda layer, values: noisy(0.3 if layer >= 2 else 0.006)(values))
    for verb in ("diff", "why"):
        assert db.query(f"{verb} ref act").summary["origins"] == ["layers.2.dense"]
    assert db.query("why ref act").summary["exceptions"] == ["layers.2.dense"]


def test_a_recorded_precision_sets_the_floor(db):
    chain_of(db, "ref", lambda layer, values: values)
    with db.writer("act") as writer:
        for name, tensor in db["ref"].items():
            writer.add(name, noisy(3e-4)(np.asarray(tensor)), precision="tf32")
    assert db.query("diff ref act").summary["verdict"] == "rounding"


def test_why_knows_a_tie_from_a_wrong_index():
    scores = np.array([[5, 9, 9, 1, 7], [3, 3, 8, 0, 2]], np.float32)
    reference = {"scores": scores, "best": np.array([[1, 2], [2, 0]])}
    for best, cause in (([[2, 1], [2, 1]], "near_tie"), ([[1, 4], [2, 0]], "localized")):
        (row,) = tql.why(reference, {"scores": scores, "best": np.array(best)}).rows
        assert (row["cause"] == "near_tie", row["exception"]) == (cause == "near_tie", cause != "near_tie")
