"""Writes the benchmark's inputs: python inputs.py FUNCTION ARGUMENTS..."""

import json
import sys
from math import prod

import ml_dtypes
import numpy as np

CODES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32", "float64": "F64"}
POOL = 1 << 24


def write_safetensors(path, dtype, shapes, noise=0.0):
    """Gaussian values, the same for every path but for `noise`. They are streamed, so any size will do."""
    random, header, offset = np.random.default_rng(0), {}, 0
    values = random.standard_normal(2 * POOL, np.float32)
    values += np.float32(noise) * random.standard_normal(2 * POOL, np.float32)
    values = values.astype(getattr(ml_dtypes, dtype, dtype))
    for name, shape in shapes.items():
        span = [offset, offset := offset + prod(shape) * values.itemsize]
        header[name] = {"dtype": CODES[dtype], "shape": shape, "data_offsets": span}
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    with open(path, "wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for start in range(0, offset // values.itemsize, POOL):
            count = min(POOL, offset // values.itemsize - start)
            file.write(values[random.integers(POOL) :][:count].view(np.uint8).data)


def pair(dtype, *groups):
    """ref.safetensors and act.safetensors. Each group is COUNTxROWSxCOLUMNS."""
    sizes = [[int(size) for size in group.split("x")] for group in groups]
    shapes = [shape for count, *shape in sizes for _ in range(count)]
    named = {f"layers.{number}.w": shape for number, shape in enumerate(shapes)}
    write_safetensors("ref.safetensors", dtype, named)
    write_safetensors("act.safetensors", dtype, named, noise=0.01)


def close(dtype):
    """close.safetensors: ref.safetensors with about half its values moved by one step of their type."""
    word = np.dtype(f"u{np.dtype(getattr(ml_dtypes, dtype, dtype)).itemsize}")
    steps = np.random.default_rng(1).integers(0, 2, POOL, word)
    with open("ref.safetensors", "rb") as source, open("close.safetensors", "wb") as target:
        length = source.read(8)
        target.write(length + source.read(int.from_bytes(length, "little")))
        while len(values := np.frombuffer(source.read(steps.nbytes), word)):
            target.write((values ^ steps[: len(values)]).data)


def as_pt(*stems):
    import torch
    from safetensors.torch import load_file

    for stem in stems:
        torch.save(load_file(f"{stem}.safetensors"), f"{stem}.pt")


def as_gguf(stem):
    """The same values as BF16, and as Q8_0 twice over, so that this file too holds about as many bytes."""
    import gguf
    from safetensors.numpy import load_file

    tensors = load_file(f"{stem}.safetensors")
    for kind, copies in (
        (gguf.GGMLQuantizationType.BF16, [""]),
        (gguf.GGMLQuantizationType.Q8_0, ["", ".again"]),
    ):
        writer = gguf.GGUFWriter(f"{stem}.{kind.name}.gguf", "llama")
        for name, values in tensors.items():
            blocks = (
                values.view(np.uint8) if len(copies) == 1 else gguf.quantize(values.astype(np.float32), kind)
            )
            for copy in copies:
                writer.add_tensor(name + copy, blocks, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def smollm2():
    """Links to the base and the Instruct weights, and both as float32 HDF5, which has no bfloat16."""
    import os

    import h5py
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    for stem, end in (("ref", ""), ("act", "-Instruct")):
        os.symlink(
            hf_hub_download(f"HuggingFaceTB/SmolLM2-135M{end}", "model.safetensors"), f"{stem}.safetensors"
        )
        with h5py.File(f"{stem}.h5", "w") as file:
            for name, values in load_file(f"{stem}.safetensors").items():
                file[name] = values.astype(np.float32)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
