"""Reading a box of a view of a 16 GiB tensor takes memory in proportion to the box."""

import tracemalloc

import pytest
from support.views import Counting, view

from tensorql.core.boxes import SLAB, tile_at, tile_shape
from tensorql.core.dtypes import FLOAT32
from tensorql.views.operations import memo
from tensorql.views.steps.functions import FUNCTIONS

SIDE = 1 << 16
SCATTERED = [at * 7919 % SIDE for at in range(600)]
EXPRESSIONS = [
    "transpose(x)",
    "permute(reshape(x, [256, 256, 256, 256]), [3, 1, 0, 2])",
    "reshape(transpose(x), [4096, -1])",
    "transpose(reshape(reshape(x, [-1]) * 2, [1024, -1]))",
    "squeeze(reshape(x, [1, 65536, 1, 65536]))",
    "x[::-1, ::100]",
    "x[:, 5]",
    "concat(x, transpose(x), axis=1)",
    "stack(x, x, axis=2)",
    f"take(x, {SCATTERED}, axis=0)",
    f"take(x, {SCATTERED}, axis=1)",
    "matmul(x[:, :16], x[:16])",
    "matmul(x[:8], x[:, :64])",
    "cast(x, 'int64') * cast(x, 'int8')",
    "bitcast(x, 'int32')",
    "interleave(x, heads=1)",
    "deinterleave(x, heads=1, axis=1)",
    "dequantize(x, tensor('scale'), block=[128, 128])",
    "x + transpose(x) / x[0]",
    "take(x, cast(x[0], 'int32'), axis=1)",
    "take(x[0, :16], cast(x, 'uint8'))",
    "flip(x, axis=[0, 1])",
    "roll(x, 5, axis=0)",
    "roll(x, 12345)",
    "pad(x, 3)",
    "pad(x, [2, 70000], mode='wrap')",
    "unpack(bitcast(x, 'int32'), bits=2, axis=0)",
    "unpack(bitcast(x, 'int32'))",
    "tanh(log(exp(sqrt(abs(x)))))",
    "pow(minimum(x, 2), maximum(x[0], transpose(x)))",
    "where(x > 0 and x[0] < 2, x, 0)",
    "sum(x[:200], axis=0)",
    "mean(x[:200], keepdims=true)",
    "max(x[:200], axis=1)",
    "min(reshape(x[:200], [-1, 2]), axis=0)",
    "argmax(reshape(x[:200], [-1]), axis=0, keepdims=true)",
    "softmax(x)",
    "log_softmax(reshape(x[:200], [-1]))",
]


def test_every_function_is_covered():
    assert all(any(f"{name}(" in text for text in EXPRESSIONS) for name in FUNCTIONS)


@pytest.mark.parametrize("text", EXPRESSIONS, ids=lambda text: text[:12] + text[-14:])
def test_a_box_is_read_in_bounded_memory(text):
    source = Counting(FLOAT32, (SIDE, SIDE))
    check_bounded(view({"w": source, "scale": Counting(FLOAT32, (512, 512))}, f"map 'w' to {text}"), source)


@pytest.mark.parametrize(
    "steps",
    [
        "split 'w' into 'q', 'k', 'v' sizes [49152, 8192, 8192] groups 8 axis 0",
        "split 'w' into 'gate', 'up' groups 32768 axis 1",
        "map 'w' to reshape(x, [4096, -1, 16]) | unstack 'w' to 'w.{n}' axis 2",
        "split 'w' into 'w.0', 'w.1' axis 0 | stack 'w.{n}' to 'w' axis -1",
        "derive 'key' from tensor('w')[:, :20] | sort 'w' by 'key'",
    ],
)
def test_a_box_of_a_steps_result_is_read_in_bounded_memory(steps):
    source = Counting(FLOAT32, (SIDE, SIDE))
    check_bounded(view({"w": source}, steps), source)


@pytest.mark.parametrize("text", ["softmax(x, axis=0)", "x / sum(x, axis=0)", "softmax(reshape(x, [-1]))"])
def test_a_reduction_is_not_repeated_for_each_box(text):
    source = Counting(FLOAT32, (1000, 1000))
    tensor = view({"w": source}, f"map 'w' to {text}").tensor(0)
    for start in range(0, tensor.numel, 31_250):
        tensor.read_flat(start, start + 31_250)
    assert sum(source.reads) < 4 * source.numel  # A softmax takes three passes.


def test_remembered_reductions_share_one_budget(monkeypatch):
    monkeypatch.setattr(memo, "_BUDGET", 100_000)
    result = view({f"w{at}": Counting(FLOAT32, (2, 2000)) for at in range(100)}, "map '*' to sum(x, 0, true)")
    tensors = [result.tensor(row) for row in range(100)]
    assert all(tensor.read_flat(0, 1) == 2 for tensor in tensors)
    assert 0 < sum(kept.nbytes for tensor in tensors for kept in tensor.memo.results.values()) <= 100_000


def check_bounded(result, source):
    tensor = result.tensor(0)
    elements, last = SLAB // 8, len(tensor.shape) - 1
    for fast_axes in ([last], [0, last]):
        tracemalloc.start()
        tensor.read(tile_at(tensor.shape, tile_shape(tensor.shape, elements, fast_axes), 0))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 64 * elements
        assert 0 < max(source.reads) <= 3 * elements


@pytest.mark.parametrize(
    ("text", "axis"),
    [
        ("x + 1", 2),
        ("transpose(x)", 1),
        ("transpose(transpose(x))", 2),
        ("permute(x, [2, 0, 1])[:, 1]", 0),
        ("cast(transpose(x), 'f16') * 2", 1),
        ("x[:, :4, :4] + transpose(x)[:, :4, :4]", 1),
        ("reshape(transpose(x), [1, 24, 1, 5])", 1),
        ("reshape(x + 1, [120, 1])", 1),
        ("interleave(transpose(x), heads=1)", 1),
    ],
)
def test_fast_axis_follows_the_stored_order(text, axis):
    assert view({"w": Counting(FLOAT32, (4, 5, 6))}, f"map 'w' to {text}").tensor(0).fast_axis == axis
