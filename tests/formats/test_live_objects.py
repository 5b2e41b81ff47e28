from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
from support.formats import (
    SUB_BYTE,
    TORCH,
    assert_reads_as,
    assert_same,
    column,
    from_torch,
    random_array,
    read_all,
    to_torch,
    values,
)

from tensorql import TensorQLError
from tensorql.formats.live import tensor_of
from tensorql.formats.live_torch import TorchTensor
from tensorql.formats.source import open_source

GRID = np.arange(12.0).reshape(3, 4)


def test_containers_flatten_to_dotted_names():
    @dataclass
    class Output:
        logits: object
        past: object = None

    source = {1: GRID, "a": {"b": [GRID, (GRID.T,)]}, "o": Output(GRID), "p": namedtuple("P", "x")(GRID)}
    assert_reads_as(source, {"1": GRID, "a.b.0": GRID, "a.b.1.0": GRID.T, "o.logits": GRID, "p.0": GRID})


def test_numbers_and_lists_of_them_are_tensors():
    source = {"i": 3, "f": 0.5, "b": True, "n": np.float16(2), "l": [[1, 2], [3, 4]], "ragged": [[1], [2, 3]]}
    expected = {name: np.asarray(value) for name, value in source.items() if name != "ragged"}
    assert_reads_as(source, expected | {"ragged.0": np.array([1]), "ragged.1": np.array([2, 3])})
    for bare in (GRID, GRID.tolist(), 2.5):
        assert_reads_as(bare, {"tensor": np.asarray(bare)})


@pytest.mark.parametrize("dtype", [*TORCH, *SUB_BYTE, ">f4"])
def test_arrays_of_every_type_and_stride(dtype):
    array = random_array(dtype, (4, 6))
    arrays = {"plain": array, "strided": array[::-1, ::2].T}
    read = read_all(arrays)
    for name, expected in arrays.items():
        assert_same(read[name], expected)


def test_nothing_is_left_out_silently():
    snapshot = open_source({"text": "abc", "none": None, "strings": np.array(["a"]), "huge": 1 << 80})
    assert snapshot.plain_values == {"text": "abc"}
    assert snapshot.catalog.name.tolist() == ["strings", "huge"]
    assert not snapshot.catalog.readable.any()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"a.b": GRID, "a": {"b": GRID}}, "two tensors are named 'a.b'"),
        ({1: GRID, "1": GRID}, "two tensors are named '1'"),
        (object(), "not a source of tensors"),
        (None, "not a source of tensors"),
    ],
)
def test_bad_sources(source, message):
    with pytest.raises(TensorQLError, match=message):
        open_source(source)


def test_a_container_inside_itself_is_read_once():
    source = {"w": GRID, "list": []}
    source["self"] = source
    source["list"].append(source["list"])
    assert_reads_as(source, {"w": GRID})


def test_a_foreign_array_is_sliced_and_not_converted_whole():
    class Converts:
        def __array__(self, dtype=None, copy=None):
            return GRID

    class Slices:
        shape, dtype, __getitem__ = GRID.shape, GRID.dtype, staticmethod(GRID.__getitem__)

        def __array__(self, dtype=None, copy=None):
            raise AssertionError

    assert_same(values(tensor_of(Converts())), GRID)
    assert_same(tensor_of(Slices()).read_flat(3, 9), np.arange(3.0, 9))


@pytest.mark.parametrize("dtype", TORCH)
def test_torch_tensors_are_shared_or_read_by_box(dtype):
    array = random_array(dtype, (4, 6))
    tensor = to_torch(array).T
    shared = tensor_of(tensor)
    assert shared.array.ctypes.data == tensor.data_ptr()
    for handle in (shared, TorchTensor(shared.dtype, shared.shape, tensor)):  # The second, as on a GPU.
        assert_same(values(handle), array.T)
        assert_same(handle.dtype.to_numpy(handle.read_flat(5, 17)), array.T.reshape(-1)[5:17])


@pytest.mark.filterwarnings("ignore")
def test_torch_tensors_of_other_kinds():
    torch = pytest.importorskip("torch")
    real, waves = torch.randn(3, 4, requires_grad=True), torch.randn(3, 4, dtype=torch.complex64)
    quantized = torch.quantize_per_tensor(real.detach(), 0.1, 3, torch.qint8)
    channels = torch.quantize_per_channel(real.detach(), torch.rand(3) + 0.1, torch.arange(3), 0, torch.qint8)
    source = {
        "grad": real,
        "conj": waves.conj(),
        "neg": waves.conj().imag,
        "q": quantized,
        "channels": channels,
    }
    expected = {name: from_torch(t.dequantize() if t.is_quantized else t) for name, t in source.items()}
    source |= {"coo": real.to_sparse(), "csr": real.to_sparse_csr()}
    expected |= {"coo": expected["grad"], "csr": expected["grad"]}
    read = read_all(source)
    for name, array in expected.items():
        assert_same(read[name], array, name)
        assert_same(tensor_of(source[name]).read_flat(3, 9), array.reshape(-1)[3:9], name)
    problems = read_all({"meta": torch.empty(2, device="meta"), "lazy": torch.nn.LazyLinear(2, bias=False)})
    assert "meta device" in problems["meta"]
    assert "not been initialised" in problems["lazy.weight"]


def test_a_module_has_tied_aliases_and_non_persistent_buffers():
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.Linear(2, 3, bias=False))
    model[1].weight = model[0].weight
    model.register_buffer("cache", torch.ones(2), persistent=False)
    assert column(model, "kind") == {"0.weight": "param", "1.weight": "param", "cache": "buffer"}
    assert set(read_all({"ema": model})) == {"ema.0.weight", "ema.1.weight", "ema.cache"}
