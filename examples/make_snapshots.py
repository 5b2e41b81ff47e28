"""Write ref.safetensors and act.safetensors: a small model, and a port of it with one planted fault.

Usage: python make_snapshots.py [FOLDER]
"""

import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

WIDTH = 64
FAULTY = "slat.blocks.1.mlp.fc1.weight"


def model(random):
    shapes = {"encoder.embed.weight": (256, WIDTH), "encoder.norm.weight": (WIDTH,)}
    for block in range(3):
        shapes |= {
            f"slat.blocks.{block}.attn.qkv.weight": (3 * WIDTH, WIDTH),
            f"slat.blocks.{block}.mlp.fc1.weight": (4 * WIDTH, WIDTH),
            f"slat.blocks.{block}.mlp.fc1.bias": (4 * WIDTH,),
            f"slat.blocks.{block}.mlp.fc2.weight": (WIDTH, 4 * WIDTH),
        }
    return {name: random.normal(0, 0.02, shape).astype(np.float32) for name, shape in shapes.items()}


def main(folder):
    random = np.random.default_rng(0)
    ref = model(random)
    # A faithful port still differs in the last bits.
    act = {name: (w * (1 + random.normal(0, 1e-7, w.shape))).astype(np.float32) for name, w in ref.items()}
    act[FAULTY][17] *= -1
    folder.mkdir(parents=True, exist_ok=True)
    save_file(ref, folder / "ref.safetensors")
    save_file(act, folder / "act.safetensors")
    print(f"wrote ref.safetensors and act.safetensors; row 17 of {FAULTY} has the wrong sign in act")


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "."))
