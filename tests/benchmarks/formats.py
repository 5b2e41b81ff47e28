"""Diffs of one large model in several formats, each a whole process: python tests/benchmarks/formats.py

Prints the median time as a ratio to safetensors, and the peak RSS. Exits 1 if a target is missed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import TENSORQL, interleaved, script

MAX_RSS_MIB = 400
MAX_PYTORCH_RATIO = 1.3
FORMS = ["safetensors", "pt", "bf16.gguf", "q8_0.gguf"]
TENSOR_SHAPE = (8192, 4096)


def write(folder, gib):
    """Two sides in each form. The Q8_0 files are as large as the others, so they hold more elements."""
    import gguf
    import torch
    from safetensors.torch import save_file

    kinds = gguf.GGMLQuantizationType
    for seed, side in enumerate(("ref", "act")):
        torch.manual_seed(seed)
        first = torch.randn(TENSOR_SHAPE).bfloat16()
        tensors = {f"layers.{n}.weight": first.roll(n) for n in range(int(gib * 2**30) // first.nbytes)}
        save_file(tensors, folder / f"{side}.safetensors")
        torch.save(tensors, folder / f"{side}.pt")
        blocks = gguf.quants.quantize(first.float().numpy(), kinds.Q8_0)
        for kind, arrays in {
            kinds.BF16: [tensor.view(torch.uint16).numpy() for tensor in tensors.values()],
            kinds.Q8_0: [blocks] * (int(gib * 2**30) // blocks.nbytes),
        }.items():
            writer = gguf.GGUFWriter(folder / f"{side}.{kind.name.lower()}.gguf", "llama")
            for number, array in enumerate(arrays):
                writer.add_tensor(f"layers.{number}.weight", array, raw_dtype=kind)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
            writer.close()
    os.sync()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=2, help="size of each of the eight files")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="where to put the files; the temporary folder by default")
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.write:
        return write(options.write, options.gib)
    costs = {}
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        subprocess.run(script("formats.py", "--write", folder, "--gib", options.gib), check=True)
        for forms in (FORMS[:2], FORMS[2:]):  # Two forms at a time fit in the page cache.
            queries = {form: f"diff '{folder}/ref.{form}' '{folder}/act.{form}'" for form in forms}
            costs |= interleaved(
                {form: [*TENSORQL, "-c", text] for form, text in queries.items()}, options.rounds
            )
    ratios = {form: cost.seconds / costs["safetensors"].seconds for form, cost in costs.items()}
    print(f"{'format':12} {'seconds':>8} {'ratio':>6} {'CPU s':>6} {'peak MiB':>9}")
    for form, cost in costs.items():
        print(
            f"{form:12} {cost.seconds:8.2f} {ratios[form]:6.2f} {cost.cpu_seconds:6.2f} {cost.peak_mib:9.0f}"
        )
    return max(cost.peak_mib for cost in costs.values()) > MAX_RSS_MIB or ratios["pt"] > MAX_PYTORCH_RATIO


if __name__ == "__main__":
    sys.exit(main())
