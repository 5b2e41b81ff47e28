"""`locate` on a JAX port of SmolLM2, with no map of names: python tests/benchmarks/locate_jax.py

Targets: its two faults are named and nothing else is, and without them it passes.
"""

import sys
import time
from pathlib import Path

from locate_accuracy import real

import tensorql as tql

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.jax_llama import jax_llama

FAULTS = {(0, "eps"): "model.layers.0.input_layernorm", (9, "gelu"): "model.layers.9.mlp.act_fn"}


def main():
    model, inputs = real("HuggingFaceTB/SmolLM2-135M")
    missed = False
    for faults in (FAULTS, {}):
        port, started = jax_llama(model, faults), time.perf_counter()
        result = tql.locate(model.eval(), port, inputs["input_ids"][:1])
        print(f"with {len(faults)} faults, in {time.perf_counter() - started:.0f} s:\n{result}", flush=True)
        missed |= result.summary["origins"] != list(faults.values()) or result.passed == bool(faults)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
