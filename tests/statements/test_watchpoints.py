"""Every watchpoint condition and error code against numpy, on a dump of three ranks and twelve steps."""

import json

import numpy as np
import pytest
from support.dumps import dump_tensor, execution_order

import tensorql as tql
from tensorql.compat import mindspore
from tensorql.planner.watchpoints import CONDITIONS

STEPS, RANKS = [*range(11), 20], range(3)
CONV, WEIGHT = "Conv2D.Conv2D-op3.input.1", "Parameter.fc.weight.output.0"
SCOPE = "Default/network/conv1/Conv2D-op3"


def make_tensors():
    rng, tensors = np.random.default_rng(0), {}
    for rank in RANKS:
        weight = rng.standard_normal((4, 5)).astype(np.float32)
        for step in STEPS:
            change = rng.choice([0, 1e-6, 1e-3, 0.5])
            weight = weight * (1 + change * rng.standard_normal((4, 5))).astype(np.float32)
            active = rng.standard_normal(30) * 10.0 ** rng.integers(-2, 2) + rng.choice([-1, 0, 3])
            active[: rng.choice([0, 0, 0, 20, 30])] = 0
            for special in (np.nan, rng.choice([np.inf, -np.inf])):
                if rng.random() < 0.2:
                    active[rng.integers(30)] = special
            tensors[WEIGHT, step, rank], tensors[CONV, step, rank] = weight, active.astype(np.float16)
            if step % 4:  # Sometimes absent in the step before.
                tensors["Cast.Cast-op9.output.0", step, rank] = rng.integers(-2, 3, 4, np.int32)
    return tensors


TENSORS = make_tensors()


def update_ratio(now, before):
    return np.abs(now - before).mean() / (np.abs(before).mean() + 1e-9)


QUANTITIES = {
    "max": lambda now, _: now.max(),
    "min": lambda now, _: now.min(),
    "max_min": lambda now, _: now.max() - now.min(),
    "mean": lambda now, _: now.mean(),
    "sd": lambda now, _: now.std(ddof=1),
    "abs_mean": lambda now, _: np.abs(now).mean(),
    "zero_percentage": lambda now, _: 100 * (now == 0).sum() / now.size,
    "range_percentage": lambda now, _: 100 * ((now >= -1) & (now <= 0)).sum() / now.size,
    "abs_mean_update_ratio": update_ratio,
}
SPECIALS = {"has_nan": np.isnan, "has_inf": np.isinf, "general_overflow": lambda now: ~np.isfinite(now)}
SIMPLE = [
    f"{quantity}_{side}" for quantity in ("max", "min", "max_min", "mean", "sd") for side in ("gt", "lt")
]
ENDS = {"range_start_inclusive": -1, "range_end_inclusive": 0}

# The condition, its id, the parameters as written, and the defaults that then apply.
WATCHPOINTS = [
    ("has_nan", 0, {}, {}),
    ("has_inf", 1, {}, {}),
    *((name, number, {"param": 0.7}, {}) for number, name in enumerate(SIMPLE, 3)),
    ("general_overflow", 13, {}, {}),
    ("init", 14, {"max_gt": 3, "min_lt": -2}, {"zero_percentage_ge": 100}),
    ("too_large", 15, {"abs_mean_gt": 1, "max_gt": 2, "min_gt": 0, "mean_gt": 0.4}, {}),
    ("too_small", 16, {"abs_mean_lt": 0.6, "max_lt": 1, "min_lt": -2, "mean_lt": -0.3}, {}),
    ("all_zero", 17, {}, {"zero_percentage_ge": 100}),
    ("all_zero", 17, {"zero_percentage_ge": 50}, {}),
    ("change_too_large", 18, {}, {"abs_mean_update_ratio_gt": 0.1}),
    ("change_too_small", 19, {}, {"abs_mean_update_ratio_lt": 1e-4}),
    ("not_changed", 20, {}, {"rtol": 1e-5, "atol": 1e-8}),
    ("not_changed", 20, {"rtol": 0.01, "atol": 1}, {}),
    (
        "range",
        21,
        {**ENDS, "range_percentage_lt": 25, "range_percentage_gt": 50, "max_min_lt": 1, "max_min_gt": 4},
        {},
    ),
]


def expected_rows(condition, parameters):
    """Tensor, step, rank and parameter, to the error code and the actual value."""
    rows = {}
    for (name, step, rank), array in TENSORS.items():
        now, key = array.astype(np.float64), (name, step, rank)
        if condition in SPECIALS:
            if count := SPECIALS[condition](now).sum():
                rows[(*key, None)] = 0, count
            continue
        across = "change" in condition
        before = TENSORS.get((name, STEPS[STEPS.index(step) - 1], rank)) if across and step else None
        seen = now if before is None else np.append(now, before := before.astype(np.float64))
        if code := np.isnan(seen).any() + 2 * np.isinf(seen).any() + 4 * (across and before is None):
            rows[(*key, None)] = code, None
        elif condition == "not_changed":
            if np.allclose(now, before, **parameters):
                rows[(*key, None)] = 0, 0
        else:
            for parameter, threshold in parameters.items():
                quantity, _, side = (condition if parameter == "param" else parameter).rpartition("_")
                if parameter not in ENDS:
                    actual = QUANTITIES[quantity](now, before)
                    if {"gt": actual > threshold, "lt": actual < threshold, "ge": actual >= threshold}[side]:
                        rows[(*key, parameter)] = 0, pytest.approx(actual, rel=1e-9, abs=1e-12)
    return rows


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    root = tmp_path_factory.mktemp("watch")
    for (name, step, rank), array in TENSORS.items():
        dump_tensor(root / "dump", name, array, rank=rank, graph=5, step=step)
    for rank in RANKS:
        execution_order(root / "dump", [SCOPE], rank=rank, graph=5)
    with tql.connect(root / "store") as connection:
        connection.execute("let run = $dump; ingest run as stored", dump=root / "dump")
        yield connection


