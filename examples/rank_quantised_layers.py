"""Ranks a model's layers by quantisation error, and holds them to a budget.

    python rank_quantised_layers.py [BASE QUANTISED]

With no arguments it downloads SmolLM2-135M and rounds it to int4, in the compressed-tensors format. It
doubles one layer's scales on purpose, so it exits 1.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import ml_dtypes  # noqa: F401  (numpy then knows bfloat16)
import numpy as np
from safetensors.numpy import load_file, save_file

import tensorql as tql

GROUP_SIZE, BUDGET = 32, 0.15


def write_int4(base, folder):
    tensors = load_file(base)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight = tensors.pop(name).astype(np.float32)
        groups = weight.reshape(len(weight), -1, GROUP_SIZE)
        scale = np.maximum(abs(groups).max(axis=2), 1e-8) / 7.5
        codes = (np.round(groups / scale[..., None]).clip(-8, 7) + 8).astype(np.uint8).reshape(weight.shape)
        tensors[f"{name}_packed"] = (codes[:, ::2] | codes[:, 1::2] << 4).view(np.int32)
        tensors[f"{name}_scale"], tensors[f"{name}_shape"] = scale, np.array(weight.shape)
    tensors["model.layers.17.mlp.up_proj.weight_scale"] *= 2
    save_file(tensors, Path(folder, "model.safetensors"))
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group", "group_size": GROUP_SIZE}}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"0": group}}
    Path(folder, "config.json").write_text(json.dumps({"quantization_config": config}))


def within_budget(base, quantised):
    db, comparison = tql.connect(), "diff $base ($quantised | dequantize)"
    sides = {"base": base, "quantised": quantised}
    print(db.query(f"{comparison} select name, rel_l2, sqnr, max_abs order by rel_l2 desc limit 5", **sides))
    gate = db.query(f"{comparison} expect rel_l2 <= {BUDGET}", **sides)
    print("within budget" if gate.passed else f"over budget: {', '.join(row['name'] for row in gate.rows)}")
    return gate.passed


if len(sys.argv) > 1:
    sys.exit(not within_budget(*sys.argv[1:]))
with TemporaryDirectory() as folder:
    from huggingface_hub import hf_hub_download

    write_int4(base := hf_hub_download("HuggingFaceTB/SmolLM2-135M", "model.safetensors"), folder)
    sys.exit(not within_budget(base, folder))
