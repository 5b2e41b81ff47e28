import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("parser", "cases"), [("queries", 400), ("headers", 1000), ("pickles", 1000), ("dump-names", 300)]
)
def test_a_short_seeded_run_finds_no_fault(parser, cases):
    if parser == "pickles":
        pytest.importorskip("torch")
    command = [sys.executable, Path(__file__).with_name("run.py"), parser, "--cases", str(cases)]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    accepted = int(re.search(r"(\d+) accepted", finished.stdout)[1])
    assert cases // 20 < accepted < cases, (
        "the cases should reach past the first checks, and some should fail"
    )
