"""Times `why` on SmolLM2 against its fused and renamed form and its Q4_K_M, and on ten times as many tensors.

    python tests/benchmarks/why_speed.py [--rounds 3]

The ratio to diff is of whole processes, against a plain diff of the model with a copy of itself.
The other is of statements in one process, on layers of small tensors. It needs llama.cpp.
Exits 1 if a target is missed.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
from harness import TENSORQL, interleaved
from huggingface_hub import snapshot_download
from safetensors.numpy import save_file
from support import conversions, llama_cpp

import tensorql as tql

PARTS = {"attn.q_proj": 64, "attn.k_proj": 32, "attn.v_proj": 32, "attn.o_proj": 64, "mlp.gate_proj": 96}


def converted(tensors):
    return conversions.renamed(conversions.fused(tensors, 1)[0], "slashes", np.random.default_rng(0))


def on_smollm2(folder, rounds):
    model = snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=llama_cpp.MODEL_FILES)
    ref = f"{model}/model.safetensors"
    llama_cpp.convert([{"model": model, "out": f"{folder}/f16.gguf"}])
    quantised = llama_cpp.quantize(f"{folder}/f16.gguf", "Q4_K_M")
    tensors = {name: np.asarray(tensor) for name, tensor in tql.connect("no-store")[ref].items()}
    save_file(tensors, copy := f"{folder}/copy.safetensors")
    save_file(converted(tensors), act := f"{folder}/fused.safetensors")
    assert set(tql.why(ref, act).summary["causes"]) == {"fused", "renamed"}
    pairs = {"diff": ("diff", ref, copy), "fused": ("why", ref, act), "Q4_K_M": ("why", model, quantised)}
    costs = interleaved({name: [*TENSORQL, *pair] for name, pair in pairs.items()}, rounds)
    targets = {"fused": 5, "Q4_K_M": 10}
    return [
        (f"why, {name} / diff", costs[name].seconds, costs["diff"].seconds, targets[name]) for name in targets
    ]


def on_layers(folder, count, rounds):
    rng, sizes = np.random.default_rng(0), PARTS | {"mlp.up_proj": 96}
    ref = {
        f"model.layers.{n}.{part}.weight": rng.standard_normal((size, 64), np.float32)
        for n in range(count)
        for part, size in sizes.items()
    }
    paths = [f"{folder}/{side}{count}.safetensors" for side in ("ref", "act")]
    for tensors, path in zip((ref, converted(ref)), paths):
        save_file(tensors, path)
    seconds = []
    for _ in range(rounds + 1):
        started = time.perf_counter()
        assert set(tql.why(*paths).summary["causes"]) == {"fused", "renamed"}
        seconds.append(time.perf_counter() - started)
    return float(np.median(seconds[1:]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        few, many = (on_layers(folder, count, rounds) for count in (100, 1000))
        figures = [("6,000 tensors / 600", many, few, 12), *on_smollm2(folder, rounds)]
    for what, top, bottom, target in figures:
        print(f"{what}: {top / bottom:.1f} (target <= {target}); {top:.2f} s; {bottom:.2f} s")
    return int(any(top > target * bottom for _, top, bottom, target in figures))


if __name__ == "__main__":
    sys.exit(main())
