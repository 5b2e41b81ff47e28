"""`keep_best` gives the rows of a whole scan, and a statement that would exceed its budget is refused."""

import tracemalloc

import numpy as np
import pytest

import tensorql as tql
from tensorql.core.units import MIB
from tensorql.execution import cache
from tensorql.execution.executors import budget
from tensorql.execution.scan import scanner
from tensorql.planner import footprint


@pytest.fixture(scope="module")
def sides():
    random = np.random.default_rng(0)
    ref = {f"t{at:02}": random.normal(size=(3 + at % 3, 6)).astype(np.float32) for at in range(12)}
    ref |= {
        "empty": np.zeros((0, 6), np.float32),
        "scalar": np.float32(1),
        "m": np.float32([1, 0, 1, 1, 1, 1]),
    }
    good = {name: values + np.float32(1e-3) for name, values in ref.items()}
    act = {name: values * np.float32(1 + at % 4 / 10) for at, (name, values) in enumerate(ref.items())}
    act["t07"][1, 2] = np.nan
    act["t04"][0] += 1e-7
    act |= {"t09": np.ones(2, np.float32), "new": np.ones(2, np.float32)}
    del act["t02"]
    return {"r": ref, "a": act, "g": good}


def outcome(query, sides):
    result = tql.connect().query(query, **sides)
    summary = {key: value for key, value in result.summary.items() if key != "seconds"}
    return repr(result.rows), summary, result.warnings


@pytest.mark.parametrize(
    "query",
    [
        "diff $r $a order by rmse desc limit 6",
        "diff $r $a order by status limit 9 select name, bitwise, worst_index, n_diff, act_digest",
        "diff $r $a order by rmse limit 0",
        "diff $r $a per axis -1 order by rmse limit 7",
        "diff $r $a per axis 1, 0 having max_abs > 0.1 order by quantile_abs(0.5) desc, name limit 9",
        "diff $r $a with mask='m' per axis 0 order by ref_std desc limit 500",
        "diff $r $a against $g per axis 0 order by error_ratio desc limit 8",
        "stats $a order by quantile(0.5) limit 3",
        "stats $a per axis 0 having max > 1e9 order by name desc limit 3",
        "from (diff $r $a per axis 0 order by rmse limit 30) group by name select name, rmse, pearson",
    ],
)
def test_strides_change_neither_the_rows_nor_the_summary(query, sides, monkeypatch):
    whole = outcome(query, sides)
    monkeypatch.setattr(footprint, "STRIDE_BYTES", 3000)
    assert "keeping the best" in tql.connect().query(f"explain {query}", **sides).rows.__repr__()
    assert outcome(query, sides) == whole


@pytest.mark.parametrize(
    "query",
    [
        "diff $r $a order by excess desc limit 2",
        "diff $r $a order by rmse limit 2 select *",
        "from (diff $r $a order by rmse limit 2) select name, excess",
        "diff $r $a expect rmse < 1 order by rmse limit 2",
        "diff $r $a group by status order by rmse limit 2",
    ],
)
def test_rows_that_depend_on_others_are_all_kept(query, sides, monkeypatch):
    monkeypatch.setattr(footprint, "STRIDE_BYTES", 3000)
    assert "keeping the best" not in repr(tql.connect().query(f"explain {query}", **sides).rows)


def test_sketches_of_rows_that_are_not_the_best_are_dropped(monkeypatch):
    values = np.random.default_rng(0).normal(size=(400, 2048))
    tensors, db = {f"t{at}": row for at, row in enumerate(values)}, tql.connect(workers=1)
    db.execute("set kernel = numpy")

    def peak():
        tracemalloc.start()
        try:
            (row,) = db.query("stats $t order by quantile(0) limit 1", t=tensors).rows
            assert row["name"] == f"t{values.min(axis=1).argmin()}"
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    monkeypatch.setattr(footprint, "STRIDE_BYTES", 1000 * MIB)
    whole = peak()
    monkeypatch.setattr(footprint, "STRIDE_BYTES", 4 * MIB)
    assert peak() < whole / 4


@pytest.mark.parametrize(
    "query",
    [
        "diff $x $x per axis 0, 1 order by rmse limit 1",
        "stats $x per axis 1 order by quantile(0.99) limit 1",
        "heatmap $x $x with bins=1000",
        "worst $x $x limit 100000",
    ],
)
def test_states_and_rows_beyond_the_budget_are_refused_before_a_read(query, monkeypatch):
    monkeypatch.setattr(scanner.Scanner, "_run_stage", lambda *_: pytest.fail("it read values"))
    x = np.zeros((1024, 1024), np.float32)
    with pytest.raises(tql.TensorQLError, match="too small") as caught:
        tql.connect(memory="250MiB").execute(query, x=x)
    enough = int(caught.value.hints[0].split("MiB")[0])
    explained = tql.connect(memory=f"{enough}MiB").query(f"explain {query}", x=x)
    assert (enough - 1) * MIB < explained.summary["memory"] <= enough * MIB


def test_a_small_peek_is_refused_a_budget_that_the_process_alone_exceeds():
    with pytest.raises(tql.TensorQLError, match="too small"):
        tql.connect(memory="20MiB").execute("peek $x 'tensor'[0]", x=np.zeros(4))


def test_a_refusal_leaves_the_budget_as_it_was():
    db, x = tql.connect(memory=budget.PROCESS_MEMORY + 100 * MIB), np.zeros((1024, 1024), np.float32)
    with pytest.raises(tql.TensorQLError, match="too small"):
        db.execute("stats $x per axis 0, 1", x=x)
    assert db.query("stats $x", x=x).rows[0]["max"] == 0


def test_under_a_budget_the_states_of_a_script_do_not_add_up(monkeypatch):
    monkeypatch.setattr(cache, "_CAPACITY", 0)
    np.save("x.npy", np.ones(100))
    for memory, n_read in ((None, 0), ("1GiB", 800)):
        _, second = tql.connect(memory=memory).execute("stats 'x.npy'; stats 'x.npy'")
        assert second.summary["bytes_read"] == n_read
