"""What `locate` costs on SmolLM2-135M at 512 tokens: python tests/benchmarks/locate_cost.py [CASE ...]

Targets: at most 10 forward passes for a sound port and 20 for a faulty one, in no more memory than one copy
of the model and 400 MiB. A forward pass is that of the slower side. Against its Q4_K_M file in llama.cpp, the
target is 40 forward passes of the reference.
"""

import os
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM

import tensorql as tql

sys.path.insert(0, str(Path(__file__).parents[1]))
from support import llama_cpp, zoo
from support.port_faults import with_five_faults

MIB = 1 << 20
SPARE_MIB = 400
MODEL = "HuggingFaceTB/SmolLM2-135M"
ENGINE_CASE = "Q4_K_M"
ENGINE_FORWARDS = 40
CASES = {
    "sound-float32": (lambda model: zoo.with_eager_attention(model, torch.float32), 0, 10),
    "sound-bfloat16": (lambda model: zoo.in_type(model, torch.bfloat16), 0, 10),
    "faulty-float32": (lambda model: with_five_faults(model, torch.float32), 5, 20),
    "faulty-bfloat16": (lambda model: with_five_faults(model, torch.bfloat16), 5, 20),
}


def seconds(action):
    started = time.perf_counter()
    with torch.no_grad():
        result = action()
    return time.perf_counter() - started, result


def resident_mib(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(case, reference, ids):
    make, n_faults, most_forwards = CASES[case]
    port = make(reference)
    forwards = [
        statistics.median(seconds(lambda model=model: model(ids))[0] for _ in range(3))
        for model in (reference, port)
    ]
    before = resident_mib("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    located, result = seconds(lambda: tql.locate(reference, port, (ids,)))
    added = resident_mib("VmHWM") - before
    assert len(result.rows) == n_faults and result.passed == (not n_faults), result
    cost = located / max(forwards)
    allowed = sum(parameter.nbytes for parameter in reference.parameters()) / MIB + SPARE_MIB
    print(
        f"{case}: {located:.1f} s in {result.summary['runs']} runs, {cost:.1f} forward passes (limit "
        f"{most_forwards}; reference {forwards[0]:.2f} s, port {forwards[1]:.2f} s), "
        f"+{added:.0f} MiB (limit {allowed:.0f})"
    )
    return cost <= most_forwards and added <= allowed


def measure_engine(reference, ids):
    os.environ.setdefault("TENSORQL_LIBLLAMA", str(llama_cpp.FOLDER))
    folder = snapshot_download(MODEL, allow_patterns=llama_cpp.MODEL_FILES)
    with tempfile.TemporaryDirectory() as scratch:
        llama_cpp.convert([{"model": folder, "out": f"{scratch}/model.gguf"}])
        file = llama_cpp.quantize(f"{scratch}/model.gguf", ENGINE_CASE)
        forward = statistics.median(seconds(lambda: reference(ids))[0] for _ in range(5))
        located, result = seconds(lambda: tql.locate(reference, file, (ids,)))
    assert result.passed, result
    print(
        f"{ENGINE_CASE}: {located:.1f} s in {result.summary['runs']} runs, {located / forward:.1f} forward "
        f"passes (limit {ENGINE_FORWARDS}; reference {forward:.2f} s)"
    )
    return located <= ENGINE_FORWARDS * forward


def main(cases):
    reference = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    ids = torch.randint(1000, 20000, (1, 512), generator=torch.Generator().manual_seed(0))
    met = [
        measure(case, reference, ids) if case in CASES else measure_engine(reference, ids) for case in cases
    ]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or [*CASES, ENGINE_CASE]))
