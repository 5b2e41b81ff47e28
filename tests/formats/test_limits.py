"""Past a limit comes a quick refusal. Each file is opened in a process that has little memory and time."""

import json
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from support.formats import safetensors_bytes

CAPPED = """
import json, resource, sys
from tensorql import TensorQLError
from tensorql.formats.source import open_source
from tensorql.formats.registry import formats
list(formats())
for library in ("h5py", "gguf"):
    try:
        __import__(library)
    except ImportError:
        pass
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + (300 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
def outcome(path):
    try:
        snapshot = open_source(path)
        snapshot.tensor(0).read_flat(snapshot.tensor(0).numel - 1, snapshot.tensor(0).numel)
        return "it was read"
    except TensorQLError as error:
        return str(error)
print(json.dumps({path: outcome(path) for path in sys.argv[1:]}))
"""


def npy(shape, length=None):
    text = f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}".encode()
    return b"\x93NUMPY\2\0" + struct.pack("<I", length or len(text)) + text


def gguf(n_tensors, n_keys, rest):
    return b"GGUF" + struct.pack("<IQQ", 3, n_tensors, n_keys) + rest


def text(data):
    return struct.pack("<Q", len(data)) + data


def nested(number, inner):
    length, encoded = len(inner), b""
    while length >= 0x80:
        encoded, length = encoded + bytes([length & 0x7F | 0x80]), length >> 7
    return bytes([number << 3 | 2]) + encoded + bytes([length]) + inner


def deep_onnx():
    graph = b""
    for _ in range(2000):
        graph = nested(1, nested(5, nested(6, graph)))
    return b"\x08\x08" + nested(7, graph)


def checkpoint(pickled):
    def write(path):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("x/data.pkl", b"\x80\2" + pickled + b".")
            archive.writestr("x/data/0", bytes(4))

    return write


def zeros_npz(path):
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("w.npy", "w") as file,
    ):
        file.write(npy((100 << 20,)))
        for _ in range(100):
            file.write(bytes(4 << 20))


def lying_npz(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("w.npy", npy((1 << 40,)))
        archive.filelist[0].file_size += 4 << 40


def huge_zarr_chunk(path):
    path.mkdir()
    array = {"shape": [1 << 32], "chunks": [1 << 32], "dtype": "<f4", "compressor": {"id": "zlib"}}
    (path / ".zarray").write_text(json.dumps({"zarr_format": 2, "fill_value": 0, "order": "C", **array}))


def huge_hdf5_chunk(path):
    import h5py

    with h5py.File(path, "w") as file:
        file.create_dataset("w", (1 << 29,), np.float32, chunks=(1 << 29,), compression="gzip")


def sparse(head):
    def write(path):
        with open(path, "wb") as file:
            file.write(head)
            file.truncate(1 << 31)

    return write


TENSOR = b"ctorch._utils\n_rebuild_tensor\n((U\7storagectorch\nFloatStorage\nU\0010U\3cpuK\1tQK\0%b%btR"
SCALAR = TENSOR % (b")", b")")
FILES = {
    "safetensors header": (
        sparse(struct.pack("<Q", 1 << 30) + b'{"'),
        "its header takes 1.0 GiB; the limit is",
    ),
    "safetensors nesting": (safetensors_bytes(b'{"a":' + b"[" * 100_000), "not valid JSON"),
    "safetensors rank": (
        safetensors_bytes({"a": {"dtype": "U8", "shape": [9] * 300_000, "data_offsets": [0, 0]}}),
        "300,000 axes; the limit is 32",
    ),
    "index size": (sparse(b'{"weight_map":'), "the index takes 2.0 GiB; the limit is"),
    "npy header": (sparse(npy((1,), 1 << 30)), "its header takes 1.0 GiB; the limit is 64.0 KiB"),
    "npy rank": (npy((1,) * 33) + bytes(4), "33 axes; the limit is 32"),
    "npy shape": (npy((1 << 40,)), "it is truncated"),
    "npy nesting": (npy("(" * 5000 + ")" * 5000), "header is damaged"),
    "npz larger than memory": (zeros_npz, "it was read"),
    "npz that lies": (lying_npz, "claims more bytes than it can hold"),
    "gguf count": (gguf(1 << 40, 0, b""), "tensors are more than the limit of 10,000,000"),
    "gguf keys": (sparse(gguf(0, 1 << 60, b"")), "keys"),
    "gguf name": (sparse(gguf(1, 0, struct.pack("<Q", 1 << 30))), "a name in it takes 1.0 GiB"),
    "gguf array": (sparse(gguf(0, 1, text(b"k") + struct.pack("<IIQ", 9, 8, 1 << 27))), "its header takes"),
    "gguf nesting": (
        gguf(0, 1, text(b"k") + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 5000),
        "damaged",
    ),
    "gguf rank": (sparse(gguf(1, 0, text(b"w") + struct.pack("<I", 1 << 27))), "axes; the limit is 32"),
    "onnx nesting": (deep_onnx(), "nested more than 32 deep"),
    "onnx rank": (b"\x10\1" + nested(1, b"\1" * 33), "33 axes"),
    "pickle memo": (checkpoint(SCALAR + b"r\xff\xff\xff\x7f"), "it was read"),
    "pickle string": (checkpoint(b"\x8e" + struct.pack("<Q", 1 << 40)), "its pickle takes"),
    "pickle nesting": (checkpoint(SCALAR + b"\x85" * 200_000), "nested more than 100 levels"),
    "pickle doubling": (checkpoint(SCALAR + b"2\x86" * 60), "unfolds to more than the limit"),
    "pickle doubling key": (checkpoint(b"}N" + b"2\x86" * 60 + SCALAR + b"s"), "it was read"),
    "pickle rank": (checkpoint(TENSOR % ((b"(" + b"K\1" * 33 + b"t",) * 2)), "33 axes"),
    "pickle size": (checkpoint(TENSOR % (b"J\0\0\0\x40" * 2 + b"\x86", b"K\0K\0\x86")), "limit of 2^50"),
    "zarr chunk": (huge_zarr_chunk, "each chunk decompresses to 16.0 GiB; the limit is 1.0 GiB"),
    "hdf5 chunk": (huge_hdf5_chunk, "each chunk decompresses to 2.0 GiB; the limit is 1.0 GiB"),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("the memory cap needs Linux")
    folder, paths = tmp_path_factory.mktemp("limits"), {}
    for name, (content, _) in FILES.items():
        try:
            content(folder / name) if callable(content) else (folder / name).write_bytes(content)
        except ImportError:
            continue
        paths[name] = str(folder / name)
    found = json.loads(subprocess.check_output([sys.executable, "-c", CAPPED, *paths.values()]))
    return {name: found[path].replace(path, "") for name, path in paths.items()}


@pytest.mark.parametrize("name", FILES)
def test_limit(outcomes, name):
    if name not in outcomes:
        pytest.skip("its library is not installed")
    assert FILES[name][1] in outcomes[name]
