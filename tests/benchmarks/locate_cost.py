"""What `locate` costs on SmolLM2-135M at 512 tokens, with five faults: python tests/benchmarks/locate_cost.py

Targets: at most 12 times one forward pass, and no more memory than one copy of the model and 400 MiB.
Arguments name other types for the port. The forward pass is then that of the slower side.
"""

import re
import statistics
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import tensorql as tql

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.port_faults import with_five_faults

MIB = 1 << 20
MOST_FORWARDS, SPARE_MIB = 12, 400


def seconds(action):
    started = time.perf_counter()
    with torch.no_grad():
        result = action()
    return time.perf_counter() - started, result


def resident_mib(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(reference, port, ids):
    before = resident_mib("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    located, result = seconds(lambda: tql.locate(reference, port, (ids,)))
    added = resident_mib("VmHWM") - before
    assert len(result.rows) == 5, result
    forwards = [
        statistics.median(seconds(lambda model=model: model(ids))[0] for _ in range(3))
        for model in (reference, port)
    ]
    allowed = sum(parameter.nbytes for parameter in reference.parameters()) / MIB + SPARE_MIB
    print(
        f"{port.dtype} port: {located:.1f} s, {located / max(forwards):.1f} forward passes (limit "
        f"{MOST_FORWARDS}; reference {forwards[0]:.2f} s, port {forwards[1]:.2f} s), "
        f"+{added:.0f} MiB (limit {allowed:.0f})"
    )
    return located <= MOST_FORWARDS * max(forwards) and added <= allowed


def main(dtypes):
    reference = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M", dtype=torch.float32).eval()
    ids = torch.randint(1000, 20000, (1, 512), generator=torch.Generator().manual_seed(0))
    met = [measure(reference, with_five_faults(reference, getattr(torch, name)), ids) for name in dtypes]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["float32"]))
