"""`impact` on real checkpoints of real models: python tests/benchmarks/impact_accuracy.py [MODEL ...]

The truth for a tensor is the mean of changing it alone and of restoring it alone, with the weights that the
quantiser's own library decodes. Exits 1 if a target is missed.
"""

import contextlib
import sys
import tempfile
import warnings
from pathlib import Path
from pydoc_data.topics import topics

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image
from scipy.stats import spearmanr
from support import checkpoints, llama_cpp
from support.impacts import true_impacts

import tensorql as tql

CAUSAL = transformers.AutoModelForCausalLM
CASES = {
    "sentence-transformers/all-MiniLM-L6-v2": (transformers.AutoModel, checkpoints.with_bitsandbytes),
    "facebook/dinov2-small": (transformers.AutoModel, checkpoints.with_compressed_tensors),
    "google-t5/t5-small": (transformers.AutoModelForSeq2SeqLM, checkpoints.with_compressed_tensors),
    "openai-community/gpt2": (CAUSAL, checkpoints.with_mlx),
    "HuggingFaceTB/SmolLM2-135M": (CAUSAL, checkpoints.with_llama_cpp),
}
PICTURE = Path(__file__).parents[2] / "docs/tutorial-report.png"
SHAPE = (2, 96)
MOST_GAP = 0.05
LEAST_CORRELATION = 0.95


def inputs_of(name, model):
    if model.main_input_name == "pixel_values":
        pixels = np.array(Image.open(PICTURE).convert("RGB").resize((224, 224)), np.float32) / 128 - 1
        return {"pixel_values": torch.from_numpy(pixels).permute(2, 0, 1)[None]}
    text = " ".join(topics["naming"].split())
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False)["input_ids"]
    ids = torch.tensor(ids[: SHAPE[0] * SHAPE[1]]).view(SHAPE)
    return {"input_ids": ids} | (
        {"decoder_input_ids": ids.roll(1, 1)} if model.config.is_encoder_decoder else {}
    )


def holds_for(name):
    kind, quantise = CASES[name]
    source = snapshot_download(name, allow_patterns=llama_cpp.MODEL_FILES)
    model = kind.from_pretrained(source, dtype=torch.float32).eval()
    inputs = inputs_of(name, model)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        decoded = quantise(source, kind, "quantised")
        result = tql.impact(model, "quantised", kwargs=inputs)
    total, truth = true_impacts(model, decoded, inputs)
    rows = {row["name"]: row for row in result.rows}
    summed = sum(row["impact"] or 0 for row in result.rows) / total
    ours, by_error = (
        spearmanr([rows[each][column] for each in truth], list(truth.values())).statistic
        for column in ("impact", "rel_l2")
    )
    print(
        f"{name}, {quantise.__name__.removeprefix('with_')}: {len(truth)} tensors, "
        f"{result.summary['measure']} {total:.3g} at {result.summary['points']} points; "
        f"shares sum to {summed:.1%}; rank correlation {ours:.3f}, and {by_error:.2f} by weight error",
        *result.warnings,
        flush=True,
    )
    return abs(summed - 1) <= MOST_GAP and ours >= LEAST_CORRELATION


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    outcomes = [holds_for(name) for name in sys.argv[1:] or CASES]
    sys.exit(int(not all(outcomes)))
