"""A NaN in each place, other than a plain tensor, where a format can hold a number. None may go unseen."""

import argparse
import collections
import io
import json
import zipfile

import numpy as np
import pytest
import safetensors.numpy
import zarr
from support.formats import MADE, write_dump_iteration, write_hdf5, write_onnx, write_orbax, write_sharded

from tensorql.plugin.conformance import check_place

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]

W = {"w": np.ones(2, "float32")}
PLACES = {}


def place(name):
    """Registers a writer under the name that its NaN must be reported by."""

    def register(write):
        PLACES[f"{write.__name__}:{name}"] = name, write
        return write

    return register


def places(write, variants):
    for name, variant in variants.items():
        writer = lambda folder, number, variant=variant: write(folder, variant, number)  # noqa: E731
        PLACES[f"{write.__name__}:{name}"] = name, writer


def one(number):
    return np.array([number], "float32")


def torch():
    return pytest.importorskip("torch")


def tensor(number):
    return torch().tensor([number])


def saved_bytes(content):
    torch().save(content, stream := io.BytesIO())
    return stream


def with_attribute(number):
    module = torch().nn.Linear(1, 1, bias=False).requires_grad_(False)
    module.weight.fill_(1)
    module.mask = tensor(number)
    return module


def tagged(number):
    parameter = torch().nn.Parameter(tensor(1.0))
    parameter.main_grad = tensor(number)
    return parameter


IN_A_PICKLE = {
    "loss": lambda n: n,
    "history.1": lambda n: [1.0, n],
    "long.1500": lambda n: [*[1.0] * 1500, n],
    "numpy_scalar": np.float32,
    "numpy_array": one,
    "objects": lambda n: np.array([{"a": n}], object),
    "complex": lambda n: complex(0, n),
    "set": lambda n: {n},
    "queue.0": lambda n: collections.deque([n]),
    "args.lr": lambda n: argparse.Namespace(lr=n),
    "moments.0": lambda n: (tensor(n),),
    "bytes": lambda n: one(n).tobytes(),
    "stream.amax": lambda n: saved_bytes({"amax": tensor(n)}),
    "sparse": lambda n: tensor(n).to_sparse(),
    "module.mask": with_attribute,
    "parameter.main_grad": tagged,
    "keyed.0.key": lambda n: {tensor(n): 1},
    "best": lambda n: {n: "checkpoint-1.pt"},
}
IN_A_PICKLE = {name: (name.partition(".")[0], make) for name, make in IN_A_PICKLE.items()}


def pytorch(folder, variant, number, **options):
    torch().save({"w": tensor(1.0), variant[0]: variant[1](number)}, folder / "x.pt", **options)
    return folder / "x.pt"


def pytorch_legacy(folder, variant, number):
    return pytorch(folder, variant, number, _use_new_zipfile_serialization=False, pickle_protocol=4)


def distributed(folder, variant, number):
    checkpoint = pytest.importorskip("torch.distributed.checkpoint")
    checkpoint.save({"w": tensor(1.0), variant[0]: variant[1](number)}, checkpoint_id=folder, no_dist=True)
    return folder


places(pytorch, IN_A_PICKLE)
places(pytorch_legacy, {name: IN_A_PICKLE[name] for name in ("loss", "set", "bytes", "stream.amax")})
places(distributed, {name: IN_A_PICKLE[name] for name in ("loss", "moments.0", "numpy_array", "stream.amax")})


@place("code")
@place("extra/note")
def torchscript(folder, number):
    class Scaled(torch().nn.Module):
        def forward(self, x):
            return self.linear(x).clamp(max=number)

    (module := Scaled()).linear = with_attribute(1.0)
    traced = torch().jit.trace(module, tensor(1.0), check_trace=False)
    torch().jit.save(traced, folder / "x.pt", _extra_files={"note": str(number)})
    return folder / "x.pt"


