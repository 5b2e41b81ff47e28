"""One reference against many, the `run` coordinate, and stored snapshots as a series."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tensorql as tql
from tensorql.core.snapshot import Snapshot
from tensorql.formats.source import open_source

RNG = np.random.default_rng(5)
BASE = {f"h.{layer}.w": RNG.normal(size=(4, 6)).astype(np.float32) for layer in range(3)}
SCALES = {"lr10": 0.3, "lr2": 0.01, "wd": 0.1, "it's": 0.2}


def moved(scale):
    return {name: w + np.float32(scale) * RNG.normal(size=w.shape).astype("f4") for name, w in BASE.items()}


TUNED = {run: moved(scale) for run, scale in SCALES.items()}


def rel_l2(ref, act):
    r, a = (np.concatenate([side[name].ravel() for name in ref]).astype(float) for side in (ref, act))
    return np.linalg.norm(a - r) / np.linalg.norm(r)


def columns(result, *keys):
    return [tuple(row[key] for key in keys) for row in result]


@pytest.fixture
def db(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for run, tensors in TUNED.items():
        (tmp_path / "runs" / run).mkdir(parents=True)
        save_file(tensors, f"runs/{run}/model.safetensors")
    (tmp_path / "runs" / ".git").mkdir()
    with tql.connect("store.zarr") as db:
        db.execute("let base = $base; let a = $a; let b = $b", base=BASE, a=TUNED["wd"], b=TUNED["lr2"])
        db.execute("let tuned = 'runs/{run}/model.safetensors'")
        yield db


def test_the_nearest_of_four_fine_tunes_is_one_statement(db):
    ranked = db.query("diff base 'runs/{run}/model.safetensors' group by run order by rel_l2")
    expected = sorted((rel_l2(BASE, tensors), run) for run, tensors in TUNED.items())
    assert columns(ranked, "run", "rel_l2") == [(run, pytest.approx(error)) for error, run in expected]
    assert [row["run"] for row in db.query("list tuned group by run")] == ["it's", "lr2", "lr10", "wd"]


def test_listed_runs_keep_their_written_order_and_names(db):
    path = "runs/lr10/model.safetensors"
    result = db.query(f"diff base b, '{path}', (a | skip 'h.1.w'), $live where layer = 1", live=BASE)
    assert columns(result, "run", "status") == [
        ("b", "differs"),
        (path, "differs"),
        ("a", "missing"),
        ("live", "equal"),
    ]
    gate = db.query("diff base b, (a | skip 'h.1.w') expect rel_l2 < 1")
    assert not gate.passed and "h.1.w [run='a']" in str(gate)


@pytest.mark.parametrize(
    "statement",
    [
        "stats {}",
        "why base {}",
        "worst base {} limit 1000",
        "watch {} for max_gt(param=0)",
        "diff base {} per axis 0",
        "diff base {} against b",
        "diff base {} with mask='h.0.w'",
        "diff base ({} | map '*' to x - tensor('h.0.w') | derive 'd' from 2 * tensor('h.1.w'))",
    ],
)
def test_many_runs_give_the_rows_of_each_alone(db, statement):
    together = db.query(statement.format("tuned")).rows
    for run in TUNED:
        own = [{k: v for k, v in row.items() if k != "run"} for row in together if row["run"] == run]
        assert own and own == db.query(statement.format("tuned[run=$run]"), run=run).rows


def test_a_known_good_series_is_matched_run_by_run(db):
    assert {row["error_ratio"] for row in db.query("diff base tuned against tuned")} == {1.0}
    with pytest.raises(tql.TensorQLError, match="known-good run has 4 values of run"):
        db.query("diff base a against tuned")


def test_runs_survive_the_store_and_export(db):
    db.execute("ingest tuned as kept; verify kept; export kept to 'out-{run}.safetensors'")
    assert db.query("diff tuned kept expect bitwise and ref_run = act_run").passed
    assert db.query("list kept select *").rows == db.query("list tuned select *").rows
    for run, tensors in TUNED.items():
        np.testing.assert_equal(load_file(f"out-{run}.safetensors"), tensors)
    np.testing.assert_equal(db["kept[run=wd]"]["h.0.w"][:], TUNED["wd"]["h.0.w"])
    assert {row["run"] for row in db.query("list base select *")} == {None}


def test_stored_snapshots_are_a_series(db):
    steps = {100: TUNED["wd"], 20: TUNED["lr2"], 3: BASE}
    for step, tensors in steps.items():
        db.ingest(tensors, f"x-{step}")
        db.ingest(BASE, f"y-{step + 1}")
    expected = [(step, pytest.approx(rel_l2(BASE, steps[step]))) for step in (3, 20, 100)]
    assert columns(db.query("diff base `x-{step}` group by step"), "step", "rel_l2") == expected
    assert columns(db.query("diff base $s group by step", s="x-{step}"), "step", "rel_l2") == expected
    across = db.query("diff `{run}-{step}` across step group by run, ref_step, step")
    assert columns(across, "run", "ref_step", "step") == [
        ("x", 3, 20),
        ("x", 20, 100),
        ("y", 4, 21),
        ("y", 21, 101),
    ]


def test_across_run_compares_each_with_the_first(db):
    result = db.query("diff base, a, b across run group by ref_run, run")
    assert columns(result, "ref_run", "run", "rel_l2") == [
        ("base", "a", pytest.approx(rel_l2(BASE, TUNED["wd"]))),
        ("base", "b", pytest.approx(rel_l2(BASE, TUNED["lr2"]))),
    ]


def test_tensors_without_a_step_are_compared_once_and_absent_ones_stay_missing(db):
    w, y = {"w": np.ones(2)}, {"y": np.ones(2)}
    parts = [open_source(w), *(open_source(y).with_columns(step=step) for step in (0, 1))]
    result = db.query("diff $ref $act", ref=w | y | {"z": np.ones(2)}, act=Snapshot.concat(parts))
    assert columns(result, "step", "name", "status") == [
        (None, "w", "equal"),
        (None, "z", "missing"),
        (0, "y", "equal"),
        (0, "z", "missing"),
        (1, "y", "equal"),
        (1, "z", "missing"),
    ]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("diff base a, a", "the run 'a' is listed twice"),
        ("diff base a, (b | skip '*') expect bitwise", "'b' holds no tensors"),
        ("diff base a, tuned", "'tuned' has 4 values of run of its own"),
        ("list tuned[run='lr3']", "no run 'lr3'"),
        ("peek tuned 'h.0.w'", "NAME[run='it''s']"),
        ("export tuned to 'one.npz'", "SNAPSHOT[run='wd']"),
        ("export a, 'runs/wd/model.safetensors' to '{run}.npz'", "cannot be part of a file's name"),
        ("list 'base'", "for the snapshot, write base"),
    ],
)
def test_mistakes_name_their_cause(db, statement, message):
    with pytest.raises(tql.TensorQLError) as caught:
        db.execute(statement)
    assert message in str(caught.value)
