"""When code is compiled, and what happens when it cannot be. Each case has a process of its own."""

import json
import subprocess
import sys

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from tensorql.jit import policy

RUN = """
import json, sys
import numpy as np
import tensorql as tql

kernel, failure = sys.argv[1:]
if failure == "import":
    sys.modules["llvmlite"] = None
elif failure != "none":
    import llvmlite.binding as llvm

    compile_, n_left = llvm.create_mcjit_compiler, int(failure)

    def failing(*arguments):
        global n_left
        n_left -= 1
        if n_left < 0:
            raise RuntimeError("no memory may be run here")
        return compile_(*arguments)

    llvm.create_mcjit_compiler = failing

db = tql.connect()
db.execute(f"set kernel = {kernel}")
results = db.execute(open("script.tql").read())
with db.writer("written", replace=True) as writer:
    writer.add("w", np.ones(1 << 18, np.float32))
lazy = np.asarray(db["('gptq' | dequantize)"]["fc.weight"])
print(json.dumps({
    "rows": [result.rows for result in results[:-1]],
    "causes": [row["cause"] for row in results[-1].rows],
    "warnings": [text for result in results for text in result.warnings if "compiled" in text],
    "lazy": float(lazy.sum()),
    "loaded": sys.modules.get("llvmlite") is not None,
}, default=str))
"""
SCRIPT = """
diff 'ref.safetensors' ('act.safetensors' | map '*' to x * 2) select name, status, max_abs, n_diff;
diff 'ref.safetensors' ('act.safetensors' | map 'w' to transpose(x)) per axis 0 select max_abs limit 3;
stats ('gptq' | dequantize) select name, min, max;
stats 'q8.gguf' select name, min, max;
stats ('gptq' | map 'fc.qweight' to dequantize(unpack(x, bits=4, axis=0), 0.5)) select name, min, max;
ingest 'act.safetensors' as act replace;
hist act with bins = 3;
heatmap 'ref.safetensors' act with bins = 2;
worst 'ref.safetensors' act limit 3;
peek act 'w'[:2, :2];
why 'ref.safetensors' act;
"""


@pytest.fixture(scope="module")
def answer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("policy")
    random = np.random.default_rng(0)
    weight = random.normal(size=(512, 512)).astype(np.float32)
    logits = np.array([-np.inf, 1, 2], np.float32)
    save_file({"w": weight, "logits": logits}, folder / "ref.safetensors")
    save_file({"w": weight.T.copy(), "logits": logits}, folder / "act.safetensors")
    (folder / "gptq").mkdir()
    layer = {
        "fc.qweight": random.integers(1 << 31, size=(256, 2048), dtype=np.int32),
        "fc.qzeros": random.integers(1 << 31, size=(16, 256), dtype=np.int32),
        "fc.scales": random.random((16, 2048)).astype(np.float16),
    }
    save_file(layer, folder / "gptq" / "model.safetensors")
    config = {"quant_method": "gptq", "bits": 4, "group_size": 128, "checkpoint_format": "gptq_v2"}
    (folder / "gptq" / "config.json").write_text(json.dumps({"quantization_config": config}))
    writer = gguf.GGUFWriter(folder / "q8.gguf", "test")
    q8 = gguf.GGMLQuantizationType.Q8_0
    writer.add_tensor("w", gguf.quantize(weight, q8), raw_dtype=q8)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    (folder / "script.tql").write_text(SCRIPT)

    def run(kernel, failure):
        command = [sys.executable, "-c", RUN, kernel, failure]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


@pytest.fixture(scope="module")
def by_numpy(answer):
    return answer("numpy", "none")


def test_numpy_never_loads_the_compiler(by_numpy):
    assert not by_numpy["loaded"]
    assert not by_numpy["warnings"]
    assert all(by_numpy["rows"])
    assert "transposed" in by_numpy["causes"]


@pytest.mark.parametrize(
    "failure", ["import", "0", *(pytest.param(str(n), marks=pytest.mark.heavy) for n in (1, 2, 4, 6, 9))]
)
def test_every_statement_answers_when_the_compiler_fails(answer, by_numpy, failure):
    """A number says how many routines are compiled before it does."""
    found = answer("compiled", failure)
    for key in ("rows", "causes", "lazy"):
        assert found[key] == by_numpy[key]
    (warning,) = found["warnings"]
    assert ("llvmlite" if failure == "import" else "no memory may be run here") in warning


@pytest.fixture
def new_process(monkeypatch):
    monkeypatch.setattr(policy, "_process", policy._Process())


def test_small_calls_are_compiled_once_they_add_up(new_process):
    size = policy.BREAK_EVEN // 4
    assert [policy.is_worthwhile(size) for _ in range(5)] == [False, False, False, True, True]
    assert not policy.is_worthwhile(100)
    with policy.kernel_setting("numpy"):
        assert not policy.is_worthwhile(size)


def test_a_large_job_decodes_with_compiled_code_from_its_first_call(new_process):
    assert policy.compiles_job("auto", policy.BREAK_EVEN)
    assert policy.is_worthwhile(1 << 17)


def test_what_ran_before_does_not_change_how_a_job_sums(new_process):
    assert policy.compiles_job("compiled", policy.BREAK_EVEN)
    assert not policy.compiles_job("auto", policy.BREAK_EVEN - 1)
