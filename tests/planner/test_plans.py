"""What metrics declare, and what `explain` prints."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import tensorql as tql
from tensorql.aggregations.covariance import Covariance
from tensorql.aggregations.registry import DIFF_METRICS, STATS_METRICS, Metric

SIDES = {"ref": {"w": np.arange(6.0), "b": np.ones(2)}, "act": {"w": np.arange(6.0) * 2, "b": np.ones(2)}}


def called(name, metric):
    return f"{name}({', '.join(['0.5'] * len(metric.arguments))})" if metric.arguments else name


@pytest.mark.parametrize("name", [*DIFF_METRICS, *(f"act_{name}" for name in STATS_METRICS)])
def test_each_metric_alone_has_what_it_needs(name):
    column = called(name, DIFF_METRICS.get(name) or STATS_METRICS[name[4:]])
    query = "diff $ref $act against $act where name = 'w' select "
    (alone,) = tql.connect().query(f"{query} {column} as it", **SIDES).rows
    (among,) = tql.connect().query(f"{query} *, {column} as it", **SIDES).rows
    assert alone["it"] == among["it"]


def test_a_metric_may_branch_on_its_data(monkeypatch):
    def spread_if_different(m):
        return m.fields(Covariance())["m2_a"] if m["max_d"].any() else m["max_d"]

    def peak_if_different(m):
        return m["max_a"] if m["max_d"].any() else m["max_d"]

    monkeypatch.setitem(
        DIFF_METRICS, "spread", Metric("", spread_if_different, needs=lambda _: [Covariance()])
    )
    monkeypatch.setitem(DIFF_METRICS, "peak", Metric("", peak_if_different))
    for column, expected in {"spread": [0, 70], "peak": [1, 10]}.items():
        rows = tql.connect().query(f"diff $ref $act order by name select {column}", **SIDES).rows
        assert [row[column] for row in rows] == expected
    monkeypatch.setitem(DIFF_METRICS, "spread", Metric("", spread_if_different))
    with pytest.raises(LookupError, match="Covariance.*needs"):
        tql.connect().execute("diff $ref $act select spread", **SIDES)


def test_explain_prints_sources_views_predicates_and_costs():
    db = tql.connect()
    db.ingest(SIDES["ref"], "ref")
    save_file({f"module.{name}": values for name, values in SIDES["act"].items()}, "act.safetensors")
    plan = db.query(
        "diff ref ('act.safetensors' | rename 'module.*' to '*') where name = 'w' having max_abs > 1e-3 "
        "order by rmse desc limit 2 select name"
    ).explain()
    assert [" ".join(line.split()) for line in plan.splitlines()[:11]] == [
        "Project name",
        "Limit 2",
        "Sort rmse desc",
        "Filter max_abs > 0.001",
        "Diff",
        "Aggregate scan for Differences with numpy; 1 task, 96 B",
        "Filter name = 'w' 1 of 2 tensors",
        "Join by name 2 tensors",
        "Stored ref 2 tensors",
        "View rename 'module.*' to '*' 2 tensors",
        "File 'act.safetensors' 2 tensors",
    ]
    indents = [len(line) - len(line.lstrip()) for line in plan.splitlines()[:11]]
    assert indents == [0, 2, 4, 6, 8, 10, 12, 14, 16, 16, 18]
