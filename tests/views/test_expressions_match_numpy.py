"""Random expressions, read through random boxes, against the same expression in numpy."""

import pickle
import re

import numpy as np
import pytest
from support.views import snapshot_of, view

from tensorql.core.blob import MemoryBlob
from tensorql.core.boxes import c_strides
from tensorql.core.dtypes import dtype_of
from tensorql.core.tensor import ByteTensor
from tensorql.views.operations import derived, matmul, reduce, sort
from tensorql.views.operations import reshape as reshaped
from tensorql.views.operations import take as taken
from tensorql.views.steps.functions import FUNCTIONS


class Writer:
    """Grows an expression's text together with its value."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.inputs = {}
        self.steps = []
        self.exact = True

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def leaf(self, shape):
        dtype = self.pick([np.int8, np.uint8, np.int32, np.float16, np.float32, np.float64])
        array = np.asarray(self.rng.integers(0 if dtype is np.uint8 else -3, 4, shape)).astype(dtype)
        if array.dtype.kind == "f" and array.size and self.rng.random() < 0.15:
            array.flat[self.rng.integers(array.size)] = np.nan
        return self.stored(array), array.astype(np.float64)

    def stored(self, array):
        name, form = f"t{len(self.inputs)}", self.pick(["array", "bytes", "fortran"])
        data = array.tobytes("F" if form == "fortran" else "C")
        strides = c_strides(array.shape[::-1])[::-1] if form == "fortran" else None
        stored = ByteTensor(dtype_of(array.dtype), array.shape, MemoryBlob(data, len(data)), 0, strides)
        self.inputs[name] = array if form == "array" else stored
        return f"tensor('{name}')"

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
            small = value.size < 600  # Under tiny limits, these steps read a few elements at a time.
            steps += [self.flip, self.roll, self.choose, self.where, self.reduce] if small else []
            if value.ndim and value.size and small:
                steps += [self.pad, self.look_up, self.unpack, self.split, self.restack, self.sort]
            text, value = self.pick(steps)(text, value)
            value = np.asarray(value)
        if value.size < 600 and self.rng.random() < 0.3:
            self.exact = False
            text, value = self.rounding(text, value)
        return text, np.asarray(value)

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
        wide = f"cast({text}, 'f64')"
        twice = f"bitcast(bitcast({wide}, 'i64'), 'f64')"
        return self.pick([(f"squeeze({text})", value.squeeze()), (wide, value), (twice, value)])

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

    def optional_axis(self, value):
        axis = self.axis(value) if value.ndim and self.rng.random() < 0.8 else None
        return axis, "" if axis is None else f", axis={axis}"

    def flip(self, text, value):
        axis, given = self.optional_axis(value)
        return f"flip({text}{given})", np.flip(value, axis)

    def roll(self, text, value):
        (axis, given), shift = self.optional_axis(value), self.rng.integers(-15, 15)
        return f"roll({text}, {shift}{given})", np.roll(value, shift, axis)

    def pad(self, text, value):
        widths = self.pick([1, [0, 2], self.rng.integers(5, size=(value.ndim, 2)).tolist()])
        mode, fill = self.pick(["edge", "reflect", "symmetric", "wrap"]), self.pick([0, -1, 0.5, 300])
        if self.rng.random() < 0.5:
            return f"pad({text}, {widths}, mode='{mode}')", np.pad(value, widths, mode)
        return f"pad({text}, {widths}, constant_values={fill})", np.pad(value, widths, constant_values=fill)

    def operand(self, value):
        shape = [self.pick([size, size, 1]) for size in value.shape[self.rng.integers(value.ndim + 1) :]]
        return self.pick([("1", 1), ("-0.5", -0.5), ("300", 300), self.leaf(shape), self.leaf(shape)])

    def choose(self, text, value):
        name, (other_text, other) = self.pick(["minimum", "maximum", "abs"]), self.operand(value)
        if name == "abs":
            return f"abs({text})", abs(value)
        return f"{name}({other_text}, {text})", getattr(np, name)(other, value)

    def where(self, text, value):
        (a_text, a), (b_text, b), (c_text, c) = (self.operand(value) for _ in "abc")
        test_text, test = self.pick(
            [
                (text, value != 0),
                (f"{text} = {a_text}", value == a),
                (f"{text} > {a_text} or not {b_text} <= 0", (value > a) | ~np.less_equal(b, 0)),
                (f"{text} != 1 and {a_text} between -1 and 1", (value != 1) & (a >= -1) & (a <= 1)),
            ]
        )
        return f"where({test_text}, {b_text}, {c_text})", np.where(test, b, c).astype(float)

    def reduce(self, text, value):
        name = self.pick(["sum", "max", "min", "argmax"] if value.size else ["sum"])
        (axis, given), keep = self.optional_axis(value), self.pick([True, False])
        result = np.asarray(getattr(np, name)(value, axis, keepdims=keep), float)
        return f"{name}({text}{given}, keepdims={keep})", result

    def look_up(self, text, value):
        axis, shape = self.axis(value), self.pick([(), (5,), (2, 3), (0,)])
        indices = self.rng.integers(-value.shape[axis], value.shape[axis], shape, np.int32)
        return f"take({text}, {self.stored(indices)}, axis={axis})", value.take(indices, axis)

    def unpack(self, text, value):
        """Joins codes on, which Python's integers take out of random words."""
        dtype, bits = np.dtype(self.pick(["i1", "u1", "u2", "i4", "i8"])), self.pick([1, 2, 4, 8])
        axis, signed, count = (
            self.axis(value) % value.ndim,
            self.pick([True, False]),
            dtype.itemsize * 8 // bits,
        )
        shape = list(value.shape)
        shape[axis] = self.pick([1, 2])
        words = np.frombuffer(self.rng.bytes(dtype.itemsize * int(np.prod(shape))), dtype).reshape(shape)
        order = self.rng.permutation(count).tolist()
        codes = np.stack([words.astype(object) // 2 ** (bits * at) % 2**bits for at in order], axis + 1)
        shape[axis] *= count
        codes = codes.astype(float).reshape(shape)
        codes -= signed * 2**bits * (codes >= 2 ** (bits - 1))
        call = f"unpack({self.stored(words)}, bits={bits}, axis={axis}, order={order}, signed={signed})"
        return f"concat({text}, {call}, axis={axis})", np.concatenate([value, codes], axis)

    def named(self, text):
        name = f"s{len(self.steps)}"
        self.steps.append(f"derive '{name}' from {text}")
        return name

    def split(self, text, value):
        axis, name = self.axis(value), self.named(text)
        size = value.shape[axis]
        groups = self.pick([count for count in range(1, size + 1) if size % count == 0])
        share = self.rng.integers(size // groups + 1)
        sizes = f"sizes [{share * groups}, {self.pick([-1, size - share * groups])}]"
        self.steps.append(f"split '{name}' into '{name}.0', '{name}.1' {sizes} groups {groups} axis {axis}")
        part = self.pick([0, 1])
        shares = [np.split(group, [share], axis)[part] for group in np.split(value, groups, axis)]
        return f"tensor('{name}.{part}')", np.concatenate(shares, axis)

    def restack(self, text, value):
        source, target, name = self.axis(value), self.axis(value), self.named(text)
        self.steps.append(f"unstack '{name}' to '{name}/at{{n}}' axis {source}")
        if self.rng.random() < 0.3:
            return f"tensor('{name}/at0')", value.take(0, source)
        self.steps.append(f"stack '{name}/at{{n}}' to '{name}' axis {target}")
        return f"tensor('{name}')", np.moveaxis(value, source, target)

    def sort(self, text, value):
        key_text, key = self.pick([(text, value), self.leaf([len(value), *self.pick([[], [2], [3, 4]])])])
        name, key_name = self.named(text), self.named(key_text)
        self.steps.append(f"sort '{key_name}', '{name}' by '{key_name}'")
        return f"tensor('{name}')", value[np.lexsort(key.reshape(len(key), -1).T[::-1])]

    def rounding(self, text, value):
        """Functions whose results are rounded. They come last, so that no other step magnifies that."""
        axis, given = self.optional_axis(value)
        choices = [(f"{name}({text})", getattr(np, name)(value)) for name in ("sqrt", "log", "tanh")]
        choices += [(f"exp(-abs({text}) / 4)", np.exp(-abs(value) / 4)), (f"pow({text}, 3)", value**3)]
        if value.size:
            choices.append((f"mean({text}{given})", value.mean(axis)))
        if value.size and given:
            logs = value - np.logaddexp.reduce(value, axis, keepdims=True)
            choices += [(f"softmax({text}{given})", np.exp(logs)), (f"log_softmax({text}{given})", logs)]
        return self.pick(choices)

    def script(self):
        with np.errstate(all="ignore"):
            text, value = self.expression()
        return " | ".join([*self.steps, f"derive 'out' from {text}", "keep 'out'"]), value

    def check(self, got, expected, text):
        if self.exact:
            np.testing.assert_array_equal(got, expected, text)
        else:
            np.testing.assert_allclose(got, expected, rtol=2e-6, atol=1e-9, err_msg=text)


@pytest.fixture(params=["real limits", "tiny limits"])
def limits(request, monkeypatch):
    """Tiny limits make small tensors take the paths that split reads."""
    if request.param == "tiny limits":
        for module, name in [(derived, "WORKING_TILE"), (matmul, "WORKING_TILE"), (sort, "WORKING_TILE")]:
            monkeypatch.setattr(module, name, 64)
        for module, name in [(reshaped, "_CHEAP_WASTE"), (taken, "_CHEAP_GAP"), (taken, "BLOCK")]:
            monkeypatch.setattr(module, name, 1)
        monkeypatch.setattr(reduce, "_PIECE", 5)
        monkeypatch.setattr(reduce, "_LEAST_RUN", 2)


def test_every_function_and_step_is_covered():
    text = " ".join(Writer(seed).script()[0] for seed in range(400))
    words = [f"{name}(" for name in FUNCTIONS] + [
        "split '",
        "stack '",
        "unstack '",
        "sort '",
    ]
    assert [word for word in words if not re.search(rf"\b{re.escape(word)}", text)] == []


@pytest.mark.parametrize("batch", range(4))
def test_any_box_of_any_expression_is_numpys(batch, limits):
    for seed in range(200 * batch, 200 * (batch + 1)):
        writer = Writer(seed)
        text, expected = writer.script()
        result = view(snapshot_of(writer.inputs), text)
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
            writer.check(got, expected[box], text)
        start, stop = sorted(writer.rng.integers(expected.size + 1, size=2).tolist())
        writer.check(tensor.read_flat(start, stop), expected.reshape(-1)[start:stop], text)
