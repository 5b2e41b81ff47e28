"""The disk that unchanged tensors take in the store: python tests/benchmarks/sharing.py"""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from harness import MIB
from inputs import write_safetensors
from safetensors.numpy import save_file

import tensorql as tql


def disk(folder):
    """As `du` counts: allocated blocks, and a file with several names once."""
    files = {found.st_ino: found for path in Path(folder).rglob("*") if (found := path.stat())}
    return sum(found.st_blocks * 512 for found in files.values())


def second_snapshot():
    write_safetensors("big.safetensors", "bfloat16", {f"t{at}": [2048, 2048] for at in range(256)})
    with open("big.safetensors", "r+b") as file:  # The values repeat, so mark each tensor as its own.
        for at in range(256):
            file.seek(-(at + 1) * 8 * MIB, os.SEEK_END)
            file.write(bytes([at, 0]))
    db = tql.connect("two")
    db.execute("ingest 'big.safetensors' as first")
    before = disk("two")
    db.execute("ingest ('big.safetensors' | map 't100' to -x) as second; verify second")
    return (disk("two") - before) / MIB


def twenty_checkpoints():
    random = np.random.default_rng(0)
    model = {f"layers.{at}.weight": random.standard_normal((260, 270), np.float32) for at in range(100)}
    trained = random.choice(list(model), 27, replace=False)
    apart = tql.connect("apart")
    for step in range(20):
        model |= {name: model[name] + np.float32(0.01) for name in trained}
        save_file(model, f"ckpt-{step}.safetensors")
        apart.ingest(f"ckpt-{step}.safetensors", f"ckpt-{step}")
    tql.connect("series").execute("ingest 'ckpt-{step}.safetensors' as run; verify run")
    return disk("series") / 1e6, disk("apart") / 1e6


def main():
    series, apart = twenty_checkpoints()
    figures = {
        "MiB added by 2 GiB with one 8 MiB tensor changed": (second_snapshot(), 100),
        "MB for twenty 28 MB checkpoints, 73% frozen, as a series": (series, 200),
        "MB for the same as twenty snapshots": (apart, 200),
    }
    for what, (figure, target) in figures.items():
        print(f"  {what:60}{figure:7.0f}  <= {target} {'MISSED' if figure > target else ''}")
    return any(figure > target for figure, target in figures.values())


if __name__ == "__main__":
    with TemporaryDirectory(dir=".") as folder:
        os.chdir(folder)
        missed = main()
        os.chdir("..")
    sys.exit(missed)
