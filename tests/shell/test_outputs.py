"""No output replaces an input, the store or the script."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.commands import TENSORQL, tensorql

import tensorql as tql

W = np.arange(12, dtype=np.float32).reshape(3, 4)
SIDE_FILES = {
    "config.json": '{"rope_theta": 10000.0}',
    "README.md": "**A model**\n\n| name | score | date |\n| --- | --- | --- |\n",
    "losses.csv": "step,value\n1,0.5\n",
    "card.html": "<!doctype html>\n<title>A model</title>",
    "graph.xml": '<?xml version="1.0"?>\n<net/>',
    "logs/events.json": "[]",
}


@pytest.fixture(autouse=True)
def _files(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for folder in ("m", "run-1", "run-2"):
        Path(folder, "logs").mkdir(parents=True)
        save_file({"w": W}, f"{folder}/model.safetensors")
        for name, text in SIDE_FILES.items():
            Path(folder, name).write_text(text)
    for name in ("a.safetensors", "b.safetensors", "shard.json"):
        save_file({"w": W}, name)
    Path("index.json").write_text(json.dumps({"weight_map": {"w": "shard.json"}}))


def contents():
    return {
        path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and ".cache" not in path.parts
    }


def assert_refused(*arguments, reason="input"):
    before = contents()
    outcome = tensorql(*arguments)
    assert outcome.code == 2
    assert "cannot write" in outcome.err and reason in outcome.err
    assert contents() == before


@pytest.mark.parametrize("name", SIDE_FILES)
def test_no_file_of_a_source_folder_is_replaced(name):
    assert_refused("-c", f"list 'm' into 'm/{name}'")
    assert_refused("diff", "a.safetensors", "m", "--report", "fine.md", "--report", f"m/{name}")


@pytest.mark.parametrize(
    "script",
    [
        "list 'm'",
        "list $p",
        "list m",
        "list '~/m'",
        "list 'run-1/../m/'",
        "let x = 'm' | skip 'b'",
        "list 'a.safetensors', 'm'",
        "from (stats 'm')",
        "explain list 'm'",
        "ingest 'm' as m",
        "list 'a.safetensors' where name in (list 'm' select name)",
        "diff 'a.safetensors' 'b.safetensors' against 'm'",
        "why 'a.safetensors' 'b.safetensors' with base = $p",
        "stats ('a.safetensors' | map 'w' to x - tensor('w', snapshot='m'))",
        "stats ('a.safetensors' | map 'w' to x - tensor('w', snapshot='$p'))",
        "list 'absent'; list 'm'",
    ],
)
def test_an_input_counts_wherever_the_script_names_it(script):
    first = "ingest 'a.safetensors' as a; list a into 'm/config.json'"
    assert_refused("-c", f"{first}; {script}", "--param", "p=m")
    assert_refused("-c", script, "--param", "p=m", "--junit", "m/config.json")


@pytest.mark.parametrize("script", ["list 'm' wher x", "list 'oops; list 'm'", "list $p; list $absent"])
def test_the_report_of_a_script_that_does_not_parse_spares_its_inputs(script):
    assert_refused("-c", script, "--param", "p=./m", "--report", "m/config.json")
    for _ in range(2):
        assert "cannot write" not in tensorql("-c", f"{script} # m/r.md", "--report", "m/r.md").err
        assert Path("m/r.md").read_text().startswith("### ERROR")


def test_any_spelling_of_an_input_is_refused():
    os.symlink("m", "linked")
    os.symlink("m/config.json", "soft.json")
    os.link("m/config.json", "hard.json")
    Path("blob.json").write_text("{}")
    os.symlink("../blob.json", "m/generation_config.json")
    spellings = ["linked/config.json", "soft.json", "hard.json", "blob.json", "~/m/logs/../config.json"]
    for path in spellings:
        assert_refused("-c", f"list 'm' into '{path}'")


def test_the_parts_of_a_file_or_a_series_are_inputs_even_if_it_does_not_open():
    for _ in range(2):
        assert_refused("-c", "list 'index.json' into 'shard.json'")
        assert_refused("-c", "list 'run-{step}/model.safetensors'", "--junit", "run-2/model.safetensors")
        assert_refused("-c", "list 'run-{step}' into 'run-2/config.json'")
        Path("index.json").write_text(json.dumps({"weight_map": {"w": "shard.json", "v": "absent"}}))
        Path("run-3").mkdir(exist_ok=True)


def test_external_data_is_an_input():
    onnx = pytest.importorskip("onnx")
    graph = onnx.helper.make_graph([], "g", [], [], [onnx.numpy_helper.from_array(W, "w")])
    model = onnx.helper.make_model(graph)
    onnx.save(model, "g.onnx", save_as_external_data=True, location="data.csv", size_threshold=0)
    assert_refused("-c", "list 'g.onnx' into 'data.csv'")


def test_the_store_the_script_and_an_export_are_kept():
    tensorql("ingest", "a.safetensors", "--as", "a")
    Path("audit.md").write_text("list a into 'audit.md'")
    Path("audit.npz").write_text("export a to 'audit.npz'")
    assert_refused("-c", "list a into 'tensorql.zarr/zarr.json'", reason="store")
    assert_refused("-c", "list a into 'tensorql.zarr/names/new.json'", reason="store")
    os.link("tensorql.zarr/zarr.json", "hard.json")
    assert_refused("-c", "list a into 'hard.json'", reason="tensorql.zarr")
    assert_refused("run", "audit.md", reason="script")
    assert_refused("run", "audit.npz", reason="script")
    assert_refused("run", "audit.npz", "--junit", "./audit.npz", reason="script")
    assert_refused("-c", "export a to 'x.zarr'; list a into 'x.zarr/zarr.json'", reason="exports")
    with open("audit.md") as script:
        assert (
            "it is the script"
            in subprocess.run(TENSORQL, stdin=script, capture_output=True, text=True).stderr
        )


def test_an_export_spares_earlier_inputs_and_may_be_read_back():
    assert_refused("-c", "list 'b.safetensors'; export 'a.safetensors' to 'b.safetensors'")
    round_trip = "export 'a.safetensors' to 'x.npz'; diff 'a.safetensors' 'x.npz' expect bitwise;"
    for _ in range(2):
        assert tensorql("-c", round_trip * 2).code == 0


def test_python_is_guarded_too():
    before = contents()
    named = tql.connect()
    named.execute("let r = list $p", p=Path("m"))
    calls = [
        lambda: tql.diff("a.safetensors", Path("m"), into="m/config.json"),
        lambda: tql.connect().query("list $p into $q", p=named["m"], q="m/config.json"),
        lambda: named.query("from r into 'm/config.json'"),
    ]
    for call in calls:
        with pytest.raises(tql.TensorQLError, match="cannot write"):
            call()
    assert contents() == before


@pytest.mark.parametrize("extension", ["csv", "md", "json", "html", "xml", "parquet", "png", "svg"])
def test_a_report_in_a_source_folder_can_be_written_again(extension):
    pytest.importorskip(
        {"parquet": "pyarrow", "png": "matplotlib", "svg": "matplotlib"}.get(extension, "csv")
    )
    for _ in range(2):
        assert tensorql("-c", "diff 'm' 'm'", "--report", f"m/report.{extension}").code == 0


@pytest.mark.parametrize("extension", ["csv", "md"])
@pytest.mark.parametrize(
    "script",
    [
        "list 'm' select name as Tensor, numel * 2",
        "stats 'm' group by dtype label 'by type'",
        "diff 'm' 'm' per axis 0 select *",
        "diff 'm' 'm' expect bitwise; stats 'm' expect n_nan > 0",
        "why 'm' 'm'",
        "worst 'm' ('m' | map 'w' to x + 1)",
        "hist 'm'",
        "heatmap 'm' 'm'",
        "peek 'm' 'w'",
        "watch 'm' for has_nan",
        "ingest 'm' as m replace",
        "list 'absent'; list 'm'",
    ],
)
def test_every_table_is_known_as_a_report(script, extension):
    first, second = (tensorql("-c", script, "--report", f"m/report.{extension}") for _ in range(2))
    assert Path(f"m/report.{extension}").exists()
    assert second.code == first.code and "cannot write" not in second.err


def test_a_file_that_is_no_input_may_be_replaced():
    Path("notes.md").write_text("mine")
    assert tensorql("-c", "list 'index.json' into 'notes.md'", "--junit", os.devnull).code == 0
    assert "| `w` |" in Path("notes.md").read_text()


def test_a_table_of_statistics_by_step_is_the_users_own():
    Path("m/runs.csv").write_text("step,mean,std\n1,2,3\n")
    assert_refused("-c", "diff 'm' 'm' into 'm/runs.csv'")
