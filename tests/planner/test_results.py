"""Results that are queried again: `from`, `let`, `in`, and other engines."""

import os
import random
import statistics

import numpy as np
import pytest
from safetensors.numpy import save_file

import tensorql as tql
from tensorql.formats.source import open_source
from tensorql.language.parser import parse

RNG = np.random.default_rng(16)
REF = {f"h.{n}.{part}": RNG.normal(size=(3, 5)).astype("f4") for n in range(4) for part in ("q", "k", "v")}
ACT = {
    name: w + RNG.normal(0, 10.0 ** -(at % 4 + 1), w.shape).astype("f4")
    for at, (name, w) in enumerate(REF.items())
}
ACT["h.0.k"] = REF["h.0.k"]
ACT["h.1.q"][0, 0], ACT["h.1.v"][1, 1] = np.nan, np.inf
ACT["h.2.k"], ACT["added"] = ACT["h.2.k"].T.copy(), np.ones(2, "f4")
del ACT["h.2.v"]
BROKEN = {"h.1.q", "h.1.v", "h.2.k", "h.2.v", "added"}


@pytest.fixture(scope="module")
def db():
    with tql.connect(os.devnull) as db:
        db.execute("let ref = $ref; let act = $act", ref=REF, act=ACT)
        yield db


CATALOG_TESTS = ["layer != 2", "layer > 0 and name like '*q'", "ndim = 2", "prefix = 'h.1'", "layer = 9"]
STATEMENTS = {
    "diff ref act": ["rel_l2", "max_abs", "cosine", "n_diff", "bias", "act_max", "sqnr", "mismatch_pct"],
    "diff ref act allow extra with atol = 0.01": ["rel_l2", "n_mismatch", "rmse", "ref_std"],
    "diff ref act per axis 0": ["rel_l2", "max_abs", "n_diff"],
    "stats act": ["mean", "std", "n_nan", "absmax", "kurtosis"],
    "list act": ["numel", "nbytes"],
    "why ref act": ["residual"],
}


def random_clauses(rng, statement):
    def metric():
        return rng.choice(STATEMENTS[statement])

    def test(column):
        text = f"{column()} {rng.choice(['<', '>', '<=', '!='])} {rng.choice([0, 1e-3, 0.05, 0.999, 15])}"
        return rng.choice([text, text, f"not {text}", f"{column()} is null", f"abs({column()}) > 0.01"])

    is_why = statement.startswith("why")
    keys = rng.choice(
        [None, None, "cause"] if is_why else [None, None, "layer", "pattern", "layer % 2", "()"]
    )

    def column():
        aggregate = f"{rng.choice(['min', 'max', 'avg', 'sum', 'median', 'count'])}({metric()})"
        return metric() if keys is None or (rng.random() < 0.5 and not is_why) else aggregate

    first = "name" if keys is None else "count()" if keys == "()" else keys
    clauses = {
        "where": not is_why and rng.choice(CATALOG_TESTS),
        "expect": test(column),
        "having": f"{test(column)} {rng.choice(['and', 'or'])} {test(column)}",
        "order by": f"{column()} {rng.choice(['asc', 'desc'])}, {first}",
        "limit": str(rng.randrange(6)),
        "select": f"{first}, {column()} as a, round({column()} * 2, 3) as b",
    }
    chosen = {key: text for key, text in clauses.items() if text and rng.random() < 0.45}
    return " ".join(f"{key} {text}" for key, text in {**chosen, "group by": keys}.items() if text)


def outcome(result):
    gate = result._answer.gate
    return repr(
        (result.rows, result.passed, gate and (gate.n_judged, gate.n_failed, gate.vacuous, gate.culprit))
    )


