"""A query reads only what its answer needs, and the answer never depends on how it was run."""

import os
import pickle
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import save_file

import tensorql as tql
from tensorql.core.boxes import BLOCK
from tensorql.core.units import MIB
from tensorql.execution.executors import budget, executor
from tensorql.execution.executors.executor import run_task
from tensorql.shell.shell import Shell

TENSOR = 4 * BLOCK
PAIR = "'ref.safetensors' 'act.safetensors'"


@pytest.fixture
def db():
    random = np.random.default_rng(0)
    ref = {f"layers.{number}.w": random.normal(size=BLOCK).astype(np.float32) for number in range(20)}
    save_file(ref, "ref.safetensors")
    save_file(ref | {"layers.1.w": ref["layers.1.w"] + 1}, "act.safetensors")
    return tql.connect()


def read(db, script):
    return sum(result.summary["bytes_read"] for result in db.execute(script))


def test_where_prunes_and_explain_reads_nothing(db):
    (plan,) = db.execute(f"explain diff {PAIR} where layer < 3")
    assert [plan.summary[key] for key in ("bytes_read", "bytes_to_read", "bytes_skipped")] == [
        0,
        6 * TENSOR,
        34 * TENSOR,
    ]
    assert "bytes to read: 3.0 MiB" in db.query(f"diff {PAIR} where layer < 3").explain()
    assert read(db, f"explain analyze diff {PAIR} where layer < 3") == 6 * TENSOR


def test_only_the_metrics_asked_for_are_gathered(db):
    assert "scan for Differences with" in db.query(f"diff {PAIR}").explain()
    assert "Details" in db.query(f"diff {PAIR} having n_mismatch > 0").explain()
    assert "Covariance" in db.query(f"diff {PAIR} having pearson < 1").explain()


def test_limit_stops_early_unless_the_rest_matters(db):
    result = db.query(f"diff {PAIR} having max_abs > 0.5 limit 1")
    assert (result.rows[0]["name"], result.summary["complete"], result.summary["equal"]) == (
        "layers.1.w",
        False,
        1,
    )
    assert result.summary["bytes_read"] == 4 * TENSOR
    assert read(db, f"diff {PAIR} order by max_abs limit 1") == 40 * TENSOR


def test_ten_gates_read_the_pair_once(db):
    gates = [
        "stats 'act.safetensors' expect n_nan = 0",
        f"diff {PAIR} where layer < 5 expect max_abs < 2",
        f"diff {PAIR} expect cosine > 0.5",
        f"diff {PAIR} with atol=2 expect n_mismatch = 0",
        f"diff {PAIR} with equal_nan=true expect pearson > 0.9",
        f"diff {PAIR} group by () expect rel_l2 < 1",
        f"diff {PAIR} expect quantile_abs(0.5) < 2",
        f"diff {PAIR} expect ref_absmax < 9 and max_ulp > -1",
        f"diff {PAIR} expect max_row_rel_l2 < 2",
        f"diff {PAIR} expect bitwise",
    ]
    results = db.execute(";".join(gates))
    assert sum(result.summary["bytes_read"] for result in results) == 40 * TENSOR
    assert [result.passed for result in results] == [True] * 9 + [False]
    assert [result.rows for result in results] == [tql.connect().query(gate).rows for gate in gates]


def read_in(shell, script):
    return sum(answer.summary.bytes_read for answer in shell.run(script, {}))


