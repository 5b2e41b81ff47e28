"""This replaces NVIDIA's `compare_models_thoroughly`."""

from __future__ import annotations

from typing import Any

from tensorql.connection import connect
from tensorql.core.errors import TensorQLError, printable

_QUERY = """
    diff $first $second with atol=0, rtol=0 having status != 'equal'
    select name, status, ref_shape, act_shape, n_diff, max_abs
"""
_CAUSES = {
    "missing": "only in model1",
    "extra": "only in model2",
    "shape": "shape {ref_shape} against {act_shape}",
    "unchecked": "its values cannot be read",
    "nonfinite": "holds NaN, or an infinity that the other does not",
    "differs": "{n_diff:,} of its values changed, by at most {max_abs:.4g}",
}


def compare_models(model1: Any, model2: Any, verbose: bool = True) -> dict[str, Any]:
    """Compare every parameter and buffer of two torch modules exactly, non-persistent buffers included.

    Returns `mismatched_params`, `mismatched_buffers` and `is_identical`. Dtypes are ignored, and NaN is a
    mismatch. Two modules with no tensors at all are not called identical.
    """
    if not all(hasattr(model, "named_buffers") for model in (model1, model2)):
        raise TensorQLError(
            "compare_models takes two torch modules", hints=["tensorql.diff takes any source"]
        )
    say = print if verbose else lambda line: None
    report: dict[str, Any] = {}
    n_tensors = 0
    for key, kind in (("mismatched_params", "parameters"), ("mismatched_buffers", "buffers")):
        first, second = (dict(getattr(model, f"named_{kind}")()) for model in (model1, model2))
        count = len(first.keys() | second.keys())
        with connect() as db:
            rows = db.query(_QUERY, first=first, second=second).rows if count else []
        say(f"{kind}: {len(rows):,} of {count:,} mismatched")
        for row in rows:
            say(f"  {printable(row['name'])}: {_CAUSES[row['status']].format(**row)}")
        report[key] = [row["name"] for row in rows]
        n_tensors += count
    identical = n_tensors > 0 and not any(report.values())
    if identical:
        say("the models are identical")
    else:
        say("the models differ" if n_tensors else "nothing compared")
    return {**report, "is_identical": identical}
