import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from prompt_toolkit.completion import CompleteEvent
from prompt_toolkit.document import Document

import tensorql as tql
from tensorql.language.completion import expected, lexemes
from tensorql.output.text.screen import Screen
from tensorql.shell import manual
from tensorql.shell.completer import StatementCompleter
from tensorql.shell.help import TOPICS, help_text

ENTRIES = [*manual.STATEMENTS.values(), *manual.CLAUSES.values(), manual.VIEWS, *manual.OTHER_TOPICS.values()]
EXAMPLES = [example for entry in ENTRIES for example in entry.examples]


@pytest.fixture
def db():
    with tql.connect("store.zarr") as db:
        yield db


@pytest.mark.parametrize(
    ("text", "offered"),
    [
        ("wh", ["why"]),
        ("list ref; explain analyze st", ["stats"]),
        ("diff ref ", ["`my run`", "ref", "across"]),
        ("diff ref ref a", ["against", "allow"]),
        ("diff ref ref where max_a", ["max_abs"]),
        ("list ref where max_a", []),
        ("let x = di", ["diff"]),
        ("let x = diff re", ["ref"]),
        ("from ba", ["bad"]),
        ("select name, sqn", ["sqnr"]),
        ("select name from (st", ["stats"]),
        ("from (stats ref) order by kurt", ["kurtosis"]),
        ("from (list ref) where name = 'fc1", ["'mlp.fc1.weight'"]),
        ("list ref where name in b", ["bad"]),
        ("list ref where name in (diff ref re", ["ref"]),
        ("list ref where name in (diff ref ref) and ndi", ["ndim"]),
        ("plot diff ref ref, `m", ["`my run`"]),
        ("diff ref[ru", ["run"]),
        ("diff ref ref having max_a", ["max_abs"]),
        ("diff ref ref having act_n_na", ["act_n_nan"]),
        ("stats ref order by zero_", ["zero_pct"]),
        ("diff ref ref having status in ('equal', 'non", ["'nonfinite'"]),
        ("diff ref ref with atol=1, equ", ["equal_nan"]),
        ("diff ref ref allow m", ["missing"]),
        ("diff ref[st", ["step"]),
        ("list ref where name = 'it''", ["'it''s'"]),
        ("peek 'dumps/a.npz' ", ["'kernel'"]),
        ("peek ref 'fc1", ["'mlp.fc1.weight'"]),
        ("list 'du", ["'dumps/"]),
        ('list ref into "dumps/', ['"dumps/a.npz"']),
        ("list (ref | ren", ["rename"]),
        ("list (ref | map '*' to transp", ["transpose"]),
        ("watch ref for has_n", ["has_nan"]),
        ("watch ref for init(zero", ["zero_percentage_ge"]),
        ("set work", ["workers"]),
        ("help opt", ["options"]),
        ("peek nope '", []),
        ("list ref # wh", []),
    ],
)
def test_what_is_offered(db, text, offered):
    db.ingest({"mlp.fc1.weight": np.ones(2), "it's": np.ones(1)}, "ref")
    db.execute("let `my run` = ref; let bad = list ref")
    Path("dumps").mkdir()
    np.savez("dumps/a.npz", kernel=np.ones(1))
    found = StatementCompleter(db._state).get_completions(
        Document(text), CompleteEvent(completion_requested=True)
    )
    assert [completion.text for completion in found] == offered


def test_half_typed_text_never_breaks_the_editor():
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(
            rng.choice(EXAMPLES)[: rng.randrange(60)] + rng.choice("; ()[]|'\"`$\n") for _ in range(2)
        )
        assert "".join(piece for _, piece in lexemes(text)) == text
        assert text.replace("''", "'").endswith(expected(text).partial[-1:])


def test_every_topic_has_help_that_fits():
    for topic in ("", *TOPICS, "rel_l2", "act_n_nan", "group by", "rename"):
        prose = [line for line in help_text(topic, Screen(80)).splitlines() if line.strip() not in EXAMPLES]
        assert 0 < max(map(len, prose)) <= 80, topic
    assert len(help_text("", Screen(80)).splitlines()) < 24
    with pytest.raises(tql.TensorQLError, match="did you mean 'metrics'"):
        help_text("metrix", Screen(80))


def test_help_covers_every_statement_and_its_examples_run(db):
    assert {*manual.STATEMENTS, "select", "ls", "describe"} == set(expected("").keywords)
    subprocess.run(
        [sys.executable, Path(__file__).parents[2] / "examples/make_snapshots.py", "."], check=True
    )
    db.execute("ingest 'ref.safetensors' as ref; ingest 'act.safetensors' as act")
    for example in EXAMPLES:
        warnings = [warning for result in db.execute(example) for warning in result.warnings]
        assert not any("no tensor" in warning or "nothing" in warning for warning in warnings), example
