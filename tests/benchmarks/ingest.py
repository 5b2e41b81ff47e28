"""Ingest against `cp` plus `sync`, and what the store spares a diff: python tests/benchmarks/ingest.py

Targets: at most 2.5x, within 300 MiB; snapshots that differ in one 8 MiB tensor read at most 20 MiB.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from tempfile import TemporaryDirectory

from harness import MIB, TENSORQL, interleaved, script, warm

TENSOR_MIB = 8
ROWS = {"bfloat16": 4096, "float32": 2048}  # Of 1024 columns, to make a tensor of that size.
RUN = [*TENSORQL, "--format", "json", "--store", "out", "-c"]


def start_afresh(command):
    warm(command)
    shutil.rmtree("out", ignore_errors=True)
    os.mkdir("out")
    os.sync()


def compare(dtype, mib, rounds):
    subprocess.run(script("inputs.py", "pair", dtype, f"{mib // TENSOR_MIB}x{ROWS[dtype]}x1024"), check=True)
    commands = {
        "copy": ["sh", "-c", "cp ref.safetensors out/copy && sync out/copy"],
        "ingest": [*RUN, "ingest 'ref.safetensors' as ref"],
    }
    costs = interleaved(commands, rounds, start_afresh)
    copy, ingest, peak = costs["copy"].seconds, costs["ingest"].seconds, costs["ingest"].peak_mib
    print(f"{dtype}: ingest {ingest:.2f} s / copy {copy:.2f} s = {ingest / copy:.2f}, peak {peak:.0f} MiB")
    return ingest / copy <= 2.5 and peak <= 300


def one_tensor_differs():
    with open("ref.safetensors", "r+b") as file:
        file.seek(-TENSOR_MIB * MIB, os.SEEK_END)
        file.write(bytes(TENSOR_MIB * MIB))
    output = subprocess.check_output([*RUN, "ingest 'ref.safetensors' as act; diff ref act"])
    summary = json.loads(output.splitlines()[-1])["summary"]
    print(
        f"diff with {summary['differs']} tensor of 8 MiB changed: read {summary['bytes_read'] / MIB:.1f} MiB"
    )
    return summary["differs"] == 1 and summary["bytes_read"] <= 20 * MIB


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="where to write four times that much")
    options = parser.parse_args()
    with TemporaryDirectory(dir=options.folder) as folder:
        os.chdir(folder)
        met = [compare(dtype, options.mib, options.rounds) for dtype in ROWS]
        return int(not all([*met, one_tensor_differs()]))


if __name__ == "__main__":
    sys.exit(main())
