"""The built distributions work away from the checkout. They borrow this environment's dependencies."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
JOB = "ingest 'ref.safetensors' as ref; ingest 'act.safetensors' as act; diff ref act having max_abs>1e-3"


def run(*command, **options):
    return subprocess.run(
        [sys.executable, *command], check=True, capture_output=True, text=True, **options
    ).stdout


def test_a_wheel_built_from_the_sdist_runs_the_main_job(tmp_path):
    pytest.importorskip("hatchling")
    run("-m", "hatchling", "build", "--target", "sdist", "--directory", tmp_path / "dist", cwd=ROOT)
    (sdist,) = (tmp_path / "dist").iterdir()
    run("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--target", "site", sdist)
    assert Path("site/tensorql/py.typed").exists()
    installed = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    assert run("-c", "import tensorql; print(tensorql.__file__)", env=installed).startswith(str(tmp_path))
    run(ROOT / "examples" / "make_snapshots.py")
    printed = run("-m", "tensorql", "--format", "json", "-c", JOB, env=installed)
    assert [row["name"] for row in json.loads(printed.splitlines()[-1])["rows"]] == [
        "slat.blocks.1.mlp.fc1.weight"
    ]
    run("-m", "tensorql", "-c", "diff ref act into 'report.html'", env=installed)
    assert "slat.blocks.1.mlp.fc1.weight" in Path("report.html").read_text("utf-8")
    Path("test_golden.py").write_text("def test_it(tensor_regression):\n    tensor_regression.check([1.5])\n")
    (entry_points,) = Path("site").glob("tensorql-*/entry_points.txt")
    assert "[pytest11]\ntensorql = tensorql.regression.hooks\n" in entry_points.read_text()
    only_ours = installed | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    run("-m", "pytest", "-p", "tensorql", "--tensorql-update", "test_golden.py", env=only_ours)
    assert Path("__tensors__/test_golden/test_it.safetensors").exists()
