"""Diffs of one large model in several formats, each a whole process: python tests/benchmarks/formats.py

Prints the median time as a ratio to safetensors, and the peak RSS. Exits 1 if a target is missed.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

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


def measure(folder, form):
    """Wall seconds, CPU seconds and peak MiB."""
    query = f"diff 'ref.{form}' 'act.{form}'"
    started = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "tensorql", "-c", query], cwd=folder, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{query} failed")
    peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=2, help="size of each of the eight files")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--folder", help="where to put the files; the temporary folder by default")
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.write:
        return write(options.write, options.gib)
    folder = tempfile.mkdtemp(dir=options.folder)
    try:
        # In another process, since a child's peak RSS starts from its parent's.
        subprocess.run([sys.executable, __file__, "--write", folder, "--gib", str(options.gib)], check=True)
        runs = {form: [] for form in FORMS}
        for forms in (FORMS[:2], FORMS[2:]):  # Two forms at a time fit in the page cache.
            for _ in range(options.repeats + 1):
                for form in forms:
                    runs[form].append(measure(folder, form))
    finally:
        shutil.rmtree(folder)
    seconds = {form: statistics.median(run[0] for run in runs[form][1:]) for form in FORMS}
    peaks = {form: max(run[2] for run in runs[form][1:]) for form in FORMS}
    print(f"{'format':12} {'seconds':>8} {'ratio':>6} {'CPU s':>6} {'peak MiB':>9}")
    for form in FORMS:
        cpu, ratio = (
            statistics.median(run[1] for run in runs[form][1:]),
            seconds[form] / seconds["safetensors"],
        )
        print(f"{form:12} {seconds[form]:8.2f} {ratio:6.2f} {cpu:6.2f} {peaks[form]:9.0f}")
    return max(peaks.values()) > MAX_RSS_MIB or seconds["pt"] > MAX_PYTORCH_RATIO * seconds["safetensors"]


if __name__ == "__main__":
    sys.exit(main())
