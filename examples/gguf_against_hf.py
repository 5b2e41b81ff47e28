"""Checks a Llama-family GGUF against its Hugging Face weights. Needs the 'formats' extra.

    python examples/gguf_against_hf.py [MODEL_FOLDER MODEL.gguf]

With no arguments it converts a small random model as llama.cpp does: other names, the rows of each query
and key head interleaved, no copy of the tied output layer, and matrices in Q8_0.
"""

import sys
from tempfile import TemporaryDirectory

import gguf
import numpy as np
from safetensors.numpy import save_file

import tensorql as tql

WIDTH, HEAD_SIZE, LAYERS = 128, 32, 3
SHAPES = {
    "self_attn.q_proj": (WIDTH, WIDTH),
    "self_attn.k_proj": (2 * HEAD_SIZE, WIDTH),
    "self_attn.v_proj": (2 * HEAD_SIZE, WIDTH),
    "self_attn.o_proj": (WIDTH, WIDTH),
    "mlp.gate_proj": (256, WIDTH),
    "mlp.up_proj": (256, WIDTH),
    "mlp.down_proj": (WIDTH, 256),
    "input_layernorm": (WIDTH,),
    "post_attention_layernorm": (WIDTH,),
}


def make_models(folder):
    rng = np.random.default_rng(0)
    shapes = {"model.embed_tokens.weight": (512, WIDTH), "model.norm.weight": (WIDTH,)}
    shapes |= {f"model.layers.{n}.{part}.weight": SHAPES[part] for n in range(LAYERS) for part in SHAPES}
    weights = {name: 0.02 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    save_file(
        weights | {"lm_head.weight": weights["model.embed_tokens.weight"]}, f"{folder}/model.safetensors"
    )

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, LAYERS)
    writer = gguf.GGUFWriter(f"{folder}/model.gguf", "llama")
    for name, weight in weights.items():
        if "q_proj" in name or "k_proj" in name:
            weight = weight.reshape(-1, 2, HEAD_SIZE // 2, WIDTH).swapaxes(1, 2).reshape(weight.shape)
        kind = gguf.GGMLQuantizationType["Q8_0" if weight.ndim == 2 else "F32"]
        writer.add_tensor(
            names.get_name(name, [".weight"]), gguf.quants.quantize(weight, kind), raw_dtype=kind
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return f"{folder}/model.safetensors", f"{folder}/model.gguf"


with TemporaryDirectory() as folder:
    hf, converted = sys.argv[1:] or make_models(folder)
    db = tql.connect()
    fix = db.query("why $hf $gguf", hf=hf, gguf=converted).summary["fix"]
    print("The view that aligns them:", *fix.split(" | "), sep="\n  ")

    # Keep this view in a script: from now on the check is one gate, with nothing guessed.
    db.execute(f"let aligned = $gguf | {fix}", gguf=converted)
    for row in db.query("diff $hf aligned group by pattern select pattern, max(rel_l2) as worst", hf=hf).rows:
        print(row["pattern"].ljust(48), "unpaired" if row["worst"] is None else f"rel_l2 {row['worst']:.4f}")
    gate = db.query("diff $hf aligned expect rel_l2 < 0.02", hf=hf)
    print("PASSED" if gate.passed else "FAILED", f"for {gate.summary['selected']} tensors")
    sys.exit(not gate.passed)
