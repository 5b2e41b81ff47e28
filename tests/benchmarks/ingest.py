"""Ingest against `cp` plus `sync`, and what the store spares a diff: python tests/benchmarks/ingest.py

Targets: at most 2.5x, within 300 MiB; snapshots that differ in one 8 MiB tensor read at most 20 MiB.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from tempfile import TemporaryDirectory

import numpy as np

MIB = 1 << 20
TENSOR_BYTES = 8 * MIB
TENSORQL = [sys.executable, "-m", "tensorql", "--format", "json", "--store", "store", "-c"]
TYPES = {"bfloat16": ("BF16", 2), "float32": ("F32", 4)}


def write_model(path, dtype, n_tensors):
    """One tensor at a time: a child process's peak RSS starts from this one's."""
    code, itemsize = TYPES[dtype]
    numel = TENSOR_BYTES // itemsize
    spans = {f"layers.{n}.weight": [n * TENSOR_BYTES, (n + 1) * TENSOR_BYTES] for n in range(n_tensors)}
    header = {name: {"dtype": code, "shape": [numel], "data_offsets": span} for name, span in spans.items()}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    values = np.random.default_rng(0).standard_normal(numel + n_tensors, np.float32)
    stored = values if itemsize == 4 else values.view(np.uint16)[1::2].copy()
    with open(path, "wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for n in range(n_tensors):
            file.write(stored[n : n + numel].data)


def measure(command):
    """Seconds, CPU seconds and peak RSS in MiB."""
    os.sync()
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    peak = usage.ru_maxrss / (MIB if sys.platform == "darwin" else 1024)
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, peak


def compare(dtype, n_tensors, rounds):
    write_model("model.safetensors", dtype, n_tensors)
    copies, ingests = [], []
    for _ in range(rounds + 1):  # The first round compiles the kernel and fills the page cache.
        copies.append(measure(["sh", "-c", "cp model.safetensors copy && sync copy"]))
        os.remove("copy")
        shutil.rmtree("store", ignore_errors=True)
        ingests.append(measure([*TENSORQL, "ingest 'model.safetensors' as ref"]))
    copy, ingest = ([statistics.median(column) for column in zip(*runs[1:])] for runs in (copies, ingests))
    ratio, peak = ingest[0] / copy[0], max(run[2] for run in ingests[1:])
    print(
        f"{dtype}: cp + sync {copy[0]:.2f} s (CPU {copy[1]:.2f}), ingest {ingest[0]:.2f} s "
        f"(CPU {ingest[1]:.2f}), ratio {ratio:.2f}, peak RSS {peak:.0f} MiB"
    )
    return ratio <= 2.5 and peak <= 300


def one_tensor_differs():
    with open("model.safetensors", "r+b") as file:
        file.seek(-TENSOR_BYTES, os.SEEK_END)
        file.write(bytes(TENSOR_BYTES))
    script = "ingest 'model.safetensors' as act; diff ref act"
    output = subprocess.run([*TENSORQL, script], check=True, capture_output=True).stdout
    summary = json.loads(output.splitlines()[-1])["summary"]
    print(
        f"diff with {summary['differs']} tensor of 8 MiB changed: read {summary['bytes_read'] / MIB:.1f} MiB"
    )
    return summary["differs"] == 1 and summary["bytes_read"] <= 20 * MIB


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="where to write three times that much")
    options = parser.parse_args()
    with TemporaryDirectory(dir=options.folder) as folder:
        os.chdir(folder)
        met = [compare(dtype, options.mib * MIB // TENSOR_BYTES, options.rounds) for dtype in TYPES]
        return int(not all([*met, one_tensor_differs()]))


if __name__ == "__main__":
    sys.exit(main())
