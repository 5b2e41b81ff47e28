"""`tensorql hook-diff` takes the flags of burn_trellis's hook_diff and prints the same table. It exits 1."""

import subprocess
import sys
from tempfile import TemporaryDirectory

import numpy as np
from safetensors.numpy import save_file

reference = {
    "preprocess_image.output": np.full((8, 8, 3), 128, np.uint8),
    "sample_shape_slat.slat.coords": np.arange(16, dtype=np.int32).reshape(4, 4),
    "sample_shape_slat.slat.feats": np.ones((4, 8), np.float32),
}
actual = {**reference, "sample_shape_slat.slat.feats": np.full((4, 8), 1.125, np.float32)}

with TemporaryDirectory() as folder:
    save_file(reference, f"{folder}/torch.safetensors")
    save_file(actual, f"{folder}/burn.safetensors")
    files = ["--reference", f"{folder}/torch.safetensors", "--actual", f"{folder}/burn.safetensors"]
    gate = ["--prefix", "sample_shape_slat", "--fail-max-abs", "1e-3"]
    sys.exit(subprocess.call([sys.executable, "-m", "tensorql", "hook-diff", *files, *gate]))
