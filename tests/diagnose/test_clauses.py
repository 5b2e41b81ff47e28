import numpy as np
import pytest

import tensorql as tql

VALUES = np.random.default_rng(0).standard_normal((3, 16, 8), np.float32)
REF = {"a": VALUES[0], "b": VALUES[1], "c": VALUES[2]}
ACT = {"a": VALUES[0] * 2, "b": VALUES[1] * 3, "c": VALUES[2].T.copy()}


def why(clauses, ref=REF, act=ACT):
    return tql.connect().query(f"why $ref $act {clauses}", ref=ref, act=act)


def test_rows_group_by_cause_with_the_worst_status():
    assert why("group by cause").rows == [
        {"cause": "scaled", "count": 2},
        {"cause": "transposed", "count": 1},
    ]
    assert why("group by () select status, count()").rows == [{"status": "shape", "count": 3}]


@pytest.mark.parametrize(
    ("clauses", "passed", "failing"),
    [
        ("allow shape expect cause = 'scaled'", True, []),
        ("allow shape expect cause = 'rounded'", False, ["a", "b"]),
        ("allow shape expect cause = 'rounded' limit 0", False, []),
        ("expect cause in ('scaled', 'transposed')", False, ["c"]),
        ("where name = 'nothing' expect cause = 'scaled'", False, []),
    ],
)
def test_a_gate_judges_causes_and_fails_broken_rows_and_empty_comparisons(clauses, passed, failing):
    result = why(clauses)
    assert (result.passed, [row["name"] for row in result.rows]) == (passed, failing)


def test_a_gate_holds_where_nothing_differs():
    assert why("expect false", act=REF).passed


def test_a_slip_in_a_gate_is_found_before_the_scan():
    with pytest.raises(tql.TensorQLError, match="unknown column 'caus'"):
        why("expect caus = 'scaled'")
