"""`tensorql locate` on a folder and its ports, and the arguments that it makes or reads."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import llama_cpp
from support.commands import tensorql

import tensorql as tql

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 32, "intermediate_size": 64, "sliding_window": 300}
MODELS = {"small": ("mistral", SIZES | {"num_key_value_heads": 2})}
IDS = np.arange(5, 25)[None]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return llama_cpp.save_tiny_model("small", tmp_path_factory.mktemp("small"), models=MODELS)


def with_config(folder, **changes):
    shutil.copytree(folder, "port")
    config = json.loads(Path("port/config.json").read_text())
    Path("port/config.json").write_text(json.dumps(config | changes))
    return "port"


def error_of(*arguments):
    code, out, err = tensorql("locate", *arguments)
    assert (code, out) == (2, "") and "Traceback" not in err
    return " ".join(err.split())


def test_a_folder_in_bfloat16_passes_against_itself_in_float32(folder):
    code, out, _ = tensorql("locate", folder, folder, "--format", "json")
    summary = json.loads(out)["summary"]
    assert (code, summary["verdict"], summary["precision"]) == (0, "rounding", "bfloat16")


def test_seeded_ids_reach_past_the_window_and_need_no_tokenizer(folder):
    port = with_config(folder, sliding_window=None)
    for file in Path(port).glob("tokenizer*"):
        file.unlink()
    code, out, _ = tensorql("locate", port, folder)
    assert code == 1 and out.startswith("model.layers.*.self_attn:attention  in layers 0 to 2")
    assert "tokenizer" in error_of(port, folder, "--text", "import json")


def test_a_text_is_tokenised_once_for_both_sides(folder):
    result = tql.locate(folder, with_config(folder, rms_norm_eps=0.1), text="import json", store="runs")
    expected = transformers.AutoTokenizer.from_pretrained(folder)("import json")["input_ids"]
    with tql.connect("runs") as db:
        assert np.asarray(db["locate_port"]["input:input_ids"]).tolist() == [expected]
    assert result.rows[0]["change"] == "variance_epsilon is 0.1, not 1e-06"


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("ids.npy", lambda path: np.save(path, IDS[0])),
        ("ids.npz", lambda path: np.savez(path, input_ids=IDS, attention_mask=IDS > 0)),
        ("ids.pt", lambda path: torch.save({"input_ids": torch.tensor(IDS)}, path)),
        ("ids.json", lambda path: Path(path).write_text(json.dumps(IDS[0].tolist()), "utf-8-sig")),
        ("named.json", lambda path: Path(path).write_text(json.dumps({"input_ids": IDS.tolist()}), "utf-16")),
    ],
)
def test_inputs_come_from_a_file(folder, name, write):
    write(name)
    # Twenty tokens cannot show a window of 300, as the seeded ones do.
    assert tensorql("locate", folder, with_config(folder, sliding_window=None), "--inputs", name).code == 0


class Logits(torch.nn.Module):
    def __init__(self, folder):
        super().__init__()
        self.inner = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def forward(self, input_ids, attention_mask):
        return self.inner(input_ids, attention_mask, use_cache=False).logits


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("file", ["model.pt2", "model.onnx"])
def test_an_export_gets_ids_in_the_form_that_it_was_built_for(folder, file):
    model = Logits(folder).eval()
    example = {"input_ids": torch.tensor(IDS), "attention_mask": torch.tensor(IDS > 0).long()}
    if file.endswith(".pt2"):
        torch.export.save(torch.export.export(model, (), example), file)
    else:
        torch.onnx.export(model, tuple(example.values()), file, input_names=list(example), dynamo=False)
    assert tensorql("locate", folder, file).code == 0
    result = tql.locate(with_config(folder, hidden_act="relu"), file)
    assert result.summary["origins"] == [f"model.layers.{n}.mlp.act_fn" for n in range(3)]


def test_a_folders_code_runs_only_when_it_is_trusted(folder):
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    port = with_config(folder, model_type="own", architectures=["Model"], auto_map=classes)
    Path(port, "own.py").write_text(f"open({str(Path.cwd() / 'ran')!r}, 'w')\nraise ValueError('it ran')")
    assert "--trust-remote-code" in error_of(folder, port)
    assert not Path("ran").exists()


def test_a_reference_that_lacks_weights_is_an_error_and_a_port_that_does_fails(folder):
    port = with_config(folder, num_hidden_layers=4)
    assert "lacks weights, which transformers would make up" in error_of(port, folder)
    assert tensorql("locate", folder, port).code == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "there is no 'absent'"),
        (["."], "no runtime takes '.'"),
        (["absent.gguf"], "no such file"),
        ([".", "--runtime", "tvm"], "unknown runtime 'tvm'"),
        ([".", "--text", "a", "--inputs", "b"], "not both"),
        ([".", "--inputs", "absent.json"], "absent.json"),
    ],
)
def test_bad_input_is_an_error_that_names_the_cause(folder, arguments, message):
    assert message in error_of(folder, *arguments)


def test_an_error_of_the_model_says_in_which_run(folder):
    np.save("ids.npy", IDS + 1000)
    assert "IndexError raised while recording the port" in error_of(folder, folder, "--inputs", "ids.npy")


def test_a_report_does_not_replace_a_file_of_the_model(folder):
    before = Path(folder, "config.json").read_text()
    assert "cannot write" in error_of(folder, folder, "--report", f"{folder}/config.json")
    assert Path(folder, "config.json").read_text() == before


@pytest.mark.models
@pytest.mark.heavy
def test_a_published_onnx_export_passes_without_the_pooler_that_nobody_asked_for():
    from huggingface_hub import hf_hub_download

    file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    code, out, _ = tensorql(
        "locate", "sentence-transformers/all-MiniLM-L6-v2", file, "--text", "A short text."
    )
    assert code == 0 and "only the reference gives them: 'output:pooler_output'" in " ".join(out.split())
