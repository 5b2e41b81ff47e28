"""What capturing 4 GiB of activations adds to peak RSS: python tests/benchmarks/capture_memory.py

Target: at most 300 MiB plus the largest tensor.
"""

import json
import resource
import subprocess
import sys
import time
from contextlib import nullcontext
from tempfile import TemporaryDirectory

MIB = 1 << 20
TOTAL_MIB = 4096
TENSOR_MIB = (64, 1)


def run(tensor_mib, store):
    import torch

    import tensorql as tql

    model = torch.nn.Sequential(*(torch.nn.Tanh() for _ in range(14)))  # With input and output, 16 tensors.
    batch = torch.randn(tensor_mib * 256, 1024)
    started = time.perf_counter()
    with torch.no_grad(), tql.connect(store).capture(model, "run") if store else nullcontext():
        for _ in range(TOTAL_MIB // (16 * tensor_mib)):
            model(batch)
    seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    stored = tql.connect(store).query("show snapshots").rows[0]["nbytes"] if store else 0
    print(json.dumps([seconds, peak / (MIB if sys.platform == "darwin" else 1024), stored / MIB]))


def in_a_new_process(tensor_mib, store):
    command = [sys.executable, __file__, str(tensor_mib), store]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main():
    missed = False
    for tensor_mib in TENSOR_MIB:
        with TemporaryDirectory() as store:
            plain_seconds, plain_peak, _ = in_a_new_process(tensor_mib, "")
            seconds, peak, stored = in_a_new_process(tensor_mib, store)
        assert stored == TOTAL_MIB
        missed |= peak - plain_peak > 300 + tensor_mib
        print(
            f"{stored:.0f} MiB in tensors of {tensor_mib} MiB: peak RSS {plain_peak:.0f} -> {peak:.0f} MiB "
            f"(+{peak - plain_peak:.0f}, limit {300 + tensor_mib}), {plain_seconds:.1f} -> {seconds:.1f} s"
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(run(int(sys.argv[1]), sys.argv[2]) if sys.argv[1:] else main())
