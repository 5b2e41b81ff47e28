"""`Result.to_dask()` gives the same rows under dask's own schedulers."""

import pickle

import numpy as np
import pytest
from safetensors.numpy import save_file

import tensorql as tql
from tensorql.core.boxes import BLOCK

README_QUERY = "diff ref act where prefix='slat' having max_abs>1e-3"
QUERIES = [
    README_QUERY,
    "diff ref 'act.safetensors' against act select *, error_ratio, quantile_abs(0.9)",
    "diff ref (act | map 'slat.0' to x * 2) having max_abs > 1 limit 1",
    "diff ref act with mask='mask' per axis 0 where name = 'small' expect rmse < 1e-9",
    "stats act group by () select l2, std",
    "list ref order by numel",
    "worst ref act having index[0] < 9 limit 3",
    "heatmap ref act with bins=2",
    "watch act for has_nan",
]


@pytest.fixture
def db(monkeypatch):
    monkeypatch.setattr("tensorql.execution.scan.stage.TASK_ELEMENTS", BLOCK)
    random = np.random.default_rng(0)
    ref = {f"slat.{at}": random.standard_normal(size * BLOCK, np.float32) for at, size in enumerate((66, 2))}
    ref |= {"small": np.ones((2, 3), np.float32), "mask": np.array([1, 0, 1], np.int8)}
    act = {name: values * np.float32(1.01) for name, values in ref.items()}
    act["slat.1"][7] = np.nan
    save_file(act, "act.safetensors")
    db = tql.connect()
    db.ingest(ref, "ref")
    db.ingest(act, "act")
    return db


def test_the_graph_pickles_and_has_edges(db):
    graph = dict(pickle.loads(pickle.dumps(db.query(README_QUERY).to_dask())).dask)
    inputs = {key: len(node.dependencies) for key, node in graph.items()}
    assert sorted(inputs.values()) == [0] * 68 + [1, 5, 64]


def test_threads_give_the_same_bits(db):
    for query in QUERIES:
        result = db.query(query)
        rows, graph = result.rows, pickle.loads(pickle.dumps(result.to_dask()))
        assert rows and repr(graph.compute(scheduler="threads")) == repr(rows), query
        assert repr(graph.compute(scheduler="sync")) == repr(rows), query


def test_a_cluster_gives_the_same_bits(db):
    distributed = pytest.importorskip("distributed")
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with (
        distributed.LocalCluster(n_workers=2, **settings) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        for query in QUERIES[:3]:
            result = db.query(query)
            assert repr(client.compute(result.to_dask()).result()) == repr(result.rows), query


@pytest.mark.parametrize("query", ["why $a $a", "hist $a", "show settings"])
def test_a_statement_that_is_not_one_scan_says_so(query):
    with pytest.raises(tql.TensorQLError, match="no dask graph"):
        tql.connect().query(query, a=np.ones(2)).to_dask()
