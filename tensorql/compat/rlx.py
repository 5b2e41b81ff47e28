"""This is rlx-torch-import's parity check. Its reference holds inputs `in::NAME` and outputs `out::N`."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorql.connection import connect
from tensorql.core.errors import TensorQLError

_OUTPUT = re.compile(r"out::(0|[1-9][0-9]*)")
_QUERY = f"""
    diff $reference $produced where name matches '^{_OUTPUT.pattern}$' with shapes='flat'
    select name, status, cosine, max_abs, rel_err, act_numel
"""


def parity_report(
    outputs: Iterable[Any],
    reference: object,
    cosine_threshold: float = 0.999,
    max_abs_threshold: float = 0.01,
) -> dict[str, Any]:
    """Judge each produced output against `out::N` of `reference`, by element count and not by shape.

    An output that is absent, has another count or holds NaN gets cosine 0 and infinite errors, and fails.
    """
    produced = {
        f"out::{index}": np.asarray(output) if isinstance(output, list | tuple) else output
        for index, output in enumerate(outputs)
    }
    with connect() as db:
        rows = db.query(_QUERY, reference=_as_source(reference), produced=produced).rows
    entries = []
    passed = any(row["act_numel"] for row in rows)
    for row in rows:
        if row["status"] == "extra":
            raise TensorQLError(f"the reference has no '{row['name']}' to compare that output with")
        is_broken = row["max_abs"] is None
        # Against an all-zero reference, where rel_err is unknown, rlx gives the absolute error.
        rel_err = row["max_abs"] if row["rel_err"] is None else row["rel_err"]
        entries.append(
            {
                "index": int(row["name"].removeprefix("out::")),
                "cosine": 0.0 if is_broken else row["cosine"],
                "max_abs_err": math.inf if is_broken else row["max_abs"],
                "rel_err": math.inf if is_broken else rel_err,
                "numel": row["act_numel"] or 0,
            }
        )
        passed &= not is_broken and row["cosine"] >= cosine_threshold and row["max_abs"] <= max_abs_threshold
    return {
        "passed": bool(passed),
        "outputs": sorted(entries, key=lambda entry: entry["index"]),
        "cosine_threshold": cosine_threshold,
        "max_abs_threshold": max_abs_threshold,
    }


def reference_inputs(reference: object) -> dict[str, NDArray[np.float32]]:
    """Return the `in::NAME` tensors of `reference` by NAME, as float32, to feed the model."""
    with connect() as db:
        db.execute("let reference = $source", source=_as_source(reference))
        names = [row["name"] for row in db.query("list reference where prefix='in::' select name").rows]
        tensors = db["reference"]
        return {name.removeprefix("in::"): np.asarray(tensors[name]).astype(np.float32) for name in names}


def _as_source(reference: object) -> object:
    """Text is a path here, even if the store has a snapshot of that name."""
    return Path(reference) if isinstance(reference, str) and os.path.exists(reference) else reference
