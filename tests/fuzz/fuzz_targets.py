"""Each target prepares valid samples in a folder, and returns a function that tries one mutation of them."""

import io
import pickle
import re
import shutil
import zipfile
from contextlib import suppress

import numpy as np
import pytest
from fuzz_queries import queries
from support import dumps
from support.formats import CASES, random_array, write_gguf, write_onnx

from tensorql.formats.source import open_source
from tensorql.io.local_file import reading

EDGES = [
    0,
    1,
    2,
    7,
    33,
    127,
    128,
    255,
    256,
    65535,
    2**31 - 1,
    2**31,
    2**32 - 1,
    2**50,
    2**62,
    2**63,
    2**64 - 1,
]
WORDS = [
    b"null",
    b"true",
    b"-1",
    b"1e999",
    b"[]",
    b"{}",
    b'""',
    b"()",
    b"[[0]]",
    b'"../x"',
    b"\\",
    b"9" * 5000,
]
ARRAYS = {"a.w": random_array("f4", (2, 32)), "b": random_array("i8", (3,)), "e": random_array("f2", (0, 2))}


def mutated(data, rng, others=()):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 3, 8])):
        at = rng.randrange(min(len(data), rng.choice([64, 512, 1 << 20])) + 1)
        at = len(data) - at if rng.random() < 0.3 else at  # A zip's directory is at the end.
        length, tokens = rng.choice([1, 1, 2, 4, 8, 40]), list(re.finditer(rb'"[^"]*"|[0-9]+', data))
        match rng.randrange(8):
            case 0 | 1:
                data[at : at + 1] = bytes([rng.randrange(256)])
            case 2:
                data[at : at + length] = (rng.choice(EDGES) % 256**length).to_bytes(length, "little")
            case 3:
                del data[at : rng.choice([at + length, at + length, None])]
            case 4:
                data[at:at] = data[at : at + length] * rng.choice([1, 2, 300])
            case 5:
                donor = rng.choice([bytes(data), *others])
                data[at : at + rng.choice([0, length])] = donor[rng.randrange(len(donor) + 1) :][:length]
            case _ if tokens:
                choices = [rng.choice(WORDS), str(rng.choice(EDGES)).encode(), bytes(rng.choice(tokens)[0])]
                data[slice(*rng.choice(tokens).span())] = rng.choice(choices)
    return bytes(data)


def exercise(path):
    """Open a source, and read both ends of each tensor."""
    snapshot = open_source(path)
    with reading():
        for row in snapshot.catalog.default_order[:20].tolist():
            tensor = snapshot.tensor(row)
            if snapshot.catalog.readable[row]:
                size = min(tensor.numel, 64)
                for start in (0, tensor.numel - size):
                    values = tensor.read_flat(start, start + size)
                    assert (values.shape, values.dtype) == ((size,), tensor.dtype.storage)


def mutating_files(sources):
    """Damage one file of one source, in place."""
    files = [
        (source, file, file.read_bytes())
        for source, folder in sources
        for file in sorted(folder.rglob("*"))
        if file.is_file() and file.suffix != ".data"
    ]
    donors = [data for *_, data in files]

    def attempt(rng):
        source, file, data = rng.choice(files)
        if file.suffix == ".safetensors" and rng.random() < 0.8:
            end = 8 + int.from_bytes(data[:8], "little")
            header = mutated(data[8:end], rng, donors)
            file.write_bytes(len(header).to_bytes(8, "little") + header + data[end:])
        else:
            file.write_bytes(mutated(data, rng, donors))
        try:
            exercise(source)
        finally:
            file.write_bytes(data)

    return attempt


def written(root, writers):
    sources = []
    for name, write in writers.items():
        (root / name).mkdir()
        with suppress(pytest.skip.Exception):
            sources.append((write(root / name, ARRAYS), root / name))
    return sources


def rich_onnx(folder, arrays):
    helper = pytest.importorskip("onnx").helper
    typed = [helper.make_tensor(f"t{code}", code, [3], [1, 2, 3]) for code in (1, 7, 10, 11, 22)]
    branch = helper.make_graph(
        [helper.make_node("Constant", [], ["c"], value_ints=[1, -2])], "g", [], [], typed[:1]
    )
    nodes = [
        helper.make_node("If", ["b"], ["y"], then_branch=branch),
        helper.make_node("Constant", [], ["k"], value=typed[1]),
    ]
    return write_onnx(folder, arrays | {tensor.name: tensor for tensor in typed[2:]}, nodes)


