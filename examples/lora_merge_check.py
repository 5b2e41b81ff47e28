"""Checks that a merged checkpoint is the base plus its LoRA adapter, without building the sum in memory.

The merge below forgets alpha / rank in one layer, so this exits 1.
"""

import sys

import numpy as np

import tensorql as tql

RANK, ALPHA = 8, 16

rng = np.random.default_rng(0)
base = {
    f"layers.{n}.{part}.weight": rng.standard_normal((64, 64), np.float32) for n in range(3) for part in "qk"
}
adapter, merged = {}, dict(base)
for n in range(3):
    down = adapter[f"layers.{n}.q.lora_A.weight"] = 0.1 * rng.standard_normal((RANK, 64), np.float32)
    up = adapter[f"layers.{n}.q.lora_B.weight"] = 0.1 * rng.standard_normal((64, RANK), np.float32)
    merged[f"layers.{n}.q.weight"] = (
        base[f"layers.{n}.q.weight"] + (1 if n == 1 else ALPHA / RANK) * up @ down
    )

db = tql.connect()
db.execute(
    """
    let base = $base;
    let adapter = $adapter;
    let merged = $merged;
    let update = adapter
      | derive '*.weight' from matmul(tensor('*.lora_B.weight'), tensor('*.lora_A.weight')) * $scale
      | skip '*.lora_*';
    let expected = base | map '*.q.weight' to x + tensor('*.q.weight', snapshot='update');
    let applied = merged | keep '*.q.weight' | map '*' to x - tensor('*', snapshot='base')
    """,
    base=base,
    adapter=adapter,
    merged=merged,
    scale=ALPHA / RANK,
)
gate = db.query("diff expected merged expect rel_l2 < 1e-6")
print("the merge is right" if gate.passed else f"wrong: {', '.join(row['name'] for row in gate.rows)}")

# A weight dwarfs its update, so the cause shows only between the updates themselves.
for row in db.query("why update applied with atol=1e-5").rows:
    print(f"{row['name']}: {row['cause']}: {row['detail']}")
sys.exit(not gate.passed)
