"""Long lists and chains cost one node, and constants may be expressions."""

import math

import numpy as np
import pytest

import tensorql as tql
from tensorql.language import ast
from tensorql.language.completion import expected
from tensorql.language.parser import parse
from tensorql.language.values import quoted
from tensorql.statements.script import statements_of

TENSORS = {f"h.{layer}.it's, (w) -- #": np.ones(1, "f4") for layer in range(100)} | {"emb": np.ones(1, "f2")}
NAMES = list(TENSORS)
WANTED = NAMES[10:90:2]
LISTED = ", ".join(map(quoted, WANTED))
OTHERS = [name for name in NAMES if name not in WANTED]


@pytest.mark.parametrize(
    ("test", "selected"),
    [
        (f"name in ({LISTED})", WANTED),
        (f"name in ( -- A comment with 'emb'.\n{LISTED})", WANTED),
        (f"name not in ({LISTED})", OTHERS),
        ("name in $names", WANTED),
        ("prefix in $prefixes", WANTED),
        ("layer in $layers", WANTED),
        ("layer not in $layers", OTHERS[:-1]),
        (f"-layer in ({', '.join(f'-{layer}.0e0' for layer in range(10, 90, 2))})", WANTED),
        ("dtype in (" + "'i8', " * 40 + "'fp16')", ["emb"]),
        (" or ".join(f"name = {quoted(name)}" for name in WANTED) + " or layer is null", [*WANTED, "emb"]),
        (" and ".join(f"name != {quoted(name)}" for name in WANTED), OTHERS),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_long_list_is_one_node_and_selects_its_members(test, selected):
    layers = range(10, 90, 2)
    parameters = {"t": TENSORS, "names": WANTED, "layers": layers, "prefixes": [f"h.{at}." for at in layers]}
    query = f"list $t where {test} select name"
    assert len(list(ast.walk(statements_of(query, parameters)[0].clauses.where))) < 10
    assert {row["name"] for row in tql.connect().query(query, **parameters)} == set(selected)


@pytest.mark.parametrize(
    ("test", "message"),
    [(f"layer in ({LISTED})", "cannot compare"), ("dtype in (" + "'f32', " * 40 + "'flaot')", "flaot")],
    ids=["kind", "dtype"],
)
def test_a_mistake_in_a_long_list_is_refused(test, message):
    with pytest.raises(tql.TensorQLError, match=message):
        tql.connect().query(f"list $t where {test}", t=TENSORS)


@pytest.mark.parametrize(
    ("text", "value"),
    [("ln(1.2)", math.log(1.2)), ("sqrt(2) / exp(abs(-1))", 2**0.5 / math.e), ("round(7.26, 1) % 1", 0.3)],
)
def test_an_option_takes_a_constant_expression(text, value):
    ref = {"within": np.zeros(1), "beyond": np.zeros(1)}
    act = {"within": np.full(1, value * 0.999), "beyond": np.full(1, value * 1.001)}
    result = tql.connect().query(f"diff $r $a with atol = {text} limit floor(2.5)", r=ref, a=act)
    assert {row["name"]: row["status"] for row in result} == {"within": "close", "beyond": "differs"}


@pytest.mark.parametrize("text", ["ln(-1)", "sqrt()", "ln(numel)", "1 % 0"])
def test_a_constant_without_a_value_is_refused(text):
    with pytest.raises(tql.TensorQLError):
        tql.connect().query(f"diff $t $t with atol = {text}", t=TENSORS)


def test_allow_value_parses():
    (statement,) = parse("diff a b allow value, value like 'config.*'")
    allowances = [(one.status.name, one.pattern) for one in statement.clauses.allow]
    assert allowances == [("value", None), ("value", ast.Literal("config.*"))]
    assert "like" in expected("diff a b allow value ").keywords