@pytest.mark.parametrize("statement", STATEMENTS)
@pytest.mark.parametrize("thorough", [False, pytest.param(True, marks=pytest.mark.heavy)])
def test_clauses_mean_the_same_over_a_result(db, statement, thorough):
    rng, verdicts, n_rows = random.Random(f"{statement}{thorough}"), set(), 0
    db.execute(f"let kept = {statement}")
    for _ in range(25 if thorough else 7):
        clauses = random_clauses(rng, statement)
        direct = db.query(f"{statement} {clauses}")
        sources = [f"({statement})", f"(from ({statement}))", *["kept"] * ("kurtosis" not in clauses)]
        for source in sources if thorough else [rng.choice(sources)]:
            assert outcome(db.query(f"from {source} {clauses}")) == outcome(direct), (source, clauses)
        verdicts.add(direct.passed)
        n_rows += len(direct)
    assert n_rows and False in verdicts


@pytest.mark.parametrize("select", ["", "select name, rel_l2, act_mean"])
def test_broken_rows_stay_broken_and_unknown_values_unknown(db, select):
    db.execute(f"let once = diff ref act {select}; let again = from once order by name desc")

    def names(clauses):
        return {row["name"] for row in db.query(f"from again {clauses} select name")}

    assert names("where rel_l2 > 1e9") == names("expect true") == BROKEN
    assert not names("where rel_l2 < 1e9") & BROKEN
    assert names("where act_mean > 1e9") == {"h.1.q", "h.1.v", "h.2.v"}
    assert db.query("from again where layer in (0, 3) expect rel_l2 < 1").passed
    assert not db.query("from again where layer = 9 expect rel_l2 < 1").passed
    assert db.query("select median(rel_l2) as m from again").rows == [{"m": None}]


def test_a_group_pools_only_the_rows_that_the_inner_statement_kept(db):
    errors = {
        name: np.linalg.norm(ACT[name] - w) / np.linalg.norm(w)
        for name, w in REF.items()
        if name not in BROKEN
    }
    kept = [name for name, error in errors.items() if 0 < error < 0.05]
    r, a = (np.stack([side[name] for name in kept]).astype(float) for side in (REF, ACT))
    expected = [
        len(kept),
        np.linalg.norm(a - r) / np.linalg.norm(r),
        statistics.median(errors[n] for n in kept),
    ]
    clauses = "group by () select count(), rel_l2, median(rel_l2)"
    for text in (
        f"from (diff ref act having rel_l2 > 0 and rel_l2 < 0.05 order by name desc) {clauses}",
        f"diff ref act where rel_l2 > 0 and rel_l2 < 0.05 {clauses}",
    ):
        assert list(db.query(text).rows[0].values()) == pytest.approx(expected, rel=1e-6)


def test_a_named_result_is_never_read_again(tmp_path):
    save_file(ACT, path := tmp_path / "act.safetensors")
    with tql.connect(tmp_path / "store.zarr") as db:
        db.ingest(REF, "ref")
        expected = db.query("diff ref $p having rel_l2 > 0.05 select name, sqnr, act_std, kl", p=path).rows
        db.execute("set shortcuts = false; let bad = diff ref $p having rel_l2 > 0.05 and kl >= 0", p=path)
        path.unlink()
        assert "freed" in str(db.query("drop ref"))
        again = db.query("select name, sqnr, act_std, kl from bad")
        assert again.rows == again.to_dask().compute() == expected
        assert again.summary["bytes_read"] == 0 and list(db) == []
        with pytest.raises(tql.TensorQLError, match="bad was made without 'top1'"):
            db.query("from (from bad) order by top1")


def test_in_chooses_what_is_read(db):
    db.execute("set shortcuts = false; let bad = diff ref act having rel_l2 > 0.05")
    bad = [row["name"] for row in db.query("from bad") if row["name"] in REF]
    named, inline = (
        db.query(f"stats ref where name in {s}") for s in ("bad", "(diff ref act having rel_l2 > 0.05)")
    )
    assert [row["name"] for row in named] == bad and inline.rows == named.rows
    assert named.summary["bytes_read"] == 60 * len(bad) < inline.summary["bytes_read"]
    assert {row["name"] for row in db.query("list ref where name not in bad")} == REF.keys() - set(bad)
    layers = db.query("list ref where layer in (select layer from diff ref act where status = 'shape')")
    assert [row["name"] for row in layers] == ["h.2.k", "h.2.q", "h.2.v"]
    assert "12 of 12 tensors" in inline.explain()
    db.execute("set shortcuts = true")


