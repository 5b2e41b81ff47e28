"""A converted checkpoint with planted faults, and the audit of it that a reviewer would get."""

import numpy as np
import safetensors.numpy

PARTS = [*(f"self_attn.{x}_proj" for x in "qkvo"), *(f"mlp.{x}_proj" for x in ("gate", "up", "down"))]
SCALED, NAN = "model.layers.1.mlp.up_proj.weight", "model.layers.12.self_attn.v_proj.weight"
VIEW = "('act.safetensors' | map '*.down_proj.weight' to transpose(x))"
AUDIT = f"""
diff 'ref.safetensors' {VIEW} where name like '*.q_proj.*' expect rel_l2 < 0.01 label 'Queries are close';
diff 'ref.safetensors' {VIEW} allow value expect max_abs <= 0.01 label 'Weights are within the budget';
diff 'ref.safetensors' {VIEW};
why 'ref.safetensors' 'act.safetensors';
"""


def write_checkpoints():
    """Every tensor is rounded to float16, and each `down_proj` is transposed."""
    random = np.random.default_rng(0)
    names = [f"model.layers.{layer}.{part}.weight" for layer in range(24) for part in PARTS]
    ref = {name: random.standard_normal((19, 32), np.float32) for name in names}
    act = {name: (x.T if "down" in name else x).astype(np.float16, order="C") for name, x in ref.items()}
    act[SCALED] *= 2
    act[NAN][3, 4] = np.nan
    safetensors.numpy.save_file(ref, "ref.safetensors", {"eps": "1e-5"})
    safetensors.numpy.save_file(act, "act.safetensors", {"eps": "1e-6"})
