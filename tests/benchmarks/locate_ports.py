"""`locate` across frameworks, with no map of names: python tests/benchmarks/locate_ports.py [jax] [onnx]

Targets: two faults in a JAX port of SmolLM2 are named and nothing else is, the port passes without them, and
the ONNX export of each model of `locate_accuracy.py` passes. Name some models to export only those.
"""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from locate_accuracy import MODELS, decoder

import tensorql as tql

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.jax_llama import jax_llama
from support.onnx_exports import exported

FAULTS = {(0, "eps"): "model.layers.0.input_layernorm", (9, "gelu"): "model.layers.9.mlp.act_fn"}


def judged(label, origins, *arguments, **options):
    started = time.perf_counter()
    result = tql.locate(*arguments, **options)
    is_right = result.summary["origins"] == origins and result.passed == (not origins)
    print(
        f"{label}, {time.perf_counter() - started:.0f} s{'' if is_right else ': MISSED'}\n{result}",
        flush=True,
    )
    return is_right


def jax_ports():
    model, inputs = decoder("HuggingFaceTB/SmolLM2-135M")
    for faults in (FAULTS, {}):
        label, port = f"SmolLM2 in JAX with {len(faults)} faults", jax_llama(model, faults)
        yield judged(label, list(faults.values()), model.eval(), port, inputs["input_ids"])


def onnx_exports(words):
    for name, load in MODELS.items():
        if not words or any(word in name for word in words):
            model, inputs = load(name)
            model.config.use_cache = False
            with TemporaryDirectory() as folder:
                path = exported(model.eval(), inputs, f"{folder}/model.onnx")
                yield judged(f"{name} in ONNX", [], model, path, kwargs=inputs)


@torch.no_grad()
def main(chosen):
    results = list(jax_ports()) if not chosen or "jax" in chosen else []
    if chosen != ["jax"]:
        results += onnx_exports([word for word in chosen if word not in ("jax", "onnx")])
    print(f"{sum(results)} of {len(results)} are right")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
