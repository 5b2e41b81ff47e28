"""Plain values, unread parts, and sound files that were once misread or called damaged."""

import argparse
import io
import json
import os
import pickle
import tarfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import zarr
from support.formats import assert_reads_as, from_torch, read_all, write_gguf, write_safetensors

import tensorql as tql
from tensorql.formats.source import open_source

pytestmark = pytest.mark.filterwarnings("ignore")
W = {"w": np.ones(2, "float32")}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [1, 2, 5])
def test_plain_values_of_a_checkpoint(torch, protocol, zipped):
    model = torch.nn.Linear(1, 1)
    plain = {
        "epoch": 3,
        "done": False,
        "note": "é\n",
        "nothing": None,
        "loss": np.float32(0.5),
        "big": 1 << 70,
    }
    others = {"args": argparse.Namespace(lr=1e-4, betas=(0.9, 0.99), dtype=torch.half), "tags": {"b", "a"}}
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": zipped}
    torch.save({"model": model.state_dict(), **plain, **others, "a.b": 1, "a": {"b": 2}}, "x.pt", **options)
    assert_reads_as("x.pt", {f"model.{name}": from_torch(one) for name, one in model.state_dict().items()})
    expected = plain | {
        "loss": 0.5,
        "big": hex(1 << 70),
        "args.lr": 1e-4,
        "args.betas.0": 0.9,
        "args.betas.1": 0.99,
    }
    expected |= {"args.dtype": "torch.float16", "tags.0": "a", "tags.1": "b", "a.b": 1, "a.b@1": 2}
    snapshot = open_source("x.pt")
    assert (repr(snapshot.plain_values), snapshot.unread) == (repr(expected), {})


def test_a_long_list_is_one_value_that_follows_every_item(torch):
    histories = [list(range(5000)), list(range(5000)), [*range(4999), 0]]
    found = []
    for history in histories:
        torch.save({"history": history}, "x.pt")
        found.append(open_source("x.pt").plain_values)
    assert list(found[0]) == ["history"]
    assert found[0] == found[1] != found[2]


def test_values_and_unread_parts_survive_ingest(torch, tmp_path):
    plain = {
        "nan": float("nan"),
        "zero": -0.0,
        "int": 1,
        "one": 1.0,
        "yes": True,
        "z": 1j,
        "text": "nan\ud800",
    }
    torch.save({"w": torch.ones(1), **plain, "none": None, "blob": b"\0\1"}, "x.pt")
    with tql.connect(tmp_path / "store") as db:
        db.ingest("x.pt", "x")
        stored = db._state.store.open("x")
    assert repr(stored.plain_values) == repr(plain | {"none": None})
    assert stored.unread == {"blob": "it is 2 bytes of an unknown kind"}


def test_values_through_folders_shards_and_series(torch):
    for step in (1, 2):
        os.makedirs(f"run-{step}/extra")
        for name in ("a", "b", "extra/c"):
            torch.save({Path(name).name: torch.ones(1), "epoch": step}, f"run-{step}/{name}.pt")
        for name in ("d", "e"):
            safetensors.numpy.save_file(
                {name: np.ones(1)}, f"run-{step}/{name}.safetensors", {"format": "pt"}
            )
        Path(f"run-{step}/config.json").write_text('\ufeff{"rope": {"theta": 1e4}}', "utf-8")
        for name in ("log.txt", ".DS_Store", ".gitattributes"):
            Path(f"run-{step}/{name}").write_text("text")
    expected = {
        "epoch": 2,
        "b.pt/epoch": 2,
        "extra.epoch": 2,
        "metadata.format": "pt",
        "config.rope.theta": 1e4,
    }
    assert open_source("run-2").plain_values == expected
    series = open_source("run-{step}")
    assert {
        f"{name} [step=2]": value for name, value in expected.items()
    }.items() < series.plain_values.items()
    assert list(series.unread) == ["log.txt [step=1]", "log.txt [step=2]"]
    summary = tql.connect().query("diff 'run-{step}'[step=1] 'run-{step}'[step=2]").summary
    assert (sorted(summary["values_differ"]), summary["unread"]) == (
        ["b.pt/epoch", "epoch", "extra.epoch"],
        ["log.txt"],
    )


def modules(torch):
    linear = lambda: torch.nn.Sequential(torch.nn.Linear(2, 2))  # noqa: E731
    return {
        "lstm": lambda: torch.nn.LSTM(2, 2),
        "graph": lambda: torch.fx.symbolic_trace(linear()),
        "weight_norm": lambda: torch.nn.utils.weight_norm(linear()[0]),
        "spectral_norm": lambda: torch.nn.utils.spectral_norm(linear()[0]),
        "compiled": lambda: torch.compile(linear(), backend="eager"),
    }