def torch_export(folder, variant, number):
    at = lambda where: number if where == variant else 1.0  # noqa: E731

    class Model(torch().nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", tensor(at("buffer")), persistent=False)
            self.weight, self.mask = torch().nn.Parameter(tensor(1.0)), tensor(at("constant"))

        def forward(self, x):
            return x * self.weight * self.cache * self.mask * at("graph")

    program = torch().export.export(Model(), (tensor(at("input")),))
    torch().export.save(program, folder / "x.pt2", extra_files={"note": str(at("extra"))})
    return folder / "x.pt2"


EXPORTED = {
    "cache": "buffer",
    "mask": "constant",
    "models/": "graph",
    "sample_inputs": "input",
    "note": "extra",
}
places(torch_export, EXPORTED)


@place("metadata.loss")
def safetensors_metadata(folder, number):
    safetensors.numpy.save_file(W, folder / "x.safetensors", {"loss": str(number)})
    return folder / "x.safetensors"


def model_folder(folder, file, number):
    write_sharded(folder, W)
    (path := folder / file).parent.mkdir(exist_ok=True)
    if file.endswith(".index.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"metadata": {"eps": number}}))
    elif file.endswith(".safetensors"):
        safetensors.numpy.save_file({"extra": one(number)}, path)
    else:
        path.write_text(json.dumps({"eps": number}))
    return folder


def plain_folder(folder, file, number):
    np.save(folder / "w.npy", W["w"])
    (path := folder / file).parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"eps": number}))
    return folder


SIDE_FILES = {"config.eps": "config.json", "trainer_state.eps": "trainer_state.json", "log.txt": "log.txt"}
SIDE_FILES |= {
    "pool.config.eps": "pool/config.json",
    ".hidden": ".hidden",
    "tokenizer.json": "tokenizer.json",
}
places(plain_folder, SIDE_FILES | {"sub/x.bin": "sub/x.bin", "w.npy.bak": "w.npy.bak"})
places(
    model_folder, SIDE_FILES | {"metadata.eps": "model.safetensors.index.json", "vae": "vae/x.safetensors"}
)


@place("metadata.lr")
def series(folder, number):
    for step in (1, 2):
        safetensors.numpy.save_file(
            W, folder / f"{step}.safetensors", {"lr": str(number if step == 2 else 1)}
        )
    return folder / "{step}.safetensors"


@place("notes.txt")
def npz_member(folder, number):
    np.savez(folder / "x.npz", **W)
    with zipfile.ZipFile(folder / "x.npz", "a") as archive:
        archive.writestr("notes.txt", str(number))
    return folder / "x.npz"


def npz(folder, variant, number):
    np.savez(folder / "x.npz", **W, **{variant[0]: variant[1](number)})
    return folder / "x.npz"


RECORDS = ("records", lambda n: np.array([(n,)], [("a", "f4")]))
places(npz, {"objects": IN_A_PICKLE["objects"], "records": RECORDS})


