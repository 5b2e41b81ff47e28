import numpy as np
import pytest

import tensorql as tql
from tensorql.language.parser import MAX_SCRIPT_LENGTH, parse, parse_clauses
from tensorql.language.unparse import unparse, unparse_source

X = {"w": np.ones(2)}


def test_odd_white_space_reads_as_plain_space():
    assert parse("\ufeffdiff\u00a0a\tb\r\nhaving\u202fx > 1;\r\n") == parse("diff a b having x > 1")


def test_a_parameter_is_a_value_and_never_text_of_the_query():
    assert tql.connect().query("list $x where name = $name", x=X, name="' or name != '").rows == []


def test_a_slip_in_the_last_statement_stops_the_first():
    db = tql.connect()
    for last in ("dif a b", "list $absent"):
        with pytest.raises(tql.TensorQLError):
            db.execute(f"ingest $x as a; {last}", x=X)
    assert list(db) == []


@pytest.mark.parametrize(
    "text",
    [
        "(a + b) * c - (d - e)",
        "not (a or b) and c",
        "-(-a)",
        "(a = b) = c",
        "a in (1, 'x')",
        "f(1)[0] is null",
    ],
)
def test_an_expression_is_spelled_so_that_it_parses_back(text):
    assert unparse(parse(f"list s where {text}")[0].clauses.where) == text


@pytest.mark.parametrize(
    "text",
    [
        "Run",
        "`my run`",
        "`limit`",
        "'it''s.npz'",
        "$ref[step=3, phase=Train]",
        "(a | rename 'module.*' to '*' | rename '*' by node | keep 'a', $b | skip 'c')[rank=0]",
        "((a | gather '*' axis -1) | map 'w' to x[1:, ...] * 2 | derive 'd' from 'a' + 'b')",
    ],
)
def test_a_source_is_spelled_so_that_it_parses_back(text):
    assert unparse_source(parse(f"list {text}")[0].snapshots[0]) == text


CLAUSES = {
    "where": "name like $pattern  # a comment",
    "with": "atol=1e-3, rtol=0",
    "allow": "missing like 'a*', extra",
    "per axis": "0, 1",
    "group by": "()",
    "expect": "max_abs < 1",
    "having": "not status = 'equal'",
    "order by": "max_abs desc, name",
    "limit": "3",
    "select": "*, mean as m",
}


@pytest.mark.parametrize("keyword", CLAUSES)
def test_a_clause_alone_parses_as_it_does_in_a_statement(keyword):
    clauses = parse_clauses({keyword: CLAUSES[keyword]})
    assert clauses == parse(f"list s {keyword} {CLAUSES[keyword]}")[0].clauses
    assert list(clauses.written) == [keyword]


def test_clauses_given_apart_parse_as_they_do_together():
    together = "\n".join(f"{keyword} {text}" for keyword, text in CLAUSES.items())
    assert parse_clauses({**CLAUSES, "label": None}) == parse(f"list s {together}")[0].clauses


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "the clause is unfinished"),
        ("a >", "the clause is unfinished"),
        ("a limit 3", "only one clause fits here"),
        ("a; drop s", "only one clause fits here"),
        ("a lik 'b'", "did you mean 'like'"),
        ("a = 'b", "never closed"),
    ],
)
def test_a_bad_clause_is_named(text, message):
    with pytest.raises(tql.TensorQLError, match=message):
        parse_clauses({"where": text})


def test_a_generated_condition_may_be_long():
    condition = " or ".join(f"name = 'w{number}'" for number in range(3000))
    assert len(tql.connect().query(f"list $x where {condition} or name = 'w'", x=X)) == 1


@pytest.mark.parametrize(
    "script",
    [
        "list $x where " + "(" * 5000 + "true" + ")" * 5000,
        "list $x where " + "not " * 5000 + "true",
        "list $x where numel > " + "1 + " * 5000 + "1",
        "list $x limit " + "9" * 5000,
        "explain " * 5000 + "list $x",
        "let a = $x;" + "let a = a | keep '*';" * 100,
        " " * (MAX_SCRIPT_LENGTH + 1),
    ],
    ids=lambda script: script[:25],
)
@pytest.mark.timeout(30)
def test_past_a_limit_comes_a_refusal(script):
    with pytest.raises(tql.TensorQLError, match="limit|at most"):
        tql.connect().execute(script, x=X)


def test_the_deepest_expression_that_is_accepted_runs():
    nested = "abs(" * 90 + "max_abs" + ")" * 90
    assert tql.connect().query(f"diff $x $x group by () expect {nested} < 1 order by {nested}", x=X).passed
