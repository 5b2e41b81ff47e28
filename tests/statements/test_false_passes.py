"""Gates that could pass what they have not seen: each fails, or says what it did not see."""

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.commands import tensorql

import tensorql as tql
from tensorql.core.boxes import BLOCK
from tensorql.shell.shell import Shell

W = np.arange(1, 9, dtype=np.float32)
NAN = W * np.nan


def test_repeated_flags_all_apply():
    np.savez("ref", w=W, b=W), np.savez("act", w=W * 100, b=W)

    def code(*flags):
        return tensorql("diff", "ref.npz", "act.npz", *flags).code

    assert code("--expect", "max_abs < 1e-3 # tight", "--expect", "cosine > 0.99 or true") == 1
    assert code("--expect", "max_abs < 1e3", "--expect", "cosine > 0.99") == 0
    assert code("--expect", "false) or (true", "--expect", "true") == 2
    assert code("--where", "name = 'w'", "--where", "name = 'b'") == 1
    assert code("--where", "name = 'b'", "--where", "ndim = 1") == 0
    hooks = ["hook-diff", "--reference", "ref.npz", "--actual", "act.npz"]
    assert tensorql(*hooks, "--fail-max-abs", "1", "--fail-max-abs", "1e9").code == 1
    assert tensorql(*hooks, "--actual", "ref.npz").code == 2
    assert tensorql("--junit", "out.xml", *hooks).code == 2
    for flags in (["--param", "x=1", "--param", "x=2"], ["--format", "csv", "--format", "json"]):
        assert "given more than once" in tensorql(*flags, "-c", "list 'ref.npz'").err


@pytest.mark.parametrize("script", ["", ";", "-- parity diff a b expect bitwise"])
def test_a_script_with_no_statement_is_an_error(script, tmp_path):
    code, _, err = tensorql("--quiet", "-c", script, "--junit", "out.xml")
    assert code == 2 and "no statements" in err
    assert "<error" in (tmp_path / "out.xml").read_text()


def test_quiet_keeps_warnings_and_a_junit_report_needs_a_gate():
    np.savez("ref", w=W)
    err = tensorql("--quiet", "-c", "list 'ref.npz' where name = 'x'", "--junit", "out.xml").err
    assert "selects none" in err and "judges nothing" in err


@pytest.mark.parametrize("end", ["\r", "\r\n", "\x85", "\u2028"])
def test_a_comment_ends_with_any_line_end(end):
    (result,) = tql.connect().execute(f"# parity{end}diff $r $a -- all{end}expect bitwise", r=W, a=NAN)
    assert result.passed is False


def series(present, empty=()):
    for step, rank in (*present, *empty):
        save_file({} if (step, rank) in empty else {"w": W}, f"s{step}-r{rank}.safetensors")
    db = tql.connect()
    db.execute("let run = 's{step}-r{rank}.safetensors'")
    return db


GRID = {(step, rank) for step in range(3) for rank in range(2)}


@pytest.mark.parametrize("as_empty_files", [False, True])
@pytest.mark.parametrize("gone", [{(2, 1)}, {(1, 1)}, {(1, 1), (2, 1)}, {(2, 0)}], ids=str)
def test_a_rank_that_vanishes_is_missing(gone, as_empty_files):
    db = series(GRID - gone, gone if as_empty_files else ())
    rows = db.query("diff run across step expect bitwise select step, rank, status").rows
    assert {tuple(row.values()) for row in rows} == {(*place, "missing") for place in gone}
    watch = "watch run for change_too_large where step > 0"
    assert db.query(f"{watch} expect not hit").passed is False
    rows = db.query(watch).rows
    assert {(row["step"], row["rank"], row["error_code"]) for row in rows} == {(*place, 16) for place in gone}
    assert db.query("diff run across rank expect bitwise").passed is False


def test_one_tensor_that_vanishes_fails_a_watch_gate():
    np.savez("s0", w=W, v=W), np.savez("s1", w=W)
    db, query = tql.connect(), "watch 's{step}.npz' for change_too_large where step = 1"
    assert not db.query(query).rows and "'v [step=1]'" in db.query(query).warnings[0]
    assert db.query(f"{query} expect not hit").passed is False


def test_an_empty_step_or_rank_is_missing():
    db = series([(0, 0), (1, 0)], [(2, 0), (0, 1)])
    db.execute("ingest run as stored")
    for name in ("run", "stored"):
        for sides in (f"{name}[rank=0] across step", f"{name}[rank=0, step=0] {name}[rank=0]"):
            assert [(r["step"], r["status"]) for r in db.query(f"diff {sides} expect bitwise")] == [
                (2, "missing")
            ]
        rows = db.query(f"diff {name}[step=0] across rank expect bitwise").rows
        assert [(row["rank"], row["status"]) for row in rows] == [(1, "missing")]


def test_a_late_rank_is_extra_and_ranks_may_have_steps_of_their_own():
    db = series([(0, 0), (2, 0), (1, 1), (3, 1), (9, 2)])
    result = db.query("diff run across step expect bitwise")
    assert result.passed and "w [step=9, rank=2]" in result.warnings[0]
    rows = series([(2, 3)]).query("diff run across step expect bitwise").rows
    assert [(row["rank"], row["status"]) for row in rows] == [(3, "extra")]


