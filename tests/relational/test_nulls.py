"""A condition on a null is null, as in SQL. One on a broken tensor's metric keeps its row."""

import itertools
import random

import duckdb
import numpy as np
import pytest

import tensorql as tql
from tensorql.formats.source import open_source

ONE = np.ones(2, np.float32)
ROWS = [
    (f"{stem}{number}", layer, kind, slot)
    for number, ((stem, layer), kind, slot) in enumerate(
        itertools.product(
            [("h.1.w", 1), ("h.5.w", 5), ("emb", None)], ["param", "output", None], [0, 2, None]
        )
    )
]
ATOMS = [
    "layer > 3", "layer = 1", "layer != 1", "layer in (1, 2)", "layer not in (5, 7)", "layer between 0 and 2",
    "layer not between slot and 3", "layer in (slot, 5)", "layer not in (slot + 1, 7)", "layer + slot < 4",
    "kind = 'param'", "kind like 'p%'", "kind not like '%put'", "kind not in ('param')", "kind is null",
    "slot is not null", "(layer > slot) is null", "abs(-layer) >= 5", "true", "false",
    "case when layer > 3 then 1 when not (slot = 0) then 2 end = 2",
    "layer in (select slot + 1 from $t)", "layer not in (select slot + 1 from $t)",
    "layer not in (select slot + 1 from $t where slot is not null)",
    "layer not in (select slot from $t where slot > 9)",
]  # fmt: skip


def random_condition(rng, depth):
    if depth == 0:
        return rng.choice(ATOMS)
    joined = f"({random_condition(rng, depth - 1)}) {rng.choice(['and', 'or'])} ({random_condition(rng, 0)})"
    return f"not ({joined})" if rng.random() < 0.5 else joined


@pytest.mark.parametrize("seed", range(4))
def test_conditions_agree_with_duckdb(seed):
    source = open_source({name: ONE for name, *_ in ROWS})
    by_name = {row[0]: row for row in ROWS}
    ordered = [by_name[name] for name in source.catalog.name]
    slots = [-1 if row[3] is None else row[3] for row in ordered]
    snapshot = source.with_columns(kind=[row[2] for row in ordered], slot=slots)
    oracle = duckdb.connect()
    oracle.execute("create table t (name text, layer int, kind text, slot int)")
    oracle.executemany("insert into t values (?, ?, ?, ?)", ROWS)
    rng = random.Random(seed)
    db = tql.connect()

    def names(clause):
        return {row["name"] for row in db.query(f"list $t {clause} select name", t=snapshot).rows}

    for _ in range(25):
        test = random_condition(rng, rng.randrange(4))
        expected = dict(oracle.execute(f"select name, {test.replace('$t', 't')} from t").fetchall())
        true = {name for name, value in expected.items() if value}
        rows = db.query(f"list $t select name, {test} as value", t=snapshot).rows
        assert {row["name"]: row["value"] for row in rows} == expected, test
        assert names(f"where {test}") == names(f"having {test}") == true, test
        assert names(f"expect {test}") == expected.keys() - true, test


@pytest.mark.parametrize(
    ("test", "is_kept"),
    [
        ("not mean > 0", True),
        ("not (layer > 3 and mean > 0)", True),
        ("not (layer > 3 or mean > 0)", False),
        ("layer > 3 or mean > 0", True),
        ("layer > 3 and mean > 0", False),
        ("not not (layer > 3 and mean > 0)", False),
        ("mean not between layer and 3", True),
    ],
)
def test_a_broken_row_stays_if_some_value_of_its_metric_would_keep_it(test, is_kept):
    result = tql.connect().query(f"stats $t having {test}", t={"emb": np.array([1, np.nan])})
    assert len(result.rows) == is_kept


@pytest.mark.parametrize(
    ("script", "n_lost"),
    [
        ("diff $t $t where not layer = 3 expect max_abs = 0", 2),
        ("stats $t where layer not in (3) and name != 'head' group by layer expect absmax < 2", 1),
        ("list $t where layer != 3 expect numel = 2", 2),
        ("watch $t for has_nan where not layer = 3 expect not hit", 2),
        ("from (diff $t $t) where not layer = 3 expect max_abs = 0", 2),
        ("let kept = diff $t $t where not layer = 3; from kept expect max_abs = 0", 2),
        ("diff $t $t where not layer = 3 or layer is null expect max_abs = 0", 0),
        ("diff $t $t where layer = 1 expect max_abs = 0", 0),
    ],
)
def test_a_gate_counts_the_rows_that_a_negated_null_left_out(script, n_lost):
    tensors = dict.fromkeys(["emb", "head", "h.1.w", "h.3.w"], ONE)
    result = tql.connect().execute(script, t=tensors)[-1]
    warnings = [warning for warning in result.warnings if "met a null" in warning]
    assert result.passed
    assert [f"judge {n_lost} row" in warning for warning in warnings] == [True] * bool(n_lost)
