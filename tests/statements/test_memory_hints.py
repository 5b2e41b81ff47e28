"""The budget that a refusal names is enough for the whole statement."""

import re

import numpy as np
import pytest
from safetensors.numpy import save_file

import tensorql as tql

STATEMENTS = [
    "diff ref act",
    "why ref act",
    "from (why ref act) group by cause",
    "let found = why ref act",
    "diff ref act with align = true",
    "hist ref act",
    "heatmap ref act",
    "worst ref act where abs_err > 1 group by name",
    "watch act for has_nan",
    "worst ref act where name in (stats act having l2 > 0) limit 9000",
    "list ref where name in (stats ref) or name in (why ref act)",
    "list ref where name in (stats ref) or name in (worst ref act limit 9000)",
    "ingest (act | map 'turned' to transpose(x)) as copy",
    "ingest act as stored replace",
    "verify stored",
    "export act to 'copy.npz'",
    "explain analyze why ref act",
]


@pytest.mark.parametrize("statement", STATEMENTS)
def test_the_budget_that_would_do_does(statement):
    rng = np.random.default_rng(0)
    ref = {
        "noisy": rng.random((5000, 4), "f4"),
        "turned": rng.random((30, 20)),
        "ids": np.arange(3, dtype="i1"),
    }
    act = ref | {"noisy": ref["noisy"] + rng.random((5000, 4), "f4"), "turned": ref["turned"].T.copy()}
    save_file(ref, "r.safetensors")
    save_file(act, "a.safetensors")
    db = tql.connect()
    db.execute("let ref = 'r.safetensors'; let act = 'a.safetensors'; ingest ref as stored")
    with pytest.raises(tql.TensorQLError, match="too small") as caught:
        db.execute(f"set memory = 60MiB; {statement}")
    budget = re.fullmatch(r"(\d+MiB) would do", caught.value.hints[0])[1]
    assert db.execute(f"set memory = {budget}; {statement}")[-1].summary["seconds"] > 0
