"""Runs port_audit.tql on the hooks of a made-up port that has one wrong value. It exits 1, as CI would."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from safetensors.numpy import save_file

rng = np.random.default_rng(0)
reference = {
    "preprocess.image": rng.integers(1, 255, (32, 32, 3), np.uint8),
    "preprocess.mask": rng.random((32, 32)) > 0.5,
    "slat.coords": rng.integers(0, 64, (100, 4), np.int32),
    "slat.feats": rng.standard_normal((100, 32), np.float32),
    "decoder.logits": rng.standard_normal((100, 8), np.float32),
}
port = {name: values.copy() for name, values in reference.items()}
port["preprocess.image"][::2] += 1  # Harmless: another rounding.
port["decoder.logits"] += 0.004  # Harmless: within the tolerance of logits.
port["debug.timings"] = np.zeros(3, np.float32)  # Harmless: allowed by name.
port["slat.feats"][17, 5] += 0.004  # The fault.

with TemporaryDirectory() as folder:
    save_file(reference, f"{folder}/torch.safetensors")
    save_file(port, f"{folder}/port.safetensors")
    parameters = ["--param", f"ref={folder}/torch.safetensors", "--param", f"act={folder}/port.safetensors"]
    script = Path(__file__).with_suffix(".tql")
    sys.exit(subprocess.call([sys.executable, "-m", "tensorql", "run", script, *parameters]))
