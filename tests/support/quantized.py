"""The layers in quantization/samples.safetensors, which each scheme's own library packed and decoded."""

import json
from functools import cache
from pathlib import Path

import numpy as np
from safetensors import safe_open
from support.views import snapshot_of, values_of

from tensorql.formats.plain import PlainValues
from tensorql.formats.source import open_source

SAMPLES = Path(__file__).parents[1] / "quantization" / "samples.safetensors"
with safe_open(SAMPLES, "numpy") as _file:
    _CONFIGS = _file.metadata()
CASES = sorted(_CONFIGS)


@cache
def _arrays():
    snapshot = open_source(str(SAMPLES))
    return {name: values_of(snapshot.tensor(row)) for row, name in enumerate(snapshot.catalog.name)}


def sample(case):
    """Its tensors, its config.json, and the weight as the library decodes it."""
    parts = {name.partition(":")[2]: a.copy() for name, a in _arrays().items() if name.startswith(f"{case}:")}
    return parts, json.loads(_CONFIGS[case]), parts.pop("decoded")


def edited(case, **changes):
    """A key is a path into the quantisation settings, with two underscores for a dot."""
    parts, config, decoded = sample(case)
    for path, value in changes.items():
        *outer, key = path.split("__")
        # Tensors that describe themselves have no config among the samples.
        unwritten = {"quant_method": case.partition(" ")[0]}
        settings = config.get("quantization") or config.setdefault("quantization_config", unwritten)
        if outer == ["weights"]:
            settings = settings["config_groups"]["group_0"]["weights"]
        settings[key] = value
    return parts, config, decoded


def checkpoint(tensors, config, **columns):
    values = PlainValues()
    values.add("config", {key: value for key, value in config.items() if key != "metadata"})
    values.add("metadata", config.get("metadata", {}))
    return values.onto(snapshot_of(tensors, **columns))


def assert_decodes_to(found, decoded):
    """To the rounding of the library's type. Where it adds an offset, that of the largest value."""
    assert found.shape == decoded.shape
    epsilon = {"float32": 2.0**-22, "float16": 2.0**-10, "bfloat16": 2.0**-7}[decoded.dtype.name]
    decoded = decoded.astype(np.float32)
    np.testing.assert_allclose(found, decoded, rtol=epsilon, atol=2.0**-22 * np.abs(decoded).max())