def gguf(folder, make, number):
    writer = pytest.importorskip("gguf").GGUFWriter(folder / "x.gguf", "llama")
    value = make(number)
    (writer.add_array if isinstance(value, list) else writer.add_float32)("key", value)
    writer.add_tensor("w", W["w"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "x.gguf"


places(gguf, {"key": float, "key.1": lambda n: [1.0, n], "key.1.0": lambda n: [[1.0], [n]]})
places(gguf, {"key.1500": IN_A_PICKLE["long.1500"][1]})


def onnx(folder, variant, number):
    library = pytest.importorskip("onnx")
    helper, held = library.helper, library.numpy_helper.from_array(one(number), "held")
    branch = helper.make_graph([], "branch", [], [], [held])
    nodes = {
        "float": helper.make_node("Elu", ["w"], ["out"], "node", alpha=number),
        "floats": helper.make_node("Scaler", ["w"], ["out"], "node", scale=[1.0, number]),
        "tensor": helper.make_node("ConstantOfShape", ["w"], ["out"], "node", value=held),
        "constant": helper.make_node("Constant", [], ["out"], value=held),
        "subgraph": helper.make_node("If", ["w"], ["out"], "node", then_branch=branch),
    }
    model = library.load(path := write_onnx(folder, W, [nodes[variant]] if variant in nodes else []))
    if variant == "function":
        model.functions.append(helper.make_function("mine", "Scale", [], ["out"], [nodes["constant"]], []))
    elif variant == "training":
        model.training_info.add().initialization.CopyFrom(branch)
    elif variant == "sparse":
        positions = library.numpy_helper.from_array(np.array([0]))
        held.name = "scattered"
        model.graph.sparse_initializer.append(helper.make_sparse_tensor(held, positions, [3]))
    elif variant == "metadata":
        helper.set_model_props(model, {"loss": str(number)})
    library.save(model, path)
    return path


places(onnx, {"node.alpha": "float", "node.scale.1": "floats", "node.value": "tensor", "out": "constant"})
places(
    onnx, {"held": "subgraph", "Scale": "function", "training_info": "training", "metadata.loss": "metadata"}
)
places(onnx, {"scattered": "sparse"})


def hdf5(folder, variant, number):
    h5py = pytest.importorskip("h5py")
    with h5py.File(folder / "x.h5", "w", userblock_size=512) as file:
        file["group/w"], file["type"] = W["w"], np.dtype("f4")
        if variant == "fill":
            file.create_dataset("filled", (2,), "f4", fillvalue=number)
        elif variant == "records":
            file["records"] = RECORDS[1](number)
        elif variant != "userblock":
            file[variant].attrs["scale"] = one(number)
    with open(folder / "x.h5", "r+b") as file:
        file.write(one(number).tobytes() if variant == "userblock" else b"")
    return folder / "x.h5"


places(
    hdf5, {"metadata.scale": "/", "group.scale": "group", "group.w.scale": "group/w", "type.scale": "type"}
)
places(hdf5, {"filled": "fill", "records": "records", "userblock": "userblock"})


def keras(folder, member, number):
    with zipfile.ZipFile(folder / "x.keras", "w") as archive:
        archive.write(write_hdf5(folder, W), "model.weights.h5")
        archive.writestr(member, json.dumps({"epsilon": number}))
    return folder / "x.keras"


places(keras, {"config.epsilon": "config.json", "assets/table.txt": "assets/table.txt"})


def zarr_3(folder, variant, number, zarr_format=3):
    group = zarr.open_group(folder, mode="w", zarr_format=zarr_format)
    array = group.create_array("w", data=W["w"])
    if variant == "fill":
        group.create_array("filled", shape=(2,), dtype="f4", fill_value=number)
    elif variant == "file":
        np.save(folder / "w" / "inner.npy", one(number))
    else:
        (group if variant == "group" else array).attrs["scale"] = number
    return folder


def zarr_2(folder, variant, number):
    return zarr_3(folder, variant, number, 2)


for writer in (zarr_2, zarr_3):
    places(
        writer, {"metadata.scale": "group", "metadata.w.scale": "array", "filled": "fill", "w/inner": "file"}
    )


@place("table")
def orbax_store(folder, number):
    write_orbax(folder, W)
    store = pytest.importorskip("tensorstore").KvStore.open({"driver": "ocdbt", "base": f"file://{folder}/"})
    store.result()["table"] = one(number).tobytes()
    return folder


@place("rate")
def orbax_aggregate(folder, number):
    tree = {"w": "PLACEHOLDER://w", "rate": number}
    (write_orbax(folder, W) / "checkpoint").write_bytes(pytest.importorskip("msgpack").packb(tree))
    return folder


def polygraphy(folder, make, number):
    results = pytest.importorskip("polygraphy.comparator").RunResults()
    results.add([{**W, "out": make(number)}], runner_name="runner")
    results.save(str(folder / "x.json"))
    return folder / "x.json"


places(polygraphy, {"out": float, "out.1": lambda n: [W["w"], one(n)], "out.0.7": lambda n: [{7: n}]})


def mindspore_dump(folder, file, number):
    (iteration := folder / "rank_0/Net/0/0").mkdir(parents=True)
    write_dump_iteration(iteration, W)
    (folder / file).write_text(str(number))
    return folder


places(mindspore_dump, {name: name for name in ("rank_0/Net/0/0/statistic.csv", "rank_0/Net/loss.txt")})


def made(folder, file, number):
    """From the libraries themselves; see make.py there."""
    library, _, variant = file.partition(":")
    return next((MADE / library).glob(f"nan-{variant}*" if np.isnan(number) else "clean*"))


def megatron(folder, variant, number):
    return made(folder, f"megatron:{variant}", number)


places(made, {"params.kernel": "flax:array", "chunked": "flax:chunk", "moments.1": "flax:scalar"})
places(made, {"loss": "flax:float", "phase": "flax:complex"})
places(made, {"fc.weight": "mindspore:parameter", "sliced": "mindspore:slice", "lr": "mindspore:appended"})
places(megatron, {"layers.w": "shard", "fc._extra_state": "object", "loss_scale": "common"})
places(megatron, {"fp8._extra_state.amax": "stream", "lr": "value"})


def orbax(folder, variant, number):
    pytest.importorskip("tensorstore")
    return made(folder, f"orbax:{variant}", number)


places(orbax, {"settings.lr": "json", "metrics.loss": "metrics", "metadata.scale": "custom"})


@pytest.mark.parametrize(("name", "write"), PLACES.values(), ids=PLACES)
def test_a_nan_is_reported_and_fails_a_strict_gate(name, write, tmp_path):
    check_place(name, write, tmp_path)