def test_a_refined_query_in_the_shell_reads_nothing_until_a_file_changes(db):
    shell = Shell()
    assert read_in(shell, f"diff {PAIR}") == 40 * TENSOR
    assert read_in(shell, f"diff {PAIR} having rmse > 0 order by sqnr select cosine, worst_index") == 0
    assert read_in(shell, f"diff {PAIR} order by bias") == 40 * TENSOR
    assert read_in(shell, f"diff {PAIR} having n_mismatch > 0 order by bias") == 0
    assert read_in(shell, f"set shortcuts = false; diff {PAIR}; set shortcuts = true") == 40 * TENSOR
    before = os.stat("act.safetensors")
    with open("act.safetensors", "r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(np.float32("nan").tobytes())
    os.utime("act.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert next(shell.run(f"diff {PAIR}", {})).summary.statuses.counts["nonfinite"] == 1


def test_eager_metrics_cover_a_plain_pass(db):
    shell = Shell()
    assert read_in(shell, f"set eager_metrics = true; diff {PAIR}") == 40 * TENSOR
    assert read_in(shell, f"diff {PAIR} order by pearson select *, act_std") == 0


def test_live_arrays_are_never_cached():
    db, ref, act = tql.connect(), np.ones(3), np.ones(3)
    db.execute("let r = $ref; let a = $act", ref=ref, act=act)
    assert db.query("diff r a").rows[0]["status"] == "equal"
    act[0] = np.nan
    assert db.query("diff r a").rows[0]["status"] == "nonfinite"


def test_what_a_script_exports_again_is_read_again(db):
    round_trip = "export '{}.safetensors' to 'x.npz'; diff 'ref.safetensors' 'x.npz';"
    results = db.execute(round_trip.format("act") + round_trip.format("ref"))
    assert (results[1].summary["differs"], results[3].summary["differs"]) == (1, 0)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("large"), np.random.default_rng(0)
    ref = random.standard_normal((3000, 6000), np.float32)
    save_file({"big": ref, "small": ref[0]}, folder / "ref.safetensors")
    save_file({"big": ref * np.float32(1.001), "small": ref[1]}, folder / "act.safetensors")
    save_file({"big": np.ascontiguousarray(ref.T), "small": ref[1]}, folder / "turned.safetensors")
    return {name: folder / f"{name}.safetensors" for name in ("ref", "act", "turned")}


@pytest.mark.parametrize("kernel", ["numpy", "compiled"])
def test_workers_and_memory_do_not_change_a_bit(large, kernel):
    script = f"set kernel = {kernel}; diff $ref $act select rmse, bias, cosine, worst_index, act_std"
    settings = [{"workers": 1}, {"workers": 5}, {"workers": 5, "memory": "210MiB"}]
    first, *others = (tql.connect(**setting).execute(script, **large)[-1].rows for setting in settings)
    assert others == [first, first]


@pytest.mark.parametrize(
    "query",
    [
        "diff $ref $act select *",
        "diff $ref ($turned | map 'big' to transpose(x)) where name = 'big' expect max_abs = 0",
        "diff $ref $act per axis 0 select kl, top1 limit 3",
        "heatmap $ref $act",
    ],
)
def test_tasks_pickle_and_stay_within_their_price(large, query, monkeypatch):
    def run_a_copy(task, kernel, cancelled):
        return run_task(pickle.loads(pickle.dumps(task)), kernel)

    monkeypatch.setattr(executor, "run_task", run_a_copy)
    db = tql.connect(workers=1)
    db.execute("set kernel = numpy; set shortcuts = false")
    price = db.query(f"explain {query}", **large).summary["memory"] - budget.PROCESS_MEMORY
    assert db.query(query, **large).passed is not False  # Imports stay out of the measured run.
    tracemalloc.start()
    try:
        assert db.query(query, **large).summary["bytes_read"] > 100 * MIB
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert price / 8 < peak < price


def test_a_budget_that_is_too_small_names_one_that_works(large):
    with pytest.raises(tql.TensorQLError, match="too small") as caught:
        tql.connect(memory="64MiB").execute("diff $ref $act", **large)
    enough = caught.value.hints[0].split()[0]
    assert (
        tql.connect(memory=enough, workers=8).query("explain diff $ref $act", **large).summary["workers"] == 1
    )


@pytest.mark.parametrize(
    ("files", "cores", "memory"),
    [
        ({"cpu.max": "150000 100000", "memory.max": "1024"}, 2, 1024),
        ({"cpu.max": "max 100000", "memory.max": "max"}, None, None),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3, None),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None, None),
    ],
)
def test_container_limits(tmp_path, files, cores, memory):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert (budget.container_cores(tmp_path), budget.container_memory(tmp_path)) == (cores, memory)


def test_progress_moves_with_each_task(db, monkeypatch):
    monkeypatch.setattr("tensorql.execution.scan.stage.TASK_ELEMENTS", BLOCK)
    reports = []
    db._state.executor.progress = lambda activity, done, total: reports.append(done)
    assert read(db, f"diff {PAIR}") == reports[-1]
    assert reports == sorted(reports)
    assert {done // (2 * TENSOR) for done in reports} == set(range(21))
