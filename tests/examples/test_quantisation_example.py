import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.heavy
@pytest.mark.models
def test_the_layer_whose_scales_were_doubled_ranks_first_and_alone_fails_the_gate():
    pytest.importorskip("huggingface_hub")
    example = Path(__file__).parents[2] / "examples" / "rank_quantised_layers.py"
    done = subprocess.run([sys.executable, example], capture_output=True, encoding="utf-8")
    assert done.returncode == 1, done.stderr
    layer, lines = "model.layers.17.mlp.up_proj.weight", done.stdout.splitlines()
    assert next(line for line in lines if line.startswith("model.")).startswith(layer)
    assert lines[-1] == f"over budget: {layer}"
