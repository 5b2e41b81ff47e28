import os
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import tensorql as tql

ONES = {"w": np.ones(3, np.float32)}


def test_a_query_is_bound_at_once_and_runs_once_on_first_use():
    db, live = tql.connect(), np.ones(3)
    with pytest.raises(tql.TensorQLError, match="unknown column"):
        db.query("stats $x having meen > 1", x=live)
    result = db.query("stats $x", x=live)
    assert "not run yet" in repr(result)
    live[0] = 4
    assert result.rows[0]["max"] == 4
    live[0] = 9
    assert (result.rows[0]["max"], len(result), result.passed) == (4, 1, None)


def test_a_statement_with_an_effect_runs_at_once():
    db = tql.connect()
    db.query("ingest $x as a", x=ONES)
    db.query("stats a into 'stats.csv'")
    db.query("explain drop a")
    assert (list(db), os.path.exists("stats.csv")) == (["a"], True)


def test_a_result_has_no_truth_value():
    with pytest.raises(tql.TensorQLError, match="passed"):
        assert tql.connect().query("diff $x $x expect false", x=ONES)


def test_query_takes_one_statement():
    with pytest.raises(tql.TensorQLError, match="execute"):
        tql.connect().query("vacuum; vacuum")


def test_reading_creates_no_store_and_diff_ignores_it():
    save_file(ONES, "a")
    assert tql.diff("a", ONES).summary["equal"] == 1
    assert os.listdir() == ["a"]
    tql.connect().ingest({"other": np.ones(1)}, "a")
    assert tql.diff("a", ONES).summary["equal"] == 1
    assert "./a" in tql.connect().query("list $x", x="a").warnings[0]


def test_the_environment_names_the_default_store(monkeypatch):
    monkeypatch.setenv("TENSORQL_STORE", "elsewhere")
    tql.connect().ingest(ONES, "a")
    assert "a" in tql.connect("elsewhere")


def test_a_lazy_query_on_a_file_that_then_changes_is_an_error():
    save_file(ONES, "a.safetensors")
    result = tql.connect().query("stats 'a.safetensors'")
    save_file({"w": np.zeros(3, np.float32)}, "a.safetensors")
    with pytest.raises(tql.TensorQLError, match="changed"):
        _ = result.rows


@pytest.mark.parametrize(
    "call",
    [
        lambda: tql.connect(workers=0),
        lambda: tql.connect(memory="lots"),
        lambda: tql.connect(7),
        lambda: tql.connect().query(None),
        lambda: tql.connect().query("list $x limit $n", x=ONES, n={}),
        lambda: tql.connect()["absent"],
        lambda: tql.diff(ONES, object()),
        lambda: tql.diff(ONES, ONES, tolerance=1),
    ],
)
def test_mistakes_are_tensorql_errors(call):
    with pytest.raises(tql.TensorQLError):
        call()


def test_a_deleted_working_folder_is_named(tmp_path):
    os.mkdir("gone")
    os.chdir("gone")
    os.rmdir(tmp_path / "gone")
    assert tql.diff(ONES, ONES).summary["equal"] == 1
    with pytest.raises(tql.TensorQLError, match="working folder"):
        tql.connect()


def test_a_small_query_imports_nothing_heavy():
    save_file(ONES, "a.safetensors")
    heavy = {"llvmlite", "dask", "zarr", "ml_dtypes", "torch", "fsspec", "rich"}
    script = "ingest 'a.safetensors' as a; diff a 'a.safetensors' select *"
    code = f"import sys, tensorql; tensorql.connect().execute({script!r}); print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