def headers(root):
    """HDF5 and Orbax are left out, since their own libraries parse them."""
    names = [
        "safetensors",
        "sharded",
        "npy-folder",
        "npz",
        "npz-deflated",
        "gguf-split",
        "onnx-external",
        "polygraphy",
        "flax",
        "mindspore-ckpt",
    ]
    writers = {name: CASES[name].write for name in names} | {
        "gguf": lambda folder, arrays: write_gguf(folder, arrays, lambda array: array.size == 64 and "Q4_0"),
        "onnx": rich_onnx,
        "zarr3": lambda folder, arrays: CASES["zarr3-raw"].write(folder, {"b": arrays["b"]}),
        "zarr2": lambda folder, arrays: CASES["zarr2-raw-fortran"].write(folder, {"b": arrays["b"]}),
    }
    return mutating_files(written(root, writers))


def pickles(root):
    """Mostly the pickle inside a sound archive, since damage to the archive stops a case early."""
    torch = pytest.importorskip("torch")
    base = torch.arange(24.0).reshape(2, 3, 4)
    quantized = torch.quantize_per_channel(
        base, torch.ones(3), torch.zeros(3, dtype=torch.long), 1, torch.qint8
    )
    contents = [
        base.permute(2, 0, 1)[1:],
        {"m": torch.nn.Linear(2, 2), 3: [base, base[1]], "s": {1, 2}},
        {"q": quantized, "c": torch.ones(2, dtype=torch.cfloat).conj(), "f8": base.to(torch.float8_e5m2)},
        {"n": np.ones((2, 2)), "sparse": base.to_sparse(), "meta": base.to("meta")},
    ]
    archives = []
    for content in contents:
        for protocol in (1, 2, pickle.HIGHEST_PROTOCOL):
            torch.save(content, saved := io.BytesIO(), pickle_protocol=protocol)
            with zipfile.ZipFile(saved) as archive:
                archives.append({name: archive.read(name) for name in archive.namelist()})
    donors = [members["archive/data.pkl"] for members in archives]
    whole_files = mutating_files(
        written(root, {name: CASES[name].write for name in ("pytorch", "pytorch-legacy", "distributed")})
    )

    def attempt(rng):
        if rng.random() < 0.25:
            return whole_files(rng)
        with zipfile.ZipFile(root / "x.pt", "w") as archive:
            for name, data in rng.choice(archives).items():
                archive.writestr(name, mutated(data, rng, donors) if name.endswith(".pkl") else data)
        return exercise(root / "x.pt")

    return attempt


def dump_names(root):
    names = [
        b"Conv2D.Default_net_Conv2D-op12.2.7.1700000000000000.input.1.NCHW.bfloat16.npy",
        b"Parameter.fc.2.bias.0.0..output.0.DefaultFormat.npy",
        b"Default--net--Add-op4_output_0_shape_2_8_Float64_NCHW.bin",
        b"Add.Default_Add-op1.2.7.1700000000000000",
        b"8812.npy",
    ]

    def attempt(rng):
        def varied(text):
            return mutated(text, rng, names) if rng.random() < 0.5 else text

        def file_name(text):
            return (
                varied(text).replace(b"/", b"").replace(b"\0", b"")[:200].decode(errors="ignore").lstrip(".")
                or "_"
            )

        shutil.rmtree(root / "dump", ignore_errors=True)
        place = {
            key: file_name(text) if rng.random() < 0.1 else text.decode()
            for key, text in (("rank", b"0"), ("graph", b"0"), ("step", b"12"))
        }
        for name in rng.choices(names, k=3):
            folder = dumps.dump_file(root / "dump", file_name(name), np.ones(0), **place).parent
        if not (folder / "mapping.csv").exists():
            (folder / "mapping.csv").write_bytes(varied(b"8812.npy," + names[0] + b"\n"))
        dumps.execution_order(root / "dump", [])
        (order,) = (root / "dump/rank_0/execution_order").iterdir()
        order.write_bytes(varied(order.read_bytes() + b"Default/net/Conv2D-op12\nDefault/Add-op1\n"))
        exercise(rng.choice([root / "dump", root / "dump", folder, folder.parent]))

    return attempt


TARGETS = {"queries": queries, "headers": headers, "pickles": pickles, "dump-names": dump_names}
