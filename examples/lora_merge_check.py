"""Checks that a merged checkpoint is the base plus its LoRA adapter, without building the sum in memory.

The merge below forgets alpha / rank in one layer, so this exits 1.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from safetensors.numpy import save_file

import tensorql as tql

RANK, ALPHA = 8, 16

rng = np.random.default_rng(0)
base = {
    f"layers.{n}.{part}.weight": rng.standard_normal((64, 64), np.float32) for n in range(3) for part in "qk"
}
adapter = {}
merged = dict(base)
for n in range(3):
    down = 0.1 * rng.standard_normal((RANK, 64), np.float32)
    up = 0.1 * rng.standard_normal((64, RANK), np.float32)
    adapter[f"base_model.model.layers.{n}.q.lora_A.weight"] = down
    adapter[f"base_model.model.layers.{n}.q.lora_B.weight"] = up
    scale = 1 if n == 1 else ALPHA / RANK
    merged[f"layers.{n}.q.weight"] = base[f"layers.{n}.q.weight"] + scale * up @ down

with TemporaryDirectory() as folder:
    # These are the two files that PEFT's save_pretrained writes.
    save_file(adapter, Path(folder, "adapter_model.safetensors"))
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA}
    Path(folder, "adapter_config.json").write_text(json.dumps(config))

    db = tql.connect()
    db.execute(
        "let base = $base; let merged = $merged; let expected = base | merge $adapter",
        base=base,
        merged=merged,
        adapter=folder,
    )
    gate = db.query("diff expected merged expect rel_l2 < 1e-6")
    print("the merge is right" if gate.passed else f"wrong: {', '.join(row['name'] for row in gate.rows)}")

    # A weight dwarfs its update, so the cause shows only once the base is taken from both sides.
    for row in db.query("why expected merged with base = 'base'").rows:
        print(f"{row['name']}: {row['cause']}: {row['detail']}")
sys.exit(not gate.passed)
