"""Every verb applies the shared clauses in the documented order, and no optimiser rule changes a row."""

import math
import operator
import random

import numpy as np
import pytest

import tensorql as tql
from tensorql.core.boxes import BLOCK
from tensorql.core.statuses import BROKEN_STATUSES
from tensorql.planner import footprint, rules

COMPARISONS = {"<": operator.lt, ">": operator.gt, ">=": operator.ge}
# For each verb: its statement, and numeric columns for which a larger value is worse.
VERBS = {
    "list": ("list act", ["numel", "nbytes"]),
    "stats": ("stats act", ["absmax", "l2"]),
    "diff": ("diff ref act", ["max_abs", "rmse"]),
    "why": ("why ref act", ["residual"]),
    "worst": ("worst ref act", ["abs_err", "ref_value"]),
    "hist": ("hist ref act with bins=3", ["count", "hi"]),
    "heatmap": ("heatmap ref act with bins=2", ["max_abs", "col"]),
    "peek": ("peek act 'nan'", ["value"]),
    "watch": ("watch act for max_gt(param=0.5), min_lt(param=-0.5)", ["actual_value"]),
}


def sources(seed, large=0):
    generator = np.random.default_rng(seed)
    names = ["a", "b", "c", "d", "gone", "nan", "reshaped", "same", "turned"]
    ref = {name: generator.normal(size=(3 + at % 2, 5)).astype(np.float32) for at, name in enumerate(names)}
    if large:
        ref["large"] = generator.normal(size=(large, 512)).astype(np.float32)
    act = {name: values.copy() for name, values in ref.items() if name != "gone"}
    for name in "abcd":
        act[name] += generator.normal(size=act[name].shape).astype(np.float32) * 10 ** generator.uniform(
            -3, 0
        )
    if large:
        act["large"][-1] += 0.25
    act["nan"][1, 2] = np.nan
    act |= {
        "reshaped": np.ones(7, np.float32),
        "turned": ref["turned"].T.copy(),
        "new": np.ones(2, np.float32),
    }
    return ref, act


def stored(seed, large=0):
    db = tql.connect()
    for name, source in zip(("ref", "act"), sources(seed, large)):
        db.ingest(source, name)
    return db


def has_no_value(value):
    return value is None or math.isnan(value)


def compares_as(row, column):
    """A broken row's error is the worst there is. Any other absent value is unknown, given as None."""
    if not has_no_value(row[column]):
        return row[column]
    return math.inf if row.get("status") in BROKEN_STATUSES else None


def random_clauses(chance, verb, rows):
    column, names = chance.choice(VERBS[verb][1]), sorted({row["name"] for row in rows})
    present = sorted({row[column] for row in rows if not has_no_value(row[column])})
    at = chance.randrange(len(present))
    tests = {
        "names": chance.sample(names, chance.randint(1, len(names))),
        "bound": (chance.choice(list(COMPARISONS)), (present[at] + present[at - 1]) / 2),
    }
    tests = {kind: test for kind, test in tests.items() if chance.random() < 0.6}
    return column, tests, chance.choice([None, "asc", "desc"]), chance.choice([None, 0, 1, 3, 6])


def written(verb, column, tests, order, limit):
    parts = []
    if "names" in tests:
        parts.append(f"name in ({', '.join(map(repr, tests['names']))})")
    if "bound" in tests:
        parts.append(f"{column} {tests['bound'][0]} {tests['bound'][1]!r}")
    text = VERBS[verb][0] + (f" having {' and '.join(parts)}" if parts else "")
    text += f" order by {column} {order}" if order else ""
    return text + ("" if limit is None else f" limit {limit}")


def by_hand(verb, rows, column, tests, order, limit):
    if "names" in tests:
        rows = [row for row in rows if row["name"] in tests["names"]]
    if "bound" in tests:
        holds, bound = COMPARISONS[tests["bound"][0]], tests["bound"][1]
        rows = [row for row in rows if (value := compares_as(row, column)) is None or holds(value, bound)]
    if verb == "worst" and limit is None:
        limit = 10
    if order:
        unknown = [row for row in rows if compares_as(row, column) is None]
        known = [row for row in rows if compares_as(row, column) is not None]
        rows = unknown + sorted(known, key=lambda row: compares_as(row, column), reverse=order == "desc")
    return rows[:limit]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("verb", VERBS)
