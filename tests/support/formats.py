"""Files in every format, written by the format's own library, and a check of what is read from them."""

import json
import os
import subprocess
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tensorql.formats.source import open_source
from tensorql.plugin.conformance import Sample
from tensorql.plugin.samples import assert_reads_as, assert_same, random_array, read_all, values  # noqa: F401

SAMPLES = Path(__file__).parents[3] / "shared" / "samples"
MADE = Path(__file__).parents[1] / "formats" / "made"


def column(source, key):
    catalog = open_source(source).catalog
    return dict(zip(map(catalog.label, range(len(catalog))), catalog.column(key).tolist()))


def to_torch(array):
    torch = pytest.importorskip("torch")
    bits = torch.from_numpy(np.array(array).reshape(-1).view(np.uint8))
    dtype = getattr(torch, array.dtype.name)
    return bits.view(dtype).reshape(array.shape) if array.size else torch.empty(array.shape, dtype=dtype)


def from_torch(tensor):
    torch = pytest.importorskip("torch")
    name = str(tensor.dtype).removeprefix("torch.")
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1))
    return np.frombuffer(flat.view(torch.uint8).numpy().tobytes(), dtype).reshape(tensor.shape)


def safetensors_bytes(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header, separators=(",", ":")).encode()
    return len(text).to_bytes(8, "little") + text + data


def write_safetensors(folder, arrays, name="x.safetensors"):
    from safetensors.numpy import save_file

    save_file(arrays, folder / name)
    return folder / name


def write_sharded(folder, arrays):
    files = {name: f"model-{at % 2}.safetensors" for at, name in enumerate(arrays)}
    for file in set(files.values()):
        write_safetensors(folder, {name: arrays[name] for name in arrays if files[name] == file}, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


def write_npy(folder, arrays):
    np.save(folder / "x.npy", list(arrays.values())[-1])
    return folder / "x.npy"


def write_npy_folder(folder, arrays):
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)
    return folder


def write_npz(folder, arrays, save=np.savez):
    save(folder / "x.npz", **arrays)
    return folder / "x.npz"


def write_torch(folder, arrays, **options):
    torch = pytest.importorskip("torch")
    torch.save({name: to_torch(array) for name, array in arrays.items()}, folder / "x.pt", **options)
    return folder / "x.pt"


def write_distributed(folder, arrays, mode="TORCH_SAVE"):
    checkpoint = pytest.importorskip("torch.distributed.checkpoint")
    with warnings.catch_warnings(action="ignore"):
        mode = checkpoint.filesystem.SerializationFormat[mode]
        writer = checkpoint.FileSystemWriter(folder, serialization_format=mode)
        checkpoint.save(
            {name: to_torch(a) for name, a in arrays.items()}, storage_writer=writer, no_dist=True
        )
    return folder


_TWO_RANKS = """
import os, sys, numpy, torch, torch.distributed as dist, torch.distributed.checkpoint as checkpoint
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
source, folder = sys.argv[1:]
child = os.fork()
dist.init_process_group("gloo", init_method=f"file://{folder}.meeting", rank=int(not child), world_size=2)
mesh = init_device_mesh("cpu", (2,))
state = {name: torch.from_numpy(array) for name, array in numpy.load(source).items()}
for at, (name, whole) in enumerate(state.items()):
    if whole.ndim > 1:
        state[name] = distribute_tensor(whole, mesh, [Shard(at % 2)], src_data_rank=None)
checkpoint.save({**state, "note": "text"}, checkpoint_id=folder)
dist.barrier()
os._exit(child and bool(os.waitpid(child, 0)[1]))
"""


def save_on_two_ranks(npz, folder):
    """A distributed checkpoint from two real processes, sharded by rows and by columns in turn."""
    pytest.importorskip("torch.distributed.checkpoint")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run([sys.executable, "-c", _TWO_RANKS, npz, folder], env=environment, check=True, timeout=200)
    return folder