@pytest.mark.parametrize("way", ["query", "planned ahead", "execute", "shell"])
@pytest.mark.parametrize("gate", ["diff 'ref.npy' act expect max_abs < 1", "stats act expect n_nan = 0"])
def test_a_gate_sees_a_write_through_a_memory_map(gate, way):
    np.save("ref.npy", W)
    mapped = np.lib.format.open_memmap("act.npy", "w+", W.dtype, W.shape)
    mapped[:] = W
    shell = Shell()
    shell.db.execute("let act = 'act.npy' | rename 'act' to 'ref'")
    planned = [shell.db.query(gate), shell.db.query(gate)]
    ways = {
        "query": lambda: shell.db.query(gate),
        "planned ahead": planned.pop,
        "execute": lambda: shell.db.execute(f"{gate.partition(' expect')[0]}; {gate}")[1],
        "shell": lambda: next(shell.run(gate, {})),
    }
    assert ways[way]().passed is True
    mapped[:] = np.nan
    assert ways[way]().passed is False


def test_ten_gates_in_a_script_read_once_and_a_later_query_reads_anew():
    np.savez("ref", w=W), np.savez("act", w=W)
    db, query = tql.connect(), "diff 'ref.npz' 'act.npz'"
    script = "".join(f"{query} expect max_abs < {limit + 1}; let x = 'ref.npz';" for limit in range(10))
    for _ in range(2):
        assert sum(result.summary["bytes_read"] for result in db.execute(script)) == 2 * W.nbytes
    assert db.query(f"{query} having max_abs > 1").summary["bytes_read"] == 2 * W.nbytes


@pytest.mark.parametrize("group", ["", "group by ()"])
@pytest.mark.parametrize(
    "gate", ["zero_pct < 50", "range_pct(1000, inf) < 1", "n_neg = 0", "n_inf = 0", "true"]
)
def test_a_nan_fails_a_stats_gate_that_does_not_ask_about_it(gate, group):
    db, tensors = tql.connect(), {"fine": W, "w": np.append(W, np.nan)}
    result = db.query(f"stats $a {group} expect {gate}", a=tensors)
    assert result.passed is False and "worst is w: nonfinite" in str(result)
    assert db.query(f"stats $a {group} expect {gate} and n_nan < 2", a=tensors).passed
    assert db.query(f"stats $a {group} with finite_only = true expect {gate}", a=tensors).passed


BIAS_ONLY = "case when name like '*.bias' then 1e-3 end"


@pytest.mark.parametrize(
    "gate",
    [
        "why $r $a expect not (residual > 1e-3)",
        f"diff $r $a expect not max_abs > {BIAS_ONLY}",
        f"diff $r $a expect (max_abs > 2 * {BIAS_ONLY}) = false",
        f"diff $r $a expect max_abs not between {BIAS_ONLY} and inf",
        f"diff $r $a select {BIAS_ONLY} as tol expect not max_abs > tol",
        f"diff $r $a group by () expect not max_abs > max({BIAS_ONLY})",
        f"diff $r $a group by {BIAS_ONLY} expect not max_abs > {BIAS_ONLY}",
        "diff $r $a expect not case when ndim = 1 then max_abs > 1e-3 else null end",
    ],
)
def test_not_does_not_turn_no_value_into_a_pass(gate):
    ref, act = ({"w": side} for side in np.random.default_rng(0).normal(size=(2, 8, 8)))
    assert tql.connect().query(gate, r=ref, a=act).passed is False


def test_null_fails_a_gate_and_is_left_out_of_filters_and_sums():
    db, tensors = tql.connect(), {"h.3.bias": W, "emb": W}
    assert db.query("list $a where name = 'emb' expect not layer = 3", a=tensors).passed is False
    assert [row["name"] for row in db.query(f"stats $a having max > {BIAS_ONLY}", a=tensors)] == ["h.3.bias"]
    assert db.query(f"list $a group by () expect sum({BIAS_ONLY}) = 1e-3", a=tensors).passed


@pytest.mark.parametrize(
    ("test", "hint"),
    [("nan > 0", "n_nan"), ("max = NaN", "n_nan"), ("not inf = 0", "n_inf"), ("nan + inf > 0", "n_nan")],
)
def test_nan_and_inf_are_not_taken_for_columns(test, hint):
    with pytest.raises(tql.TensorQLError, match=hint):
        tql.connect().query(f"stats $a having {test}", a=W)


def test_rel_err_holds_where_the_difference_overflows():
    ref, act = np.zeros((2, BLOCK + 2))
    ref[[0, -2, -1]], act[[0, -2, -1]] = (1e308, 1.2e308, 1.5e308), (-1e308, -1e308, -1.5e308)
    assert tql.connect().query("diff $r $a select rel_err", r=ref, a=act).rows == [{"rel_err": 2.0}]


@pytest.mark.parametrize(("verb", "gate"), [("diff", "max_abs = 0"), ("why", "residual = 0")])
def test_the_verdict_gives_the_share_that_was_compared(verb, gate):
    def run(act, clauses):
        return tql.connect().query(f"{verb} $r $a {clauses} expect {gate}", r={"w": W, "v": W}, a=act)

    result = run({"w": W, "q": np.ones(16)}, "allow missing, extra")
    assert result.passed and result.summary["compared_pct"] == 25
    assert "compared 25% of the elements, in 1 of 3 tensors" in str(result)
    holed = np.append(W[:4], NAN[4:])
    assert "compared 75% of the elements" in str(run({"w": W, "v": holed}, "with finite_only = true"))
    assert "compared" not in str(run({"w": W, "v": W}, "allow missing"))


@pytest.mark.parametrize("statement", ["list $a", "why $a $a", "watch $a for has_nan"])
def test_every_gate_warns_that_it_compared_nothing(statement):
    result = tql.connect().query(f"{statement} where name = 'x' expect true", a=W)
    assert result.passed is False and "the gate fails because nothing was compared" in result.warnings