def test_clauses_equal_the_documented_order_over_the_unfiltered_rows(verb, seed):
    db, chance = stored(seed), random.Random(seed)
    rows = db.query(VERBS[verb][0] + (" limit 1000" if verb == "worst" else "")).rows
    if verb == "stats":  # A statistic that leaves out a NaN prints, but is unknown.
        rows = [row | {"absmax": None, "l2": None} if row["n_nan"] else row for row in with_norms(db)]
    for _ in range(25):
        clauses = random_clauses(chance, verb, rows)
        got = db.query(text := written(verb, *clauses)).rows
        shared = ["name"] if verb == "stats" else list(rows[0])
        expected = by_hand(verb, rows, *clauses)
        assert repr([[row[key] for key in shared] for row in got]) == repr(
            [[row[key] for key in shared] for row in expected]
        ), text


def with_norms(db):
    return db.query("stats act select name, n_nan, absmax, l2").rows


@pytest.mark.parametrize(
    ("query", "broken"),
    [
        ("diff ref act having max_abs > 1e30", {"gone", "nan", "reshaped", "turned", "new"}),
        ("why ref act having residual > 1e30", {"gone", "nan", "reshaped", "new"}),
        ("stats act having absmax > 1e30", {"nan"}),
        ("worst ref act having abs_err > 1e30", {"nan"}),
        ("heatmap ref act having max_abs > 1e30", {"nan"}),
        ("peek act 'nan' having value > 1e30", {"nan"}),
        ("watch act for max_gt(param=0) having actual_value > 1e30", {"nan"}),
    ],
)
def test_no_threshold_hides_a_broken_row(query, broken):
    assert {row["name"] for row in stored(0).query(query).rows} >= broken


def test_worst_filters_before_it_counts():
    ref = {"a": np.zeros(BLOCK * 3), "b": np.zeros((BLOCK, 3))}
    act = {"a": ref["a"] + 100, "b": np.arange(BLOCK * 3).reshape(-1, 3) / BLOCK}
    db, last = tql.connect(), BLOCK - 1
    for kernel in ("numpy", "compiled"):
        db.execute(f"set kernel = {kernel}")
        for having, indices in {
            "name = 'b'": [[last, 2], [last, 1], [last, 0]],
            "index[1] = 0": [[last, 0], [last - 1, 0], [last - 2, 0]],
            "index = [5, 1]": [[5, 1]],
            "abs_err < 1 and act_value > 0": [[BLOCK // 3, 1], [BLOCK // 3, 0], [BLOCK // 3 - 1, 2]],
        }.items():
            rows = db.query(f"worst $r $a having {having} limit 3", r=ref, a=act).rows
            assert [(row["name"], row["index"]) for row in rows] == [("b", index) for index in indices]


@pytest.mark.parametrize("rule", rules.RULES, ids=lambda rule: rule.__name__)
def test_switching_a_rule_off_changes_no_row(rule, monkeypatch):
    db, chance, script = stored(0, large=3 * BLOCK // 512), random.Random(1), []
    for verb, (statement, _) in VERBS.items():
        rows = db.query(statement + " select *").rows
        script += [written(verb, *random_clauses(chance, verb, rows)) for _ in range(4)]
    script = [
        "diff ref act where name = 'a'",
        "diff ref act having max_abs > 0 limit 1",
        "diff ref act where name != 'b' select name, pearson, max_ulp, ref_std, quantile_abs(0.5)",
        "diff ref act where name = 'large' per axis 0 having status != 'equal'",
        "diff ref act per axis 0 order by kl desc limit 3",
        "diff ref act group by status",
        "worst ref act where name != 'nan' limit 2",
        *script,
    ]

    monkeypatch.setattr(footprint, "STRIDE_BYTES", 4000)

    def run():
        results = tql.connect().execute(";".join(script))
        plans = [result.explain() for result in tql.connect().execute(script[0])]
        return [repr(result.rows) for result in results], [r.summary["bytes_read"] for r in results], plans

    rows, *work = run()
    monkeypatch.setattr(rules, "RULES", tuple(other for other in rules.RULES if other is not rule))
    rows_without, *work_without = run()
    assert rows_without == rows
    assert work_without != work
