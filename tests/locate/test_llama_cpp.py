"""`locate` on files from llama.cpp's own converter, run by real llama.cpp."""

import json
import os
import random
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support import llama_cpp
from support.commands import tensorql

import tensorql as tql
from tensorql.plugin.runtime_conformance import CHECKS, Sample

torch = pytest.importorskip("torch")
engines = pytest.importorskip("support.engines")
pytestmark = [pytest.mark.heavy, pytest.mark.skipif(not llama_cpp.IS_INSTALLED, reason="needs llama.cpp")]

IDS = torch.randint(5, 300, (1, 48), generator=torch.Generator().manual_seed(0))
LIBRARIES = llama_cpp.FOLDER / "lib"


@pytest.fixture(autouse=True)
def library(monkeypatch):
    monkeypatch.setenv("TENSORQL_LIBLLAMA", str(LIBRARIES))


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Return a function that gives a tiny model's folder, and its file in some form."""
    root = tmp_path_factory.mktemp("models")

    def files(name, form="F16", **fault):
        folder = root / name
        if not folder.exists():
            engines.save_model(name, folder)
        out = f"{folder} {[*fault.values()]}.gguf"
        if not os.path.exists(out):
            llama_cpp.convert([{"model": str(folder), "out": out, **fault}])
        return str(folder), out if form == "F16" else llama_cpp.quantize(out, form)

    return files


def origins(reference, file, ids=IDS):
    return tql.locate(reference, file, (ids,)).summary["origins"]


@pytest.mark.parametrize("check", CHECKS)
def test_conformance(converted, check):
    folder, file = converted("llama")
    check(Sample(engines.reference_of(folder), file, (IDS,), "model.layers.1.self_attn.k_proj"))


@pytest.mark.parametrize(
    "name", ["llama", "gemma3", "qwen2 moe", "phi2", "gpt2", "olmo", "bert", "bloom", "deepseek3", "mamba"]
)
@pytest.mark.parametrize("form", ["F16", "Q4_K_M"])
def test_a_sound_file_passes_and_its_steps_are_compared(converted, name, form):
    result = tql.locate(*converted(name, form), (IDS,))
    assert result.summary["verdict"] == "rounding", result
    assert result.summary["paired"] > 20


def test_a_short_text_takes_the_int8_kernels_and_passes(converted):
    result = tql.locate(*converted("llama", "Q4_K_M"), text="import json")
    assert (result.summary["verdict"], result.summary["precision"]) == ("rounding", "int8")


def test_several_sequences_are_compared(converted):
    folder, file = converted("qwen3")
    reference = engines.reference_of(folder)
    ids = IDS.reshape(2, 24)
    assert tql.locate(reference, file, kwargs={"input_ids": ids, "attention_mask": ids > 0}).passed
    reference.model.layers[1].self_attn.scaling *= 4
    assert origins(reference, file, ids) == ["model.layers.1.self_attn:attention"]


def test_an_encoder_has_its_sequences_in_one_row(converted):
    result = tql.locate(*converted("bert"), (IDS.reshape(2, 24),))
    assert result.passed and len(result.warnings) == 1, result


def test_a_live_bfloat16_reference_passes_though_float16_rounds_its_smallest_weights(converted):
    folder, file = converted("llama")
    result = tql.locate(engines.transformers.AutoModelForCausalLM.from_pretrained(folder), file, (IDS,))
    assert result.passed, result


def test_a_file_whose_rules_are_not_known_passes_with_its_heads_interleaved(converted):
    result = tql.locate(*converted("granite moe", "Q8_0"), (IDS,))
    assert result.passed and "rules for 'granitemoe' are not known" in " ".join(result.warnings)
    assert len(result.warnings) == 1


def test_rows_in_another_order_that_nothing_undoes_are_a_fault_of_their_matrix(converted):
    rows = tql.locate(*converted("nemotron", fault="halves of up swapped"), (IDS,)).rows
    assert [row["name"] for row in rows] == [f"model.layers.{n}.mlp.up_proj" for n in range(3)]
    assert rows[0]["change"].startswith("blk.0.ffn_up.weight differs")


