"""One planted fault, under any clauses, in place or stored: a gate that should catch it never passes."""

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import tensorql as tql
from tensorql.core.boxes import BLOCK

FAULTS = ["nan", "inf", "dropped", "reshaped", "one element", "empty selection"]
GATES = [
    "max_abs <= 1e-3",
    "n_mismatch = 0",
    "status in ('equal', 'close')",
    "not rel_l2 > 1e-6",
    "bitwise",
    "sqnr > 200",
    "max_row_rel_l2 < 1e-6 and quantile_abs(1) < 1",
]
UNGROUPED = [
    ["", "having max_abs < 0", "having name = 'other'", "having false"],
    ["", "select name", "select *"],
]
GROUPED = [
    ["group by ()", "group by layer", "group by dtype, ndim"],
    ["", "having count > 99"],
    ["", "select count"],
]
EITHER = [["", "limit 0", "limit 1"], ["", "order by rmse", "order by cosine desc"], ["", "allow extra"]]


def snapshot(random):
    shapes = [(3, 4), (2, 5, 3), (6, 2), (2, BLOCK // 2 + 7)]
    dtypes = [np.float32, np.float16, ml_dtypes.bfloat16, np.float64]
    return {
        f"layers.{layer}.w": random.normal(size=shapes[random.integers(4)]).astype(dtypes[random.integers(4)])
        for layer in range(random.integers(2, 6))
    }


def plant(random, tensors, fault):
    name = random.choice(list(tensors))
    faulty = tensors | {name: tensors[name].copy()}
    at = random.choice([0, tensors[name].size - 1, random.integers(tensors[name].size)])
    if fault == "dropped":
        del faulty[name]
    elif fault == "reshaped":
        faulty[name] = faulty[name].reshape(-1)
    elif fault != "empty selection":
        faulty[name].reshape(-1)[at] += {"nan": np.nan, "inf": np.inf, "one element": 2}[fault]
    return faulty


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("seed", range(5))
def test_a_planted_fault_fails_the_gate(fault, seed):
    random = np.random.default_rng([seed, FAULTS.index(fault)])
    db, ref = tql.connect(), snapshot(random)
    for name, tensors in (("ref", ref), ("same", ref), ("act", plant(random, ref, fault))):
        save_file(tensors, f"{name}.safetensors")
        db.ingest(f"{name}.safetensors", name)
    for _ in range(12):
        choices = [
            *(GROUPED if random.random() < 0.4 else UNGROUPED),
            *EITHER,
            [f"expect {random.choice(GATES)}"],
        ]
        clauses = " ".join(random.permutation([random.choice(options) for options in choices]))
        form = random.choice(["{}", "'{}.safetensors'"], 2)
        query = f"diff {form[0].format('ref')} {form[1]} {clauses}"
        where = " where prefix = 'layer.'" * (fault == "empty selection")
        assert db.query(query.format("act") + where).passed is False, query
        assert db.query(query.format("same")).passed is True, query
