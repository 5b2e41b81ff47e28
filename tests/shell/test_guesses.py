"""What people type before they have read the manual either works, or gets a hint that does."""

import os
import re

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.terminal import ENTER, Terminal

import tensorql as tql
from tensorql.core.errors import did_you_mean

SHAPE = (1, 3, 4)
REF = {name: np.arange(1, 13, dtype="f4").reshape(SHAPE) for name in ("h.0.x", "h.1.y", "h.2.y", "lm_head")}
ACT = {name: w * np.float32(1 + at / 25) for at, (name, w) in enumerate(REF.items())}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guesses")
    for step, tensors in ((10, REF), (200, ACT)):
        for path in (f"ckpt-{step}", f"saved/v2_{step}", f"trainer/checkpoint-{step}/model"):
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            save_file(tensors, folder / f"{path}.safetensors")
    with tql.connect(folder / "tensorql.zarr") as db:
        for name, tensors in (("ref", REF), ("act", ACT), ("base", REF), ("tuned", ACT)):
            db.ingest(tensors, name)
    return folder


@pytest.fixture
def db(home, monkeypatch):
    monkeypatch.chdir(home)
    with tql.connect("tensorql.zarr") as db:
        yield db


def pasted(typed, hint):
    """A hint is a whole statement, or a path to put in place of the one that was typed."""
    if path := re.search(r"series, write ('.*')", hint):
        return re.sub("'.*'", path[1], typed)
    return hint.partition("try: ")[2]


# What is typed, whether it needs a hint, and what the screen then shows.
IN_THE_SHELL = [
    ("ls", False, "4 rows"),
    ("show tables", False, "tuned"),
    ("describe ref", False, "[1,3,4]"),
    ("help across", False, "diff SNAP across step"),
    ("help dequantize", False, "dequantize(x, scale, zero=0"),
    ("diff ref vs act", True, "3 differs"),
    ("top 3", True, "3 rows"),
    ("diff ref act top 3", True, "3 rows"),
    ("diff ref act where rel_l2 > 0.05", False, "2 rows"),
    ("diff ref act where name ~ 'x'", True, "1 tensor · 1 equal"),
    ("diff ref act per token", True, "12 rows"),
    ("where rel_l2 > 0.05", True, "6 rows"),
    ("plot diff ref act group by layer", False, "rel_l2 by layer"),
    ("plot ref act", True, "rel_l2 by name"),
    ("peek ref act 'lm_head'", False, "ref_value"),
    ("worst ref act 'lm_head'", True, "10 rows · 1 tensor"),
    ("diff ref act allow missing allow extra", False, "3 differs"),
    ("diff ref 'ckpt-*.safetensors'", True, "8 tensors"),
    ("diff ref 'saved'", True, "8 tensors"),
    ("stats (tuned - base)", True, "1.44"),
    ("plot", True, "std by name"),
]


@pytest.mark.heavy
def test_every_guess_in_a_real_terminal(home):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("TENSORQL")}
    env = {**inherited, "TENSORQL_HISTORY": str(home / "history"), "TERM": "xterm-256color"}
    shell = Terminal(cwd=home, env=env, columns=130, rows=50)

    def enter(text):
        shell.type("\x0c")
        shell.wait_until(lambda: shell.text == "tql>")
        shell.type(text + ENTER)
        shell.wait_until(lambda: shell.line == "tql> " and shell.screen.cursor.y > 1)
        return shell.text

    try:
        shell.type("", line="tql> ")
        for typed, needs_hint, shown in IN_THE_SHELL:
            screen = enter(typed)
            assert ("error:" in screen) == needs_hint, screen
            if needs_hint:
                screen = enter(pasted(typed, re.search("hint: .*", screen)[0]))
            assert shown in screen and "error:" not in screen, screen
        assert "did you mean" not in enter("diff ref act order by effective_rank")
    finally:
        shell.process.close(force=True)
    alone = Terminal("-c", "help", cwd=home, env=env)
    alone.type("", shows="plot STATEMENT")
    assert alone.exit_code() == 0


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("compare ref with act top 2 by max_abs", "diff ref act order by max_abs desc limit 2"),
        ("diff ref, act", "diff ref act"),
        ("diff ckpt-10.safetensors ./ckpt-200.safetensors", "diff ref act"),
        ("summarize ref | head -2", "stats ref limit 2"),
        ("select distinct pattern from ref", "list ref group by pattern select pattern"),
        ("select name n, from ref", "list ref select name as n"),
        ("with b as (diff ref act) select count(*) from b", "list ref select count()"),
        ("create table t as list ref limit 1", "list ref limit 1"),
        ("diff ref act rel_l2 > 5%", "diff ref act having rel_l2 > 0.05"),
        ("diff ref act --atol 1 --rtol 0.01", "diff ref act with atol = 1, rtol = 0.01"),
        ("diff ref act sort by rmse descending nulls last", "diff ref act order by rmse desc"),
        ("diff ref act per layer", "diff ref act group by layer"),
        ("list ref where layer = 0 or layer = 1 where layer > 0", "list ref where layer = 1"),
        ("list ref where name !~ 'x vs top 3' && layer in [1]", "list ref where layer = 1"),
        ("list ref # a vs b\n  filter 0 < layer < 2", "list ref where layer = 1"),
        ("hist ref 'lm_'", "hist ref where name = 'lm_head'"),
        ("peek ref 'lm'", "peek ref 'lm_head'"),
        ("show ref", "list ref"),
        (".tables", "show snapshots"),
        ("list 'trainer/*/model.safetensors'", "list 'ckpt-{step}.safetensors'"),
    ],
)
def test_a_pasted_hint_gives_what_was_meant(db, typed, meant):
    with pytest.raises(tql.TensorQLError) as caught:
        db.execute(typed)
    assert db.execute(pasted(typed, caught.value.hints[0]))[-1].rows == db.query(meant).rows != []


