import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
OUTCOMES = {
    "port_audit": (1, ["worst is slat.feats", "[17,5]", "FAILED: 1 of 4 gates failed"]),
    "round_trip": (0, ["PASS  the copy is exact: 4 rows checked"]),
    "health_check": (1, ["worst is block.5.out", "worst is block.3.out", "FAILED: 2 of 3 gates failed"]),
    "switch_from_hook_diff": (1, ["match(thresh-fail)  1.250000e-1", "matched=2", "threshold_failures=1"]),
    "switch_from_rlx": (0, ['"passed": true', '"numel": 8']),
    "switch_from_compare_models": (0, ["'mismatched_params': [], 'mismatched_buffers': ['inv_freq']"]),
    "switch_from_hipdnn": (0, ["both validators pass", "1 of 1 row failed"]),
    "switch_from_mindspore": (0, ['"condition": 18', '"hit": true', '"iteration": 2']),
}


@pytest.mark.parametrize("name", OUTCOMES)
def test_an_example_runs_alone_and_finds_what_it_planted(name, tmp_path):
    if name == "switch_from_compare_models":
        pytest.importorskip("torch")
    command = [sys.executable, EXAMPLES / f"{name}.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")
    code, phrases = OUTCOMES[name]
    assert done.returncode == code, done.stderr
    assert [phrase for phrase in phrases if phrase not in done.stdout] == [], done.stdout + done.stderr
    assert list(tmp_path.iterdir()) == []
