"""Runs round_trip.tql: converts a checkpoint to .npz and proves that no bit changed."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from safetensors.numpy import save_file

rng = np.random.default_rng(0)
checkpoint = {
    "model.embed.weight": rng.standard_normal((1000, 64)).astype(np.float16),
    "model.causal_mask": np.triu(np.full((8, 8), -np.inf, np.float32), 1),
    "optim.exp_avg_sq": rng.random((1000, 64), np.float32) * 1e-8,
    "step": np.array(2**53 + 1),
}

with TemporaryDirectory() as folder:
    save_file(checkpoint, f"{folder}/model.safetensors")
    parameters = ["--param", f"checkpoint={folder}/model.safetensors", "--param", f"copy={folder}/model.npz"]
    script = Path(__file__).with_suffix(".tql")
    sys.exit(subprocess.call([sys.executable, "-m", "tensorql", "run", script, *parameters]))