def found_rows(result):
    return {
        (row["name"], row["step"], row["rank"], row["parameter"]): (row["error_code"], row["actual_value"])
        for row in result.rows
    }


def test_the_table_covers_every_condition_and_error_code():
    assert {name for name, *_ in WATCHPOINTS} == set(CONDITIONS)
    rows = expected_rows("change_too_large", {"abs_mean_update_ratio_gt": 0.1})
    assert {code for code, _ in rows.values()} >= {0, 1, 2, 3, 4}


@pytest.mark.parametrize("snapshot", ["run", "stored"])
@pytest.mark.parametrize(
    ("condition", "number", "written", "defaults"), WATCHPOINTS, ids=[w[0] for w in WATCHPOINTS]
)
def test_condition(db, snapshot, condition, number, written, defaults):
    arguments = ", ".join(f"{key}={value}" for key, value in written.items())
    result = db.query(f"watch {snapshot} for {condition}({arguments})")
    expected = expected_rows(condition, defaults | written)
    hit = {key[3] for key, (code, _) in expected.items() if not code}
    assert hit == ({None} if condition in (*SPECIALS, "not_changed") else {*written, *defaults} - set(ENDS))
    assert found_rows(result) == expected
    assert all(row["hit"] == (row["error_code"] == 0) for row in result.rows)
    assert {record["condition"] for record in mindspore.watchpoint_records(result)} == {number}


@pytest.mark.parametrize("step", [0, 10, 20])
def test_the_step_before_is_read_although_where_leaves_it_out(db, step):
    expected = expected_rows("change_too_large", {"abs_mean_update_ratio_gt": 0.1})
    result = db.query("watch run for change_too_large where step = $step", step=step)
    assert found_rows(result) == {key: value for key, value in expected.items() if key[1] == step} != {}


def test_a_file_that_cannot_be_read_has_an_error_code(tmp_path):
    dump_tensor(tmp_path, CONV, np.ones(1)).write_bytes(b"")
    rows = (
        tql.connect(tmp_path / "store").query("watch $dump for has_nan, max_gt(param=0)", dump=tmp_path).rows
    )
    assert [row["error_code"] for row in rows] == [8, 8]


def test_hardware_overflow_is_refused_by_name(db):
    with pytest.raises(tql.TensorQLError, match="hardware"):
        db.query("watch run for operator_overflow")


@pytest.mark.parametrize(
    "selection", ["run for {} where rank = 2 and", "stored[rank=2, graph=5] for {} where"]
)
def test_watchpoint_records(db, selection):
    step = next(step for step in STEPS if np.isfinite(TENSORS[CONV, step, 2]).all())
    points = "has_nan, too_small(min_lt=1000, mean_lt=-1000)"
    result = db.query(f"watch {selection.format(points)} step = {step} and op = 'Conv2D'")
    unused = {"disabled": True, "value": 0.0, "hit": False, "actual_value": None}
    hit = {
        "disabled": False,
        "value": 1000.0,
        "hit": True,
        "actual_value": float(TENSORS[CONV, step, 2].min()),
    }
    assert json.loads(json.dumps(mindspore.watchpoint_records(result))) == [
        {
            "name": SCOPE,
            "slot": 1,
            "condition": 16,
            "watchpoint_id": 2,
            "parameter": [
                {"parameter0": {"name": "abs_mean_lt", **unused}},
                {"parameter1": {"name": "max_lt", **unused}},
                {"parameter2": {"name": "min_lt", **hit}},
                {"parameter3": {"name": "mean_lt", **unused, "disabled": False, "value": -1000.0}},
            ],
            "error_code": 0,
            "rank_id": 2,
            "root_graph_id": 5,
        }
    ]


@pytest.mark.parametrize("snapshot", ["run", "stored"])
@pytest.mark.parametrize(
    ("name", "node", "slot", "code"), [(CONV, SCOPE, 1, 10), (WEIGHT, "fc.weight", 0, 11)]
)
def test_tensor_record(db, snapshot, name, node, slot, code):
    array = TENSORS[name, 10, 1]
    place = {"iteration": 10, "rank_id": 1, "root_graph_id": 5}
    assert json.loads(json.dumps(mindspore.tensor_record(db[f"{snapshot}[step=10, rank=1]"][name]))) == {
        "tensor_info": {"node_name": node, "slot": slot, **place, "is_output": name == WEIGHT},
        "tensor_data": {
            "data": list(array.tobytes()),
            "size_in_bytes": array.nbytes,
            "debugger_dtype": code,
            "shape": list(array.shape),
        },
    }


def test_the_records_refuse_other_input(db):
    for query in ("list run", "watch run for has_nan select name"):
        with pytest.raises(tql.TensorQLError, match="result of a 'watch'"):
            mindspore.watchpoint_records(db.query(query))
    with pytest.raises(tql.TensorQLError, match="takes a lazy tensor"):
        mindspore.tensor_record(np.ones(2))