def write_gguf(folder, arrays, quantize=None, **options):
    """`quantize` gives the name of a tensor's type, or None."""
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(folder / "x.gguf", "llama", **options)
    writer.add_token_list(["a", "bc", "ü"])
    for name, array in arrays.items():
        if quantize and (type_name := quantize(array)):
            kind = gguf.GGMLQuantizationType[type_name]
            writer.add_tensor(name, gguf.quants.quantize(array, kind), raw_dtype=kind)
        elif array.dtype == ml_dtypes.bfloat16:
            writer.add_tensor(name, array.view(np.uint16), raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(folder.glob("x*.gguf"))


def write_onnx(folder, arrays, nodes=(), **options):
    onnx = pytest.importorskip("onnx")
    tensors = [
        onnx.numpy_helper.from_array(a, name) if isinstance(a, np.ndarray) else a
        for name, a in arrays.items()
    ]
    graph = onnx.helper.make_graph(nodes, "graph", [], [], tensors)
    onnx.save(onnx.helper.make_model(graph), folder / "x.onnx", **options)
    return folder / "x.onnx"


def write_hdf5(folder, arrays, **options):
    with pytest.importorskip("h5py").File(folder / "x.h5", "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name.replace(".", "/"), data=array, **(options if array.size > 1 else {}))
    return folder / "x.h5"


def write_zarr(folder, arrays, zarr_format=3, **options):
    import zarr

    group = zarr.open_group(folder, mode="w", zarr_format=zarr_format)
    for name, array in arrays.items():
        chunks = tuple(max(1, size * 2 // 3) for size in array.shape)
        group.create_array(name.replace(".", "/"), data=array, **{"chunks": chunks, **options})
    return folder


def write_orbax(folder, arrays, driver="zarr"):
    """The layout of an Orbax item: zarr arrays in an OCDBT store."""
    tensorstore = pytest.importorskip("tensorstore")
    for name, array in arrays.items():
        spec = {"driver": driver, "kvstore": {"driver": "ocdbt", "base": f"file://{folder}/"}, "path": name}
        made = tensorstore.open(spec, create=True, dtype=array.dtype, shape=array.shape).result()
        made.write(array).result()
    return folder


def write_polygraphy(folder, arrays):
    comparator = pytest.importorskip("polygraphy.comparator")
    results = comparator.RunResults()
    results.append(("runner", [comparator.IterationResult(arrays, runner_name="runner")]))
    results.save(str(folder / "x.json"))
    return folder / "x.json"


def write_flax(folder, arrays):
    """As `flax.serialization` packs arrays. tests/formats/made has files from Flax itself."""
    msgpack = pytest.importorskip("msgpack")

    def packed(array):
        return msgpack.ExtType(1, msgpack.packb((array.shape, array.dtype.name, array.tobytes())))

    (folder / "x.msgpack").write_bytes(msgpack.packb(arrays, default=packed))
    return folder / "x.msgpack"


def write_mindspore_checkpoint(folder, arrays):
    """By MindSpore's checkpoint.proto. tests/formats/made has files from MindSpore itself."""

    def varint(number):
        return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)

    def field(number, content):
        return bytes([number << 3 | 2]) + varint(len(content)) + content

    with open(folder / "x.ckpt", "wb") as file:
        for name, array in arrays.items():
            type_name = array.dtype.name.title().replace("Uint", "UInt").replace("Bfloat", "BFloat")
            dims = b"".join(b"\x08" + varint(size) for size in array.shape)
            tensor = dims + field(2, type_name.encode()) + field(3, array.tobytes())
            file.write(field(1, field(1, name.encode()) + field(2, tensor)))
    return folder / "x.ckpt"


def write_torch_export(folder, arrays):
    torch = pytest.importorskip("torch")
    root = torch.nn.Identity()
    for name, array in arrays.items():
        *path, leaf = name.split(".")
        module = root
        for part in path:
            module = module._modules.setdefault(part, torch.nn.Module())
        module._buffers[leaf] = to_torch(array)
    with warnings.catch_warnings(action="ignore"):
        torch.export.save(torch.export.export(root, (torch.ones(1),)), folder / "x.pt2")
    return folder / "x.pt2"


def write_dump_iteration(folder, arrays):
    for name, array in arrays.items():
        np.save(folder / f"Parameter.{name}.0.0.1700000000000000.output.0.DefaultFormat.npy", array)
    return folder


INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
REAL = ["bool", *INTEGERS, "float16", "float32", "float64"]
NUMPY = [*REAL, "complex64", "complex128"]
FLOAT8 = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"]
TORCH = [*NUMPY, "bfloat16", *FLOAT8]
SUB_BYTE = ["int4", "uint4", "int2", "uint2", "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"]
LEGACY = [name for name in [*NUMPY, "bfloat16"] if name not in ("uint16", "uint32", "uint64")]
GGUF = ["float16", "float32", "float64", "bfloat16", "int8", "int16", "int32", "int64"]
SHAPES = [(), (0, 3), (7,), (3, 4, 5)]


@dataclass(frozen=True)
class Case:
    format: str
    writer: object
    dtypes: list
    options: dict | None = None
    name: str = "{}"

    def write(self, folder, arrays):
        folder.mkdir(exist_ok=True, parents=True)
        return self.writer(folder, arrays, **(self.options or {}))

    def sample(self):
        """For the conformance suite."""
        bare, split = self.format == "npy", "split" in str(self.options)
        traits = {"one_tensor": bare, "named_by_path": bare or split, "remote": self.format != "orbax"}
        return Sample(self.format, self.write, self.dtypes, name=self.name, **traits)

    def named(self, arrays):
        return {self.name.format(name): array for name, array in arrays.items()}


CASES = {
    "safetensors": Case("safetensors", write_safetensors, [*REAL, "complex64", "bfloat16"]),
    "sharded": Case("sharded", write_sharded, REAL),
    "npy": Case("npy", write_npy, NUMPY, name="x"),
    "npy-folder": Case("folder", write_npy_folder, NUMPY),
    "npz": Case("npz", write_npz, NUMPY),
    "npz-deflated": Case("npz", write_npz, NUMPY, {"save": np.savez_compressed}),
    "pytorch": Case("pytorch", write_torch, TORCH),
    "pytorch-protocol-5": Case("pytorch", write_torch, TORCH, {"pickle_protocol": 5}),
    "pytorch-legacy": Case("pytorch", write_torch, LEGACY, {"_use_new_zipfile_serialization": False}),
    "distributed": Case("distributed", write_distributed, TORCH),
    "distributed-safetensors": Case(
        "distributed", write_distributed, [*REAL, "bfloat16"], {"mode": "SAFETENSORS"}
    ),
    "torch-export": Case("torch-export", write_torch_export, TORCH),
    "flax": Case("flax", write_flax, TORCH + SUB_BYTE),
    "mindspore-ckpt": Case("mindspore-ckpt", write_mindspore_checkpoint, [*REAL, "bfloat16"]),
    "gguf": Case("gguf", write_gguf, GGUF),
    "gguf-split": Case("gguf", write_gguf, GGUF, {"split_max_tensors": 2}),
    "onnx": Case("onnx", write_onnx, TORCH + SUB_BYTE),
    "onnx-external": Case(
        "onnx",
        write_onnx,
        TORCH + SUB_BYTE,
        {"save_as_external_data": True, "location": "x.data", "size_threshold": 0},
    ),
    "hdf5": Case("hdf5", write_hdf5, NUMPY),
    "hdf5-gzip": Case("hdf5", write_hdf5, NUMPY, {"compression": "gzip"}),
    "zarr3": Case("zarr", write_zarr, NUMPY),
    "zarr3-raw": Case("zarr", write_zarr, NUMPY, {"compressors": None}),
    "zarr2": Case("zarr", write_zarr, NUMPY, {"zarr_format": 2}),
    "zarr2-raw-fortran": Case(
        "zarr", write_zarr, NUMPY, {"zarr_format": 2, "compressors": None, "order": "F"}
    ),
    "orbax": Case("orbax", write_orbax, [*NUMPY, "bfloat16"]),
    "orbax-zarr3": Case("orbax", write_orbax, [*NUMPY, "bfloat16", "int4"], {"driver": "zarr3"}),
    "polygraphy": Case("polygraphy", write_polygraphy, NUMPY),
    "mindspore": Case("mindspore", write_dump_iteration, NUMPY, name="Parameter.{}.output.0"),
}


def small_model(seed=0):
    shapes = {"embed.weight": (40, 32), "layers.0.bias": (32,), "layers.1.weight": (8, 4, 32)}
    return {
        name: random_array("float32", shape, seed + at) for at, (name, shape) in enumerate(shapes.items())
    }