def test_an_outer_clause_gets_the_earlier_rows_that_born_needs(db):
    sound = {name: np.full(8, 2.0, "f4") for name in "abc"}
    sides = {"r": open_source(sound).with_columns(seq=range(3)), "a": sound | {"b": sound["b"] * 2}}
    inner = "diff $r $a where name = 'b'"
    for text in (f"{inner} select born", f"from (from ({inner})) select born"):
        assert db.query(text, **sides).rows == [{"born": True}]


def test_an_inner_gate_keeps_its_verdict(db):
    gate = "diff ref act expect rel_l2 < 0.05 label 'port'"
    for text in (f"from ({gate}) group by layer limit 0", f"let failed = {gate}"):
        assert (db.query(text).passed, db.query(text).label) == (False, "port")


def test_a_subquery_is_part_of_the_dask_graph(db):
    result = db.query(
        "from (diff ref act where name in (list ref limit 7) having rel_l2 > 0.01) group by layer"
    )
    assert result.to_dask().compute(scheduler="sync") == result.rows != []


@pytest.mark.parametrize(
    "text",
    [
        "let x = stats",
        "let x = diff | keep 'a'",
        "let x = list[step=1]; let y = from",
        "diff ref from limit 1",
        "diff plot ls against describe",
        "diff 'a' from",
        "list ref where layer in (worst, from) and why = from order by diff = list desc",
        "list ref where layer in (worst and why)",
    ],
)
def test_new_keywords_are_still_names(text):
    assert all(statement.source is None and not statement.plot for statement in parse(text))


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e200, 0), (1e-200, 0), (1, 1e9)])
def test_kurtosis_matches_its_definition_across_blocks_and_groups(scale, shift):
    parts = [RNG.standard_t(5, 140_000) + shift, RNG.exponential(size=99) * 40 + shift]
    db = tql.connect(os.devnull)
    tensors = {"a": parts[0] * scale, "b": parts[1] * scale}
    found = [
        *db.query("stats $s select kurtosis", s=tensors),
        *db.query("stats $s group by () select kurtosis", s=tensors),
    ]
    centred = [(x - shift) - (x - shift).mean() for x in (*parts, np.concatenate(parts))]
    expected = [np.mean(x**4) / np.mean(x**2) ** 2 - 3 for x in centred]
    assert [row["kurtosis"] for row in found] == pytest.approx(expected, rel=1e-9)
    assert db.query("stats $s select kurtosis", s={"flat": np.ones(4)}).rows == [{"kurtosis": None}]


@pytest.mark.heavy
def test_duckdb_and_polars_query_a_result(db):
    duckdb, polars = pytest.importorskip("duckdb"), pytest.importorskip("polars")
    result, nothing = db.query("diff ref act"), db.query("diff ref act limit 0")
    expected = [row["name"] for row in result if row["rel_l2"] is None or row["rel_l2"] > 0.05]
    found = duckdb.sql("select name from result where rel_l2 is null or rel_l2 > 0.05").fetchall()
    assert [name for (name,) in found] == expected
    assert duckdb.sql("select count(*) from result a join result b using (name)").fetchall() == [
        (len(result),)
    ]
    assert polars.DataFrame(result).to_dicts() == result.to_polars().to_dicts() == result.rows
    assert polars.DataFrame(nothing).schema == polars.DataFrame(result).schema
    for x, digits in [(2.5, 0), (-0.125, 2), (1250.0, -2), (1e300, 20), (0.49999999999999994, 0)]:
        ours = db.query("select round($x, $d) as r, -7 % 4 as m from ref limit 1", x=x, d=digits).rows[0]
        assert [tuple(ours.values())] == duckdb.execute(
            "select round(?::double, ?), -7 % 4", [x, digits]
        ).fetchall()