@pytest.mark.parametrize(
    ("name", "fault", "change"),
    [
        ("llama", "k and v swapped", "blk.1.attn_k.weight differs: its values are in blk.1.attn_v.weight"),
        ("qwen2", "biases dropped", "the port has no model.layers.1.self_attn.v_proj.bias"),
    ],
)
def test_a_swapped_or_dropped_weight_is_called_so(converted, name, fault, change):
    assert tql.locate(*converted(name, fault=fault, layer=1), (IDS,)).rows[0]["change"] == change


@pytest.mark.parametrize("fault", dict.fromkeys(engines.GRAPH_FAULTS), ids=lambda fault: fault.__name__)
def test_a_wrong_graph_is_named_at_its_step(converted, fault):
    folder, file = converted("qwen3 moe", "Q8_0")
    reference = engines.reference_of(folder)
    planted = fault(reference, random.Random(0))
    found = origins(reference, file)
    assert found and all(map(planted.is_at, found)), (planted, found)


def test_a_product_that_is_one_percent_off_is_found_in_a_quantised_file(converted):
    folder, file = converted("llama", "Q8_0")
    reference = engines.reference_of(folder)
    reference.model.layers[0].mlp.up_proj.register_forward_hook(lambda module, args, output: output * 1.01)
    assert origins(reference, file) == ["model.layers.0.mlp.up_proj"]


def test_a_fault_in_every_layer_is_one_line_with_the_node_and_the_setting(converted):
    code, out, _ = tensorql("locate", *converted("llama", fault="rotary base"))
    lines = out.splitlines()
    assert code == 1 and len(lines) <= 12
    assert lines[0].startswith("model.layers.*.self_attn:query  in layers 0 to 2")
    assert lines[1].strip() == "llama.rope.freq_base is 500000, not 50000"
    assert "Qcur-* (ROPE)" in lines[3]


def test_a_wrong_weight_is_named_in_both_sides_terms(converted):
    (row,) = tql.locate(*converted("llama", "Q4_K_M", fault="down scaled", layer=1), (IDS,)).rows
    assert (row["name"], row["port_name"]) == ("model.layers.1.mlp.down_proj", "ffn_out-1")
    assert row["change"] == "blk.1.ffn_down.weight differs (scaled)"


def test_a_converter_that_does_not_interleave_is_named_at_the_weights(converted):
    found = origins(*converted("llama", fault="q and k in halves"))
    assert found == [f"model.layers.{n}.self_attn.{part}_proj" for n in range(3) for part in "qk"]


def test_a_setting_that_these_tokens_cannot_show_still_fails(converted):
    result = tql.locate(*converted("gemma2", fault="window"), (IDS[:, :16],))
    assert [(row["name"], row["cause"]) for row in result.rows] == [
        ("metadata.gemma2.attention.sliding_window", "setting")
    ]


def test_a_nan_in_a_row_that_no_token_reaches_fails(converted, tmp_path):
    import gguf

    folder, file = converted("llama")
    tensors = gguf.GGUFReader(shutil.copy(file, tmp_path / "nan.gguf"), "r+").tensors
    next(tensor for tensor in tensors if tensor.name == "token_embd.weight").data[-1, 0] = float("nan")
    (row,) = tql.locate(folder, "nan.gguf", (IDS,)).rows
    assert (row["name"], row["change"]) == ("model.embed_tokens", "token_embd.weight has NaN or inf")


def test_the_command_is_a_gate_and_writes_json_and_a_report(converted):
    code, out, _ = tensorql("locate", *converted("llama"), "--format", "json", "--report", "found.html")
    assert (code, json.loads(out)["summary"]["verdict"]) == (0, "rounding")
    assert "rounding" in Path("found.html").read_text()


def test_the_library_is_found_beside_llama_cli(converted, monkeypatch):
    monkeypatch.delenv("TENSORQL_LIBLLAMA")
    monkeypatch.setenv("PATH", str(llama_cpp.FOLDER / "bin"))
    assert tql.locate(*converted("llama"), (IDS,)).passed


def error_of(folder, file, *options):
    code, out, err = tensorql("locate", folder, file, *options)
    assert (code, out) == (2, "") and "Traceback" not in err
    return " ".join(err.split())


