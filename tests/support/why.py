"""Asks `why`, and holds every answer to its promises."""

import pytest

import tensorql as tql


def query(text, **snapshots):
    return tql.connect("no-store").query(text, **snapshots)


def statuses(ref, act, fix=None, clauses=""):
    viewed = f"($act | {fix})" if fix else "$act"
    return {
        row["name"]: row["status"] for row in query(f"diff $ref {viewed} {clauses}", ref=ref, act=act).rows
    }


def why(ref, act, clauses=""):
    """The rows by name, and the joined fix. Each fix must run and give the residual that its row states."""
    result = query(f"why $ref $act {clauses}", ref=ref, act=act)
    rows, joined = {row["name"]: row for row in result.rows}, result.summary["fix"]
    fixed = [row for row in result.rows if row["fix"] and row["status"] != "extra"]
    for fix, claims in [*((row["fix"], [row]) for row in fixed[:4]), *([(joined, fixed)] if joined else [])]:
        after = query(f"diff $ref ($act | {fix}) {clauses}", ref=ref, act=act)
        measured = {row["name"]: row["rel_l2"] for row in after.rows}
        for row in claims:
            assert measured[row["name"]] == pytest.approx(row["residual"], rel=1e-9), (fix, row)
    return rows, joined


def causes(rows):
    return {name: row["cause"] for name, row in rows.items()}
