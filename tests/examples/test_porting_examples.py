import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
OUTCOMES = {
    "gguf_against_hf": (
        "gguf",
        0,
        [
            "rename 'blk.{n}.attn_q.*' to 'model.layers.{n}.self_attn.q_proj.*'",
            "map 'model.layers.{n}.self_attn.q_proj.weight' to deinterleave(x, heads=4)",
            "map 'model.layers.{n}.self_attn.k_proj.weight' to deinterleave(x, heads=2)",
            "derive 'lm_head.weight' from tensor('model.embed_tokens.weight')",
            "PASSED for 30 tensors",
        ],
    ),
    "onnx_against_source": (
        "onnx",
        1,
        ["layers.1.weight: renamed: it is 'onnx::MatMul_790'", "2.bias: constant", "FAILED: layers.2.bias\n"],
    ),
    "locate_port_bugs": ("torch", 1, ["blocks.1.norm  rel_l2", "born in 2 places", "once mended: rounding"]),
    "quantisation_budget": ("numpy", 1, ["over budget: layers.2.weight\n"]),
    "lora_merge_check": (
        "numpy",
        1,
        [
            "wrong: layers.1.q.weight\n",
            "scaled: the actual's change from the base is the reference's times 0.5",
        ],
    ),
}


@pytest.mark.parametrize("name", OUTCOMES)
def test_an_example_runs_alone_and_finds_what_it_planted(name, tmp_path):
    library, code, phrases = OUTCOMES[name]
    pytest.importorskip(library)
    command = [sys.executable, EXAMPLES / f"{name}.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert done.returncode == code, done.stderr
    assert [phrase for phrase in phrases if phrase not in done.stdout] == [], done.stdout + done.stderr
