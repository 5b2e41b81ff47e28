"""Holds an int8 checkpoint to an error budget, dequantising it on the fly.

One layer has an outlier and a single scale for the whole tensor. It breaks the budget, so this exits 1.
"""

import sys

import numpy as np

import tensorql as tql

rng = np.random.default_rng(0)
original = {f"layers.{n}.weight": 0.02 * rng.standard_normal((256, 128), np.float32) for n in range(4)}
original["layers.2.weight"][7, 3] = 2.0

quantised = {}
for name, weight in original.items():
    per_row = name != "layers.2.weight"
    scale = np.abs(weight).max(axis=1 if per_row else None, keepdims=True) / 127
    quantised[name], quantised[f"{name}_scale"] = np.round(weight / scale).astype(np.int8), scale

db = tql.connect()
db.execute(
    "let restored = $quantised | map '*.weight' to dequantize(x, tensor('*.weight_scale')) | skip '*_scale'",
    quantised=quantised,
)
for row in db.query("diff $original restored select name, sqnr, max_row_rel_l2", original=original).rows:
    print(f"{row['name']}  {row['sqnr']:5.1f} dB  worst row {row['max_row_rel_l2']:.1%}")

gate = db.query("diff $original restored expect sqnr >= 35 and max_row_rel_l2 <= 0.02", original=original)
print("within budget" if gate.passed else f"over budget: {', '.join(row['name'] for row in gate.rows)}")
sys.exit(not gate.passed)
