"""A recipe of `impact` against Q4_K_M: python tests/benchmarks/impact_recipe.py [MODEL ...]

The recipe is chosen on Python's language reference, within the size of Q4_K_M. `llama-quantize` follows it,
and `llama-perplexity` measures both files on the GPL, as Debian has it. Exits 1 if a target is missed.
"""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

sys.path.insert(0, str(Path(__file__).parents[1]))

import transformers
from huggingface_hub import snapshot_download
from support import llama_cpp

import tensorql as tql

MODELS = ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct")
FORMS = ("Q4_0", "Q5_0", "Q8_0")
CHOSEN_ON = " ".join((topics["objects"] + topics["naming"]).split())[:9000]
MEASURED_ON = Path("/usr/share/common-licenses/GPL-3")
N_CHUNKS = 6
LEAST_GAIN = 0.2


def perplexity(model, *flags):
    command = [llama_cpp.FOLDER / "bin/llama-perplexity", "-m", model, "-c", "512", "--chunks", str(N_CHUNKS)]
    done = subprocess.run(
        [*command, "--kl-divergence-base", "logits.bin", *flags], capture_output=True, check=True
    )
    return (done.stdout + done.stderr).decode(errors="replace")


def divergence(model):
    return float(re.search(r"Mean +KLD: +([0-9.]+)", perplexity(model, "--kl-divergence"))[1])


def holds_for(name):
    source = snapshot_download(name, allow_patterns=llama_cpp.MODEL_FILES)
    llama_cpp.convert([{"model": source, "out": "model.gguf"}])
    usual = llama_cpp.quantize("model.gguf", "Q4_K_M")
    forms = [llama_cpp.quantize("model.gguf", kind, "--pure") for kind in FORMS]
    summary = tql.impact(
        source, forms, text=CHOSEN_ON, budget=os.path.getsize(usual), recipe="recipe.txt"
    ).summary
    mixed = llama_cpp.quantize("model.gguf", "Q8_0", "--tensor-type-file", "recipe.txt", out="mixed.gguf")
    perplexity("model.gguf", "-f", MEASURED_ON)
    ours, theirs = map(divergence, (mixed, usual))
    sizes = [os.path.getsize(each) for each in (mixed, usual)]
    print(
        f"{name}: KL {ours:.4f} against {theirs:.4f}, {1 - ours / theirs:.0%} lower, "
        f"in {sizes[0]:,} bytes against {sizes[1]:,}; "
        f"on its own text {summary['total']:.4f}, predicted {summary['predicted']:.4f}, "
        f"from {summary['batches']} batches in {summary['seconds']:.0f} s",
        flush=True,
    )
    return sizes[0] <= sizes[1] and ours <= (1 - LEAST_GAIN) * theirs


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    outcomes = []
    for model in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            outcomes.append(holds_for(model))
    sys.exit(int(not all(outcomes)))