@pytest.mark.parametrize(
    "kind",
    ["lstm", "graph", "weight_norm", "spectral_norm", pytest.param("compiled", marks=pytest.mark.heavy)],
)
def test_a_pickled_module_has_the_names_of_its_state_dict(torch, kind):
    torch.save(module := modules(torch)[kind](), "x.pt")
    assert_reads_as("x.pt", {name: from_torch(tensor) for name, tensor in module.state_dict().items()})
    assert list(open_source("x.pt").unread) == (["weight"] if "norm" in kind else [])


def test_a_pickled_optimiser_and_scheduler_have_the_names_of_their_state_dicts(torch):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam([{"params": [model.bias]}, {"params": [model.weight], "lr": 0.5}])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.state[model.weight]  # So that the state is in another order than the groups.
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    states = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "schedule": scheduler.state_dict(),
    }
    torch.save(states, "states.pt")
    for whole in (
        {"optimizer": optimizer},
        {"schedule": scheduler},
        {"model": model, "optimizer": optimizer},
    ):
        torch.save(states | whole, "whole.pt")
        assert_reads_as("whole.pt", read_all("states.pt"))
        assert open_source("whole.pt").plain_values["optimizer.param_groups.1.lr"] == 0.5
    torch.save(optimizer, "alone.pt")  # Nothing else holds the parameters now.
    assert np.array_equal(read_all("alone.pt")["param_groups.1.params.0"], from_torch(model.weight))


def test_two_saves_to_one_file(torch):
    for zipped in (True, False):
        with open(f"{zipped}.pt", "wb") as file:
            for name in "ab":
                torch.save({name: torch.ones(1)}, file, _use_new_zipfile_serialization=zipped)
    assert list(open_source("False.pt").unread.values()) == ["it follows the checkpoint"]
    with pytest.raises(tql.TensorQLError, match="several archives|damaged"):
        open_source("True.pt")


def test_a_model_folder_gives_its_other_parts_and_names_its_other_forms(torch, tmp_path):
    write_safetensors(tmp_path, W, "adapter_model.safetensors")
    for name in ("non_lora_trainables.bin", "optimizer.pt", "adapter_model.bin"):
        torch.save({"m": torch.ones(1)}, name)
    Path("README.md").write_text("A model.")
    assert sorted(read_all(tmp_path)) == ["non_lora_trainables.m", "optimizer.m", "w"]
    result = tql.diff(tmp_path, tmp_path, expect="bitwise")
    assert (result.passed, result.summary["unread"]) == (True, ["adapter_model.bin"])
    assert "'adapter_model.bin': the model is read from 'adapter_model.safetensors'" in result.warnings[0]


@pytest.mark.heavy
def test_a_model_folder_gives_what_from_pretrained_reads(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=16, n_positions=8)
    first, second = transformers.GPT2Model(config), transformers.GPT2Model(config)
    first.save_pretrained("variant", variant="fp16", max_shard_size=2000)
    first.save_pretrained("named")
    second.save_pretrained("second")
    tql.connect().query("export 'second' to 'named/tuned.safetensors'")
    settings = json.loads(Path("named/config.json").read_text()) | {
        "transformers_weights": "tuned.safetensors"
    }
    Path("named/config.json").write_text(json.dumps(settings))
    for folder, options in {"variant": {"variant": "fp16"}, "named": {}}.items():
        state = transformers.GPT2Model.from_pretrained(folder, **options).state_dict()
        assert_reads_as(folder, {name: from_torch(tensor) for name, tensor in state.items()})
    assert list(open_source("named").unread) == ["model.safetensors"]
    second.save_pretrained("sharded", max_shard_size=2000)
    assert tql.diff("second", "sharded", expect="bitwise", strict=True).passed


def test_a_folder_that_lacks_a_shard_and_its_index(tmp_path):
    write_safetensors(tmp_path, W, "model-00001-of-00002.safetensors")
    with pytest.raises(tql.TensorQLError, match="only 1 of 2 shards"):
        open_source(tmp_path)
    write_safetensors(tmp_path, {"b": np.ones(1)}, "model-00002-of-00002.safetensors")
    assert sorted(read_all(tmp_path)) == ["b", "w"]


def test_dots_after_a_link_lead_where_the_system_takes_them():
    os.makedirs("runs/7/ckpt")
    os.symlink("runs/7/ckpt", "latest")
    np.save("runs/7/w.npy", np.zeros(1))
    np.save("w.npy", np.ones(1))
    assert_reads_as("latest/../w.npy", {"w": np.load("latest/../w.npy")})


def test_backups_and_unfinished_downloads_are_passed_over_and_named(tmp_path):
    np.save("w.npy", W["w"])
    data, names = Path("w.npy").read_bytes(), ["w.npy.bak", "w.npy~", "x.npy.crdownload", "x.npy.part"]
    for name in names:
        Path(name).write_bytes(data[:-4] if name.startswith("x") else data)
    assert_reads_as(tmp_path, W)
    assert list(open_source(tmp_path).unread) == names


