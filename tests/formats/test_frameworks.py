"""Checkpoints of Flax, Orbax, MindSpore, Megatron and torch.export, against what their own libraries load."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import ml_dtypes
import numpy as np
import pytest
from support.formats import MADE, assert_reads_as, column, from_torch, read_all, write_flax

import tensorql as tql
from tensorql.formats.source import open_source

pytestmark = pytest.mark.filterwarnings("ignore")


def loaded(library, *bfloat16):
    arrays = dict(np.load(MADE / library / "loaded.npz"))
    return arrays | {name: arrays[name].astype(ml_dtypes.bfloat16) for name in bfloat16}


def test_flax():
    assert_reads_as(path := MADE / "flax/clean.msgpack", loaded("flax", "params.half"))
    plain = {"loss": 0.5, "phase": 1 + 0.5j, "step": -70000, "note": "ü", "schedule": None}
    assert (open_source(path).plain_values, open_source(path).unread) == (plain, {})


def test_flax_shards_are_listed_with_slashes(tmp_path):
    arrays = {"a": {"kernel": np.ones(2)}, "b": {"kernel": np.zeros(3)}}
    for key in arrays:
        write_flax(tmp_path, {key: arrays[key]}).rename(tmp_path / f"flax_model-{key}.msgpack")
    weight_map = {f"{key}/kernel": f"flax_model-{key}.msgpack" for key in arrays}
    (tmp_path / "flax_model.msgpack.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_reads_as(tmp_path, {"a.kernel": np.ones(2), "b.kernel": np.zeros(3)})


def test_mindspore_checkpoint():
    assert_reads_as(path := MADE / "mindspore/clean.ckpt", loaded("mindspore", "half"))
    assert open_source(path).plain_values == {"note": "ü!"}
    with pytest.raises(tql.TensorQLError, match="it is an encrypted MindSpore file"):
        open_source(MADE / "mindspore/encrypted.ckpt")


def test_a_dump_whose_order_file_numbers_its_nodes_otherwise():
    names = [row["name"] for row in tql.connect().query("list $dump", dump=MADE / "mindspore/dump").rows]
    nodes = [
        name.split(".")[1].removeprefix("Default_") for name in names if not name.startswith("Parameter")
    ]
    assert " ".join(nodes) == (
        "fc1-Dense_MatMul-op0 fc1-Dense_BiasAdd-op0 Cast-op0 Cast-op1 Tanh-op0 Cast-op2 Cast-op3 "
        "fc2-Dense_MatMul-op0 fc2-Dense_BiasAdd-op0 Cast-op4"
    )
    assert not open_source(MADE / "mindspore/dump").unread


def test_orbax_random_keys_text_and_json():
    pytest.importorskip("tensorstore")
    read, snapshot = read_all(MADE / "orbax/clean"), open_source(MADE / "orbax/clean")
    assert np.array_equal(read["rng.jax_random_key.checkpoint"], loaded("orbax")["key"])
    assert np.array_equal(read["numpy_rng.np_random_key.1"], np.random.RandomState(1).get_state()[1])
    assert np.array_equal(read["state.w"], loaded("orbax")["w"])
    plain = {"state.note": "text", "settings.lr": 0.5, "metrics.loss": 0.5, "metadata.scale": 0.5}
    assert plain.items() <= snapshot.plain_values.items()
    assert not snapshot.unread


def test_an_orbax_item_of_text_alone_is_not_called_unfinished(tmp_path):
    pytest.importorskip("tensorstore")
    shutil.copytree(MADE / "orbax/clean", step := tmp_path / "step")
    tree = json.loads((step / "state/_METADATA").read_text())
    (step / "state/manifest.ocdbt").unlink()
    with pytest.raises(tql.TensorQLError, match="its save did not finish"):
        open_source(step)
    tree["tree_metadata"] = {"('note',)": tree["tree_metadata"]["('note',)"]}
    (step / "state/_METADATA").write_text(json.dumps(tree))
    assert open_source(step).plain_values["state.note"] == "text"


def test_megatron():
    saved, path = loaded("megatron"), MADE / "megatron/clean"
    arrays = {
        "layers.w": saved["layers"],
        "fc._extra_state": saved["extra"],
        "loss_scale": saved["loss_scale"],
    }
    assert_reads_as(path, arrays | {"fp8._extra_state.amax": np.array([0.5], "float32")})
    assert {"lr": 0.5, "metadata.sharded_backend": "torch_dist"}.items() <= open_source(
        path
    ).plain_values.items()
    assert not open_source(path).unread


def test_a_file_left_by_an_earlier_save_is_named(tmp_path):
    shutil.copytree(MADE / "megatron/clean", tmp_path / "saved")
    shutil.copy(tmp_path / "saved/__0_0.distcp", tmp_path / "saved/__7_0.distcp")
    assert list(open_source(tmp_path / "saved").unread) == ["__7_0.distcp"]


@pytest.mark.parametrize("mode", ["TORCH_SAVE", "SAFETENSORS"])
def test_a_distributed_checkpoint_reads_as_torch_save_does(tmp_path, mode):
    torch, checkpoint = map(pytest.importorskip, ("torch", "torch.distributed.checkpoint"))
    state = {"w": torch.rand(2, 3), "moments": (torch.rand(3), torch.rand(3)), "ema": np.ones(3)}
    state |= {"optimizer": {"groups": [{"lr": 0.1, "betas": (0.9, 0.99)}]}, "note": "text"}
    torch.save(state, tmp_path / "x.pt")
    mode = checkpoint.filesystem.SerializationFormat[mode]
    writer = checkpoint.FileSystemWriter(tmp_path / "saved", serialization_format=mode)
    checkpoint.save(state, storage_writer=writer, no_dist=True)
    assert_reads_as(tmp_path / "saved", read_all(tmp_path / "x.pt"))
    assert open_source(tmp_path / "saved").plain_values == open_source(tmp_path / "x.pt").plain_values != {}


_THREE_RANKS = """
import os, torch, torch.distributed as dist, torch.distributed.checkpoint as checkpoint
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
children = []
for rank in (2, 1, 0):
    if not rank or not (child := os.fork()):
        break
    children.append(child)
dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/meeting", rank=rank, world_size=3)
mesh, whole = init_device_mesh("cpu", (3,)), torch.arange(10.0).reshape(5, 2)
state = {f"by_{axis}": distribute_tensor(whole, mesh, [Shard(axis)], src_data_rank=None) for axis in (0, 1)}
state["bias"] = torch.ones(2)
checkpoint.save(state, storage_writer=checkpoint.HuggingFaceStorageWriter("slices", save_distributed=True))
mode = checkpoint.filesystem.SerializationFormat.SAFETENSORS
checkpoint.save(state, storage_writer=checkpoint.FileSystemWriter("native", serialization_format=mode))
dist.barrier()
os._exit(not rank and any(os.waitpid(child, 0)[1] for child in children))
"""


@pytest.mark.heavy
def test_safetensors_slices_from_three_ranks(tmp_path):
    pytest.importorskip("torch.distributed.checkpoint")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run([sys.executable, "-c", _THREE_RANKS], env=environment, check=True, timeout=250)
    whole = np.arange(10, dtype="float32").reshape(5, 2)
    for folder in ("slices", "native"):
        assert_reads_as(tmp_path / folder, {"by_0": whole, "by_1": whole, "bias": np.ones(2, "float32")})
        assert not open_source(tmp_path / folder).unread
    middle = next((tmp_path / "slices").glob("shard-00002-*"))
    assert "one rank's slices" in open_source(middle).warnings[0]
    middle.unlink()
    assert read_all(tmp_path / "slices")["by_0"] == "some of its shards were not saved"


@pytest.mark.heavy
def test_torch_export(tmp_path):
    torch = pytest.importorskip("torch")

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.tied, self.norm = (
                torch.nn.Linear(3, 3),
                torch.nn.Linear(3, 3),
                torch.nn.BatchNorm1d(3),
            )
            self.tied.weight = self.first.weight
            self.turned = torch.nn.Parameter(torch.rand(3, 4).T)
            self.register_buffer("cache", torch.rand(3).bfloat16(), persistent=False)
            self.mask = torch.rand(3)

        def forward(self, x):
            return (self.norm(self.tied(self.first(x))) * self.cache * self.mask) @ self.turned.T

    torch.export.save(
        torch.export.export(Model().eval(), (torch.rand(2, 3),)), path := tmp_path / "model.pt2"
    )
    program = torch.export.load(path)
    held = program.state_dict | program.constants
    assert_reads_as(path, {name: from_torch(tensor) for name, tensor in held.items()})
    assert {"turned": "param", "norm.running_mean": "buffer", "mask": "constant"}.items() <= column(
        path, "kind"
    ).items()
    assert sorted(open_source(path).unread) == ["data/sample_inputs/model.pt", "models/model.json"]
    np.save(tmp_path / "mean.npy", np.ones(2))
    assert set(read_all(tmp_path)) == {"mean", *held}


@pytest.mark.parametrize(
    ("marker", "weights"),
    [
        ("serialized_exported_program.json", "serialized_state_dict.pt"),
        ("m/archive_format", "m/data/weights/model.pt"),
    ],
)
def test_torch_export_layouts_of_older_releases(tmp_path, marker, weights):
    """As the branches of `torch.export.load` that still read them describe them."""
    torch = pytest.importorskip("torch")
    torch.save({"fc.weight": torch.ones(2)}, tmp_path / "weights")
    with zipfile.ZipFile(tmp_path / "x.pt2", "w") as archive:
        archive.writestr(marker, "pt2")
        archive.write(tmp_path / "weights", weights)
    assert_reads_as(tmp_path / "x.pt2", {"fc.weight": np.ones(2, "float32")})