def test_an_absent_library_is_an_error(converted, monkeypatch, tmp_path):
    files = converted("llama")
    monkeypatch.setenv("TENSORQL_LIBLLAMA", str(tmp_path))
    assert "there is no libllama.so there" in error_of(*files)
    monkeypatch.delenv("TENSORQL_LIBLLAMA")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "libllama.so was not found" in error_of(*files)


def test_another_library_is_an_error(converted, monkeypatch):
    monkeypatch.setenv("TENSORQL_LIBLLAMA", str(LIBRARIES / "libggml.so"))
    assert "the library has no llama_backend_init" in error_of(*converted("llama"))
    Path("libllama.so").write_text("not a library")
    monkeypatch.setenv("TENSORQL_LIBLLAMA", ".")
    assert "the library cannot be loaded" in error_of(*converted("llama"))


BUILDS = {
    "llama_context_params has an unknown layout": "struct p {int n[99];};"
    "struct p llama_context_default_params(void) {struct p p = {{7, 512, 2048, 512}}; return p;}",
    "ggml_tensor has an unknown layout": "char *ggml_get_name(char *tensor) {return tensor + 264;}",
    "crashed with signal 11": "int llama_decode(void) {return *(volatile int *) 0;}",
    "(Aborted). Its log says: half.cpp:7: GGML_ASSERT(done) failed": "void ggml_abort();"
    'int llama_decode(void) {ggml_abort("/src/half.cpp", 7, "GGML_ASSERT(%s) failed", "done"); return 0;}',
    "llama_decode fails with code -3": "int llama_decode(void) {return -3;}",
}
"""Each changes one function of the real library."""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize("message", BUILDS)
def test_a_build_of_another_layout_or_one_that_crashes_is_an_error(converted, monkeypatch, message):
    link = ["-Wl,--no-as-needed", f"-L{LIBRARIES}", f"-Wl,-rpath,{LIBRARIES}", "-lllama"]
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", "changed.so", *link]
    subprocess.run(command, input=BUILDS[message], text=True, check=True)
    monkeypatch.setenv("TENSORQL_LIBLLAMA", "changed.so")
    assert message in error_of(*converted("llama"))


def test_a_file_that_does_not_load_is_an_error_in_the_engines_words(converted):
    text = error_of(*converted("llama", fault="up dropped", layer=1))
    assert "the file does not load" in text and "missing tensor 'blk.1.ffn_up.weight'" in text


def test_arguments_that_the_engine_cannot_follow_are_errors(converted):
    folder, file = converted("llama")
    with pytest.raises(tql.TensorQLError, match="cannot follow attention_mask"):
        tql.locate(folder, file, (IDS,), {"attention_mask": IDS > 100})
    with pytest.raises(tql.TensorQLError, match="has 352 tokens"):
        tql.locate(folder, file, (IDS + 352,))


def test_no_process_is_left_after_an_interrupt(converted, monkeypatch):
    started = []
    start = subprocess.Popen
    folder, file = converted("llama")
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append(start(*a, **k)) or started[-1])
    reference = engines.reference_of(folder)

    def interrupt(*given):
        raise KeyboardInterrupt

    reference.model.norm.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        tql.locate(reference, file, (IDS,))
    assert started and all(child.poll() is not None for child in started)


@pytest.mark.models
def test_the_guide_shows_what_smollm2_gives():
    from gguf import GGUFReader
    from huggingface_hub import snapshot_download

    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=llama_cpp.MODEL_FILES)
    llama_cpp.convert([{"model": folder, "out": "model.gguf"}])
    field = GGUFReader("model.gguf", "r+").fields["llama.rope.freq_base"]
    field.parts[field.data[0]][0] = 10_000
    page = (Path(__file__).parents[2] / "docs/engines.md").read_text()
    shown = re.search(r"\$ tensorql locate model/ model.gguf\n(.*?)```", page, re.DOTALL)[1]
    code, out, _ = tensorql("locate", folder, "model.gguf")
    assert code == 1 and re.fullmatch(re.escape(shown).replace("…", ".*"), out), out
