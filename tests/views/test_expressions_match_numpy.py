"""Random expressions, read through random boxes, against the same expression in numpy."""

import pickle

import numpy as np
import pytest
from support.views import snapshot_of, view

from tensorql.core.blob import MemoryBlob
from tensorql.core.boxes import c_strides
from tensorql.core.dtypes import dtype_of
from tensorql.core.tensor import ByteTensor
from tensorql.views import derived, matmul
from tensorql.views import reshape as reshaped
from tensorql.views import take as taken


class Writer:
    """Grows an expression's text together with its value."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.inputs = {}

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def leaf(self, shape):
        dtype = self.pick([np.int8, np.uint8, np.int32, np.float16, np.float32, np.float64])
        array = np.asarray(self.rng.integers(0 if dtype is np.uint8 else -3, 4, shape)).astype(dtype)
        name, form = f"t{len(self.inputs)}", self.pick(["array", "bytes", "fortran"])
        data = array.tobytes("F" if form == "fortran" else "C")
        strides = c_strides(array.shape[::-1])[::-1] if form == "fortran" else None
        stored = ByteTensor(dtype_of(array.dtype), array.shape, MemoryBlob(data, len(data)), 0, strides)
        self.inputs[name] = array if form == "array" else stored
        return f"tensor('{name}')", array.astype(np.float64)

    def expression(self):
        sizes = [1, 2, 3, 4, 6, 8, 12] if self.rng.random() < 0.95 else [0, 1, 2]
        text, value = self.leaf([self.pick(sizes) for _ in range(self.rng.integers(5))])
        for _ in range(self.rng.integers(1, 6)):
            steps = [
                self.reshape,
                self.reshape,
                self.permute,
                self.subscript,
                self.add,
                self.stack,
                self.tidy,
            ]
            steps += [self.concat, self.take, self.matmul, self.rotary, self.dequantize] if value.ndim else []
            text, value = self.pick(steps)(text, value)
            value = np.asarray(value)
        return text, value

    def axis(self, value):
        return int(self.rng.integers(-value.ndim, value.ndim))

    def reshape(self, text, value):
        shape, left = [], value.size
        for _ in range(self.rng.integers(4)):
            shape.append(self.pick([size for size in range(1, 25) if left % size == 0]))
            left //= shape[-1]
        shape.insert(self.rng.integers(len(shape) + 1), self.pick([left, -1]))
        return f"reshape({text}, {shape})", value.reshape(shape)

    def permute(self, text, value):
        if value.ndim > 1 and self.rng.random() < 0.3:
            return f"transpose({text})", value.swapaxes(-1, -2)
        axes = self.rng.permutation(value.ndim).tolist()
        return f"permute({text}, {axes})", value.transpose(axes)

    def subscript(self, text, value):
        parts = []
        for size in value.shape:
            start, stop = (self.pick(["", "", "", self.rng.integers(-size - 1, size + 2)]) for _ in "ab")
            whole = f"{start}:{stop}:{self.pick(['', 1, 2, 3, -1, -2])}"
            parts.append(str(self.rng.integers(-size, size)) if size and self.rng.random() < 0.2 else whole)
        cut = self.rng.integers(len(parts) + 1)
        key = ", ".join(self.pick([parts[:cut] or ["..."], ["...", *parts[cut:]]]))
        return f"({text})[{key}]", eval(f"value[{key}]")

    def add(self, text, value):
        shape = [self.pick([size, size, 1]) for size in value.shape[self.rng.integers(value.ndim + 1) :]]
        other_text, other = self.pick([("2", 2), ("-0.5", -0.5), self.leaf(shape)])
        symbol, operate = self.pick([("+", np.add), ("-", np.subtract), ("*", np.multiply)])
        return self.pick(
            [
                (f"({text} {symbol} {other_text})", operate(value, other)),
                (f"({other_text} {symbol} {text})", operate(other, value)),
                (f"(-{text} / 2)", -value / 2),
            ]
        )

    def stack(self, text, value):
        other_text, other = self.leaf(value.shape)
        axis = int(self.rng.integers(-value.ndim - 1, value.ndim + 1))
        return f"stack({text}, {other_text}, axis={axis})", np.stack([value, other], axis)

    def tidy(self, text, value):
        return self.pick([(f"squeeze({text})", value.squeeze()), (f"cast({text}, 'f64')", value)])

    def concat(self, text, value):
        axis, parts = self.axis(value), [(text, value)]
        for _ in range(2):
            shape = list(value.shape)
            shape[axis] = self.rng.integers(4)
            parts.insert(self.rng.integers(2), self.leaf(shape))
        texts, arrays = zip(*parts)
        return f"concat({', '.join(texts)}, axis={axis})", np.concatenate(arrays, axis)

    def take(self, text, value):
        axis = self.axis(value)
        size = value.shape[axis]
        indices = self.rng.integers(-size, size, self.rng.integers(1, 9)).tolist() if size else []
        return f"take({text}, {indices}, axis={axis})", value.take(np.array(indices, int), axis)

    def matmul(self, text, value):
        size = value.shape[-1]
        if self.rng.random() < 0.3:
            other_text, other = self.leaf([value.shape[-2:][0]])
            return f"matmul({other_text}, {text})", other @ value
        other_text, other = self.leaf(self.pick([[size], [size, 3], [*value.shape[:-2], size, 2]]))
        return f"matmul({text}, {other_text})", value @ other

    def rotary(self, text, value):
        axis = self.axis(value)
        size = value.shape[axis]
        if not size or size % 2:
            return text, value
        heads = self.pick([count for count in range(1, size) if size % (2 * count) == 0])
        name, grid = self.pick([("interleave", (heads, 2, -1)), ("deinterleave", (heads, -1, 2))])
        order = np.arange(size).reshape(grid).swapaxes(1, 2).reshape(-1)
        return f"{name}({text}, heads={heads}, axis={axis})", value.take(order, axis)

    def dequantize(self, text, value):
        block = [self.pick([1, 2, 3, 5]) for _ in value.shape]
        grid = [-(-size // side) for size, side in zip(value.shape, block)]
        (scale_text, scale), (zero_text, zero) = self.leaf(grid), self.leaf(grid)
        cells = np.ix_(*(np.arange(size) // side for size, side in zip(value.shape, block)))
        call = f"dequantize({text}, {scale_text}, zero={zero_text}, block={block})"
        return call, (value - zero[cells]) * scale[cells]


@pytest.fixture(params=["real limits", "tiny limits"])
def limits(request, monkeypatch):
    """Tiny limits make small tensors take the paths that split reads."""
    if request.param == "tiny limits":
        for module, name in [(derived, "WORKING_TILE"), (matmul, "WORKING_TILE")]:
            monkeypatch.setattr(module, name, 64)
        for module, name in [(reshaped, "_CHEAP_WASTE"), (taken, "_CHEAP_GAP"), (taken, "BLOCK")]:
            monkeypatch.setattr(module, name, 1)


@pytest.mark.parametrize("batch", range(4))
def test_any_box_of_any_expression_is_numpys(batch, limits):
    for seed in range(200 * batch, 200 * (batch + 1)):
        writer = Writer(seed)
        text, expected = writer.expression()
        result = view(snapshot_of(writer.inputs), f"derive 'out' from {text} | keep 'out'")
        tensor = pickle.loads(pickle.dumps(result.tensor(0)))
        assert tensor.shape == result.catalog.shape[0] == expected.shape, text
        assert tensor.fast_axis in (range(expected.ndim) or [-1]), text
        boxes = [tuple(slice(0, size) for size in expected.shape)]
        for _ in range(3):
            bounds = (
                sorted(writer.rng.choice(size + 1, 2, replace=not size).tolist()) for size in tensor.shape
            )
            boxes.append(tuple(slice(*pair) for pair in bounds))
        for box in boxes:
            got = tensor.read(box)
            assert got.dtype == tensor.dtype.storage and got.shape == expected[box].shape, text
            np.testing.assert_array_equal(got, expected[box], text)
        start, stop = sorted(writer.rng.integers(expected.size + 1, size=2).tolist())
        np.testing.assert_array_equal(tensor.read_flat(start, stop), expected.reshape(-1)[start:stop], text)
