"""Runs the `.test` files beside this one.

A case is a script, a line of four dashes, and what its last statement gives: rows with cells between `|`
and a heading first, or the whole text of an error. Lines that start with `passed:`, `summary:` or `warning:`
check those. Blank lines separate cases; each has a new connection, with the snapshots below.
"""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tensorql as tql
from tensorql.core.snapshot import Snapshot
from tensorql.formats.source import open_source


def f32(*values):
    return np.array(values, np.float32)


def recorded(tensors, **columns):
    return open_source(tensors).with_columns(**columns)


GRID = np.arange(6, dtype=np.float32).reshape(2, 3)
HALVES = np.full((2, 4, 2), 0.5, np.float16)
MASK = np.array([[1, 1, 0, 0], [1, 1, 1, 1]], np.int64)
SNAPSHOTS = {
    "ref": {
        "layers.2.w": f32(1, 2, 3, 4),
        "layers.10.w": GRID,
        "layers.10.b": f32(1, 1),
        "nan": f32(1, 2),
        "gone": f32(1),
        "turned": GRID,
        "ids": np.array([1, 2], np.int64),
    },
    "act": {
        "layers.2.w": f32(1, 2, 3, 4.5),
        "layers.10.w": GRID.astype(ml_dtypes.bfloat16),
        "layers.10.b": f32(1, 1 + 2**-23),
        "nan": f32(1, np.nan),
        "added": f32(7),
        "turned": GRID.reshape(3, 2),
        "ids": np.array([1, 2], np.int64),
    },
    "padded": {"h": HALVES, "mask": MASK, "other": f32(1), "zeros": MASK * 0},
    "noisy": {
        "h": np.where(MASK[..., None], HALVES, np.nan),
        "mask": MASK,
        "other": f32(1),
        "zeros": MASK * 0,
    },
    "clean": recorded({"z": f32(1), "y": f32(1), "x": f32(1), "w": f32(1)}, seq=range(4)),
    "faulty": {"z": f32(1), "y": f32(1 + 2**-22), "x": f32(1.25), "w": f32(1.5)},
    "good": {"z": f32(1), "y": f32(1), "x": f32(1.125)},
    "run": Snapshot.concat(
        [
            recorded(
                {"w": f32(1, step + rank), **({"late": f32(1)} if step == 10 else {})}, step=step, rank=rank
            )
            for step in (1, 2, 10)
            for rank in (0, 1)
        ]
    ),
}


def cases():
    for path in sorted(Path(__file__).parent.glob("*.test")):
        for case in path.read_text("utf-8").strip().split("\n\n"):
            script, expected = case.split("\n----\n")
            yield pytest.param(
                script, expected.split("\n"), id=f"{path.stem}: {script.splitlines()[-1][:70]}"
            )


def cell(value):
    return "-" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


@pytest.mark.parametrize(("script", "expected"), list(cases()))
def test_script(script, expected):
    db = tql.connect()
    db.execute(";".join(f"let {name} = ${name}" for name in SNAPSHOTS), **SNAPSHOTS)
    if expected[0].startswith("error: "):
        with pytest.raises(tql.TensorQLError) as caught:
            db.execute(script)
        lines = f"error: {caught.value}".split("\n")
        assert (lines if len(expected) > 1 else lines[:1]) == expected
        return
    result, table, passed = db.execute(script, text="layers.2.w", names=["ids", "nan"], two=2)[-1], [], None
    for line in expected:
        key, _, rest = line.partition(": ")
        if key == "passed":
            passed = json.loads(rest)
        elif key == "summary":
            assert {name: result.summary[name] for name in json.loads(rest)} == json.loads(rest)
        elif key == "warning":
            assert any(rest in warning for warning in result.warnings), result.warnings
        else:
            table.append(line)
    rows = [result.columns, *(map(cell, row.values()) for row in result)]
    assert [" | ".join(row) for row in rows] == table
    assert result.passed is passed
