"""A 2 GiB bfloat16 model against its quantised forms: python quantized.py [FORM ...]

The layers have the shapes of an 8-billion-parameter model. Their codes are random, which costs the same.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from harness import MIB, interleaved, script
from run import missed, peak, ratio, row, tensorql

GROUPS = ("8x4096x4096", "8x14336x4096", "8x4096x14336")
FOLDERS, GGUF_TYPES = ("compressed-tensors", "gptq", "awq", "nf4"), ("Q8_0", "Q4_K")
GROUP_SIZE = 128
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP_SIZE, "symmetric": True}


def shapes():
    sizes = [[int(size) for size in group.split("x")] for group in GROUPS]
    return [(n, k) for count, n, k in sizes for _ in range(count)]


def write_inputs(*forms):
    import numpy as np
    from inputs import write_safetensors

    named = {f"layers.{number}.weight": shape for number, shape in enumerate(shapes())}
    write_safetensors("ref.safetensors", "bfloat16", named)
    write_safetensors("act.safetensors", "bfloat16", named, noise=0.01)
    for form in forms:
        (write_gguf if form in GGUF_TYPES else write_folder)(form, named, np.random.default_rng(0))


def write_folder(form, named, random):
    import numpy as np
    from safetensors.numpy import save_file

    def words(*shape):
        return random.integers(1 << 32, size=shape, dtype=np.uint32).view(np.int32)

    def scales(*shape, dtype=np.float16):
        return random.uniform(0.1, 0.3, shape).astype(dtype)

    def layer(n, k):
        groups = k // GROUP_SIZE
        if form == "compressed-tensors":
            shape = np.array([n, k])
            return {
                "weight_packed": words(n, k // 8),
                "weight_scale": scales(n, groups),
                "weight_shape": shape,
            }
        if form == "nf4":
            state = json.dumps({"quant_type": "nf4", "blocksize": 64, "shape": [n, k]}).encode()
            return {
                "weight": words(n * k // 8).view(np.uint8).reshape(-1, 1),
                "weight.absmax": scales(n * k // 64, dtype=np.float32),
                "weight.quant_map": np.linspace(-1, 1, 16, dtype=np.float32),
                "weight.quant_state.bitsandbytes__nf4": np.frombuffer(state, np.uint8),
            }
        shared = {"qzeros": np.full((groups, n // 8), 0x77777777, np.int32), "scales": scales(groups, n)}
        if form == "awq":
            return {"qweight": words(k, n // 8), **shared}
        return {"qweight": words(k // 8, n), "g_idx": np.arange(k, dtype=np.int32) // GROUP_SIZE, **shared}

    settings = {"quant_method": form.replace("nf4", "bitsandbytes"), "bits": 4, "group_size": GROUP_SIZE}
    if form == "compressed-tensors":
        group = {"targets": ["Linear"], "weights": INT4}
        settings = {"quant_method": form, "format": "pack-quantized", "config_groups": {"group_0": group}}
    os.mkdir(form)
    Path(form, "config.json").write_text(json.dumps({"quantization_config": settings}))
    tensors = {
        name.removesuffix("weight") + part: values
        for name, shape in named.items()
        for part, values in layer(*shape).items()
    }
    save_file(tensors, f"{form}/model.safetensors")


def write_gguf(form, named, random):
    import gguf
    import numpy as np

    kind = gguf.GGMLQuantizationType[form]
    per_block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    writer = gguf.GGUFWriter(form, "llama")
    for name, (n, k) in named.items():
        blocks = random.integers(256, size=(n * k // per_block, block_bytes), dtype=np.uint8)
        blocks[:, :4].view(np.float16)[:] = 0.01
        writer.add_tensor(name, blocks.reshape(n, -1), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def with_library():
    """Prints the seconds that compressed-tensors and torch take, without their imports."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from peers import BLOCK, partial
    from safetensors import safe_open

    compressor = BaseCompressor.get_value_from_registry("pack-quantized")
    scheme, started = QuantizationScheme(targets=["Linear"], weights=INT4), time.perf_counter()
    with safe_open("ref.safetensors", "pt") as ref, safe_open(f"{FOLDERS[0]}/model.safetensors", "pt") as act:
        for name in ref.keys():  # noqa: SIM118
            parts = {f"weight_{key}": act.get_tensor(f"{name}_{key}") for key in ("packed", "scale", "shape")}
            sides = ref.get_tensor(name), compressor.decompress(parts, scheme)["weight"]
            for r, a in zip(*(side.reshape(-1).split(BLOCK) for side in sides)):
                partial(r.float(), a.float())
    print(time.perf_counter() - started)


def warm(command):
    buffer = bytearray(MIB)
    for path in Path().rglob("*"):
        if path.is_file() and f"'{path.parts[0]}'" in command[-1]:
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass


def main(*forms):
    forms = forms or (*FOLDERS, *GGUF_TYPES)
    if not os.path.exists("ref.safetensors"):
        subprocess.run(script("quantized.py", "--call", "write_inputs", *forms), check=True)
    commands = {"bfloat16": tensorql()}
    for form in forms:
        commands[form] = tensorql(
            "diff $ref $act" if form in GGUF_TYPES else "diff $ref ($act | dequantize)", act=form
        )
    costs = interleaved(commands, 3, before=warm)
    for form in forms:
        ratio(costs, form, "bfloat16", "<= 2.5")
        peak(costs, form, "<= 400")
    if FOLDERS[0] in forms:
        seconds = float(subprocess.check_output(script("quantized.py", "--call", "with_library")))
        row(
            "its library and torch / compressed-tensors",
            seconds / costs[FOLDERS[0]].seconds,
            ">= 3",
            f"{seconds:.1f} s",
        )
    return bool(missed)


if __name__ == "__main__":
    if sys.argv[1:2] == [
        "--call"
    ]:  # In a process of its own, since a child's peak RSS starts from this one's.
        globals()[sys.argv[2]](*sys.argv[3:])
    else:
        sys.exit(main(*sys.argv[1:]))
