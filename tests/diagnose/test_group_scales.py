"""Wrong scales in every layer have no peers to stand out from, and must not pass for quantisation."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import tensorql as tql

GROUP = 64
WEIGHTS = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "heavy tails": lambda rng, shape: rng.standard_t(3, shape),
    "outlier columns": lambda rng, shape: rng.standard_normal(shape) * rng.choice([1] * 31 + [8], shape[1]),
    "trained for a few levels": lambda rng, shape: rng.choice([-1, -0.37, 0, 0.37, 1], shape),
}
FAULTS = {
    "too large": lambda scales: scales * 1.08,
    "one for all": lambda scales: np.full_like(scales, scales.mean()),
    "the neighbour's": lambda scales: np.roll(scales, 1),
}


def gate(weights, bits, change=lambda scales: scales):
    rng = np.random.default_rng(bits)
    ref = {
        f"layers.{n}.{part}.weight": weights(rng, (96, 256)).astype("f4") for n in range(4) for part in "ab"
    }
    act = {}
    for name, weight in ref.items():
        groups = weight.reshape(len(weight), -1, GROUP)
        scales = abs(groups).max(2) / (2 ** (bits - 1) - 1)
        act[name] = np.rint(groups / scales[..., None]).astype(np.int8).reshape(weight.shape)
        act[f"{name}_scale"] = change(scales) if ".b." in name else scales
    scheme = {"targets": ["Linear"], "weights": {"num_bits": bits, "strategy": "group", "group_size": GROUP}}
    config = {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": {"g": scheme}}
    Path("act").mkdir()
    Path("act/config.json").write_text(json.dumps({"quantization_config": config}))
    save_file(act, "act/model.safetensors")
    return tql.why(ref, "act", align=True, expect="not exception")


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("kind", WEIGHTS)
def test_sound_scales_pass(kind, bits):
    assert gate(WEIGHTS[kind], bits).passed


@pytest.mark.parametrize("bits", [4, 5])
@pytest.mark.parametrize("fault", FAULTS)
def test_wrong_scales_fail(fault, bits):
    result = gate(WEIGHTS["normal"], bits, FAULTS[fault])
    assert not result.passed and all(".b." in row["name"] for row in result.rows)
