"""Runs health_check.tql on activations with a NaN and a value too large for float16. It exits 1."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

rng = np.random.default_rng(0)
activations = {f"block.{n}.out": rng.standard_normal((16, 64), np.float32) for n in range(6)}
activations["block.3.out"][0, 7] = 66246
activations["block.5.out"][9, 1] = np.nan

with TemporaryDirectory() as folder:
    np.savez(f"{folder}/activations.npz", **activations)
    parameters = ["--param", f"snapshot={folder}/activations.npz"]
    script = Path(__file__).with_suffix(".tql")
    sys.exit(subprocess.call([sys.executable, "-m", "tensorql", "run", script, *parameters]))