FILE = "'ckpt-10.safetensors'"


@pytest.fixture
def own_db():
    save_file(REF, FILE.strip("'"))
    with tql.connect() as db:
        db.ingest(REF, "ref")
        db.ingest(ACT, "act")
        yield db


def offered(db, typed):
    with pytest.raises(tql.TensorQLError) as caught:
        db.execute(typed)
    return [hint.removeprefix("try: ") for hint in caught.value.hints if hint.startswith("try: ")]


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        (f"create table m as select * from {FILE}", f"ingest {FILE} as m"),
        (f"create table m as (from read_safetensors({FILE}))", f"ingest {FILE} as m"),
        (
            "create table if not exists m as select * from ref where numel > 0",
            "ingest ref as m where numel > 0",
        ),
        (f"create or replace table m as {FILE}", f"ingest {FILE} as m replace"),
        (f"copy m from {FILE}", f"ingest {FILE} as m"),
        (f"insert into m select * from {FILE}", f"ingest {FILE} as m"),
        (f"create view m as select * from {FILE}", f"let m = {FILE}"),
        ("m = select * from ref", "let m = ref"),
        (f"m = load({FILE})", f"let m = {FILE}"),
    ],
)
def test_naming_a_table_of_tensors_gives_a_snapshot(own_db, typed, hint):
    assert offered(own_db, typed) == [hint]
    assert own_db.execute(f"{hint}; diff ref m expect max_abs = 0")[-1].passed


VERBS = ["list ref", "stats ref", "hist ref act", "peek ref 'lm_head'", "watch ref for has_nan"]
VERBS += [f"{verb} ref act" for verb in ("diff", "why", "worst", "heatmap")]
TAILS = [
    "top 2",
    "per token",
    "per layer",
    "ignore missing",
    "--atol 1",
    "assert true",
    "sort by name",
    "| head 1",
]
TAILS += ["> 'o.csv'", "> 'o.txt'", "to 'o.npz'"]
COMMANDS = [
    "copy ref to 'o.csv'",
    "copy (select * from ref) to 'o.npz'",
    "set threads to 1",
    "delete from act",
]
COMMANDS += [
    "drop table if exists act",
    "histogram ref 'lm_'",
    "pragma memory_limit = '1GB'",
    "summarize ref",
]


@pytest.mark.parametrize("verb", VERBS)
def test_every_statement_that_a_clause_is_mended_to_runs(own_db, verb):
    hints = [hint for tail in TAILS for hint in offered(own_db, f"{verb} {tail}")]
    assert len(hints) >= 4
    for hint in hints:
        own_db.execute(hint)


@pytest.mark.parametrize("typed", COMMANDS)
def test_the_statement_offered_for_a_command_runs(own_db, typed):
    (hint,) = offered(own_db, typed)
    assert own_db.execute(hint)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("select name, max from ref", "stats ref select name, max"),
        ("select * from 'ckpt-10.safetensors'", "list ref select *"),
        ("from diff ref act limit 1", "diff ref act limit 1"),
        ("select count(*) from ref where layer = 9", "list ref limit 1 select 0 as count"),
        (
            "select pattern, mean(rmse), rmse from diff ref act group by all",
            "diff ref act group by pattern select pattern, avg(rmse), rmse",
        ),
    ],
)
def test_habits_of_sql_that_simply_work(db, typed, meant):
    assert db.query(typed).rows == db.query(meant).rows != []


def test_a_trainers_folder_warns_with_the_series(db):
    (warning,) = db.query("list 'trainer'").warnings
    assert db.query(pasted("diff ref 'trainer' group by step", warning)).rows[1]["step"] == 200


def test_python_takes_the_other_clauses_and_a_known_good_run():
    result = tql.diff(REF, ACT, order_by="rel_l2 desc", limit=3, select=["name"])
    assert result.rows == [{"name": name} for name in ("lm_head", "h.2.y", "h.1.y")]
    assert len(tql.diff(REF, ACT, per_axis=1, having="rel_l2 > 0.1")) == 3
    tql.assert_close(ACT, REF, against=ACT, expect="error_ratio <= 1")
    with pytest.raises(AssertionError, match="error_ratio"):
        tql.assert_close(ACT, REF, against=REF, expect="error_ratio <= 2")


@pytest.mark.parametrize(
    ("typed", "known", "is_suggested"),
    [
        ("effective_rank", "ref_rank", False),
        ("plot", "export", False),
        ("entropy", "n_pos", False),
        ("skewness", "shapes", False),
        ("cosin", "cosine", True),
        ("rel_12", "rel_l2", True),
        ("nmae", "name", True),
        ("lm_head", "lm_head.weight", True),
    ],
)
def test_only_a_slip_gets_a_suggestion(typed, known, is_suggested):
    assert bool(did_you_mean(typed, [known])) == is_suggested