def tar_bytes():
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("weights"))
    return stream.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.pt", pickle.dumps({"a": 1}, 2), "a plain pickle"),
        ("x.ckpt", tar_bytes(), "a tar archive"),
        ("saved_model.pb", b"\x08\x01\x12\x02\x0a\x00", "a protocol buffer"),
        ("x.tflite", b"\x1c\0\0\0TFL3" + bytes(20), "a TensorFlow Lite model"),
    ],
    ids=range(4),
)
def test_a_sound_file_of_another_format_is_not_called_damaged(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(tql.TensorQLError, match=f"it is {message}") as caught:
        open_source(name)
    assert "damaged" not in caught.value.message


def test_hdf5_groups_with_several_hard_links_and_a_loop():
    with pytest.importorskip("h5py").File("x.h5", "w") as file:
        file["encoder/embed/w"] = W["w"]
        file["decoder/embed"], file["encoder/embed/up"] = file["encoder/embed"], file["/"]
    assert_reads_as("x.h5", {"encoder.embed.w": W["w"], "decoder.embed.w": W["w"]})


@pytest.mark.parametrize("size", [512, 4096, 1 << 20])
def test_an_hdf5_user_block(size):
    with pytest.importorskip("h5py").File("x.h5", "w", userblock_size=size) as file:
        file["w"] = W["w"]
    with open("x.h5", "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    assert_reads_as("x.h5", W)
    assert open_source("x.h5").plain_values == {"metadata.userblock": "MATLAB 7.3 MAT-file"}


def test_a_gguf_file_whose_count_of_tensors_looks_like_json(tmp_path):
    snapshot = open_source(write_gguf(tmp_path, {f"t{at}": W["w"] for at in range(8827)}))
    assert len(snapshot.catalog) == 8827
    assert snapshot.plain_values["metadata.general.architecture"] == "llama"


def test_polygraphy_sequences_and_maps():
    results = pytest.importorskip("polygraphy.comparator").RunResults()
    results.add(
        [{"probs": [{0: 0.25}], "parts": [np.ones(2), np.ones(3)], "label": "cat"}], runner_name="onnxrt"
    )
    results.save("x.json")
    assert_reads_as("x.json", {"probs.0.0": np.array(0.25), "parts.0": np.ones(2), "parts.1": np.ones(3)})
    assert open_source("x.json").plain_values == {"label": "cat"}


@pytest.mark.parametrize("place", ["memory://{}/z.zarr", "z.zarr"])
@pytest.mark.parametrize(("before", "after"), [(1, 2), (1, 0), (0, 1)])
def test_a_zarr_array_overwritten_while_it_is_read(tmp_path, place, before, after):
    """zarr keeps no chunk that holds the fill value, 0."""
    array = zarr.create_array(path := place.format(tmp_path.name), shape=(4,), chunks=(2,), dtype="f8")
    array[:] = before
    tensor = tql.connect()[path]["z"]
    assert tensor[:2].tolist() == [before] * 2
    array[:] = after
    with pytest.raises(tql.TensorQLError, match="changed while it was being read"):
        tensor[2:]


def test_an_export_says_which_plain_values_it_leaves_out():
    result = tql.connect().query("export $held to 'x.npz'", held=W | {"note": "text"})
    assert "plain values are not exported: 'note'" in result.warnings


def test_an_export_names_its_format_and_loads_whatever_the_shape_of_float4(torch):
    from safetensors.torch import load_file

    arrays = {
        name: np.ones(shape, ml_dtypes.float4_e2m1fn)
        for name, shape in {"odd": (2, 3), "even": (3, 2)}.items()
    }
    result = tql.connect().query("export $arrays to 'x.safetensors'", arrays=arrays)
    assert "as float32, with the same values: 'odd'" in result.warnings[0]
    assert safetensors.safe_open("x.safetensors", "pt").metadata() == {"format": "pt"}
    loaded = load_file("x.safetensors")
    assert (loaded["odd"].tolist(), loaded["even"].dtype) == ([[1] * 3] * 2, torch.float4_e2m1fn_x2)


@pytest.mark.heavy
def test_more_snapshots_in_a_script_than_a_process_may_open_files(tmp_path):
    import resource

    db, limits = tql.connect(tmp_path / "store"), resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = 2 * len(os.listdir("/dev/fd")) + 40
    for number in range(limit):
        db.ingest(W, f"s{number}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limits[1]))
    try:
        results = db.execute(";".join(f"stats s{number}" for number in range(limit)))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [result.rows[0]["max"] for result in results] == [1] * limit
