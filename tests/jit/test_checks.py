"""Compiled code stops at a wrong size always, and at a bad index when bounds are checked."""

import numpy as np
import pytest

import tensorql as tql
from tensorql.aggregations.kernels import registry
from tensorql.jit import program
from tensorql.jit.arrays import LANES, place_of
from tensorql.jit.memory import checks_bounds, subroutine
from tensorql.jit.routine import BoundsError, routine
from tensorql.jit.values import I64, full, scalar
from tensorql.quantization.gguf.kernels import decode_blocks
from tensorql.quantization.kernels import split_bits, split_word_rows


@routine
def write_one(arguments, how):
    at = arguments.integer()
    target = arguments.memory(I64)
    if how == "element":
        target[at] = 1
    elif how == "vector":
        target[at - (LANES - 1)] = full(1, I64)
    elif how == "from_on":
        target.from_on(at)[0] = 1
    else:
        with subroutine([target], [at]) as ((own,), (own_at,)):
            own[own_at] = 1
    return scalar(0, I64)


def test_the_tests_check_bounds():
    assert checks_bounds()


@pytest.mark.parametrize("how", ["element", "vector", "from_on", "subroutine"])
def test_a_bad_index_is_trapped_before_anything_is_written(how):
    room = np.zeros(48, np.int64)
    target = room[16:32]
    for at in (16, -1, 1 << 62):
        with pytest.raises(BoundsError, match="index is outside"):
            write_one(how)(at, target)
    assert not room.any()
    write_one(how)(15, target)
    assert room[31] == 1


def test_a_program_stops_at_a_bad_index():
    target = np.zeros(4, np.int64)
    calls = program.calls(write_one("element"), np.array([0, 4, 1]), place_of(target))
    with pytest.raises(BoundsError):
        program.run(calls)
    assert target.tolist() == [1, 0, 0, 0]


def test_a_bad_index_planted_in_a_kernel_fails_the_statement(monkeypatch):
    sound = registry.KERNELS["summary"]

    def reads_one_too_many(segment):
        sound(segment)
        segment.write(n_nan=segment.element(0, segment.length))

    monkeypatch.setitem(registry.KERNELS, "summary", reads_one_too_many)
    with pytest.raises(BoundsError):
        tql.connect().execute("set kernel = compiled; stats $x", x={"a": np.ones(9), "b": np.ones(9)})


def bytes_(count):
    return np.zeros(count, np.uint8)


SHORT_CALLS = {
    "packed bytes": lambda: split_bits(4, False)(2, bytes_(7), bytes_(16)),
    "room for codes": lambda: split_bits(4, False)(2, bytes_(8), bytes_(15)),
    "negative count": lambda: split_bits(4, False)(-1, bytes_(8), bytes_(16)),
    "words": lambda: split_word_rows(4, 4)(2, 4, np.arange(2), np.zeros(7, np.int32), bytes_(16)),
    "gguf blocks": lambda: decode_blocks("Q8_0", 34, 32)(2, bytes_(67), np.zeros(64, np.float32)),
    "a read": lambda: program.run(program.reads(0, np.array([0]), 9, place_of(bytes_(8)))),
}


@pytest.mark.parametrize("call", SHORT_CALLS)
def test_sizes_are_checked_even_without_bounds_checks(call, monkeypatch):
    monkeypatch.delenv("TENSORQL_CHECK_BOUNDS")
    with pytest.raises(BoundsError, match="too short"):
        SHORT_CALLS[call]()


def test_arguments_of_the_wrong_kind_are_refused():
    unpack = split_bits(4, False)
    with pytest.raises(TypeError):
        unpack(2, bytes_(8))
    with pytest.raises(TypeError):
        unpack(2, bytes_(8), np.zeros(16, np.int32))
    with pytest.raises(ValueError, match="contiguous"):
        unpack(2, bytes_(8), bytes_(32)[::2])
