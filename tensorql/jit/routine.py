"""A Python function on symbolic values becomes machine code for this CPU, which is called with checks."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import cache, wraps
from typing import Any

import numpy as np

from tensorql.core.dtypes import Array
from tensorql.jit.arrays import WORDS_PER_ARRAY, ArrayPlace, place_of
from tensorql.jit.llvm import binding, ir
from tensorql.jit.memory import BAD_INDEX, WRONG_SIZE, Memory, checks_bounds
from tensorql.jit.policy import using_compiler
from tensorql.jit.values import I64, Type, Value, bits_of, builder, writing

SIGNATURE = ir.FunctionType(I64, [I64])
"""Every routine takes the address of its arguments, which are 64-bit words, and returns an integer."""

_TRAPS = {
    WRONG_SIZE: "an array is too short for the call",
    BAD_INDEX: "an index is outside its array",
}

_compiling = threading.Lock()
_compiled: dict[Hashable, Routine] = {}
"""It only grows: programs hold bare addresses, and LLVM crashes if a context is freed before its code."""


class BoundsError(IndexError):
    """A routine stopped before it read or wrote outside an array."""


@cache
def host() -> tuple[str, str]:
    """Return the name and the features of the CPU to compile for."""
    with using_compiler():
        try:
            return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
        except RuntimeError:  # LLVM cannot list them on every system, such as macOS on ARM.
            return "", ""


def converts_float16() -> bool:
    """Without the instruction, LLVM calls a helper that this process may not have."""
    _, features = host()
    with using_compiler():
        return "+f16c" in features or binding.get_process_triple().startswith(("arm64", "aarch64"))


def float32_lanes() -> int:
    """Return how many float32 values to take at once, to fill this CPU's registers."""
    return 16 if "+avx512bw" in host()[1] else 8


class RoutineArguments:
    """A routine takes its arguments from here in order, and so declares them."""

    def __init__(self, address: Value) -> None:
        self.itemsizes: list[int | None] = []
        """`itemsizes` holds the size of an element of each array, and None for each integer."""
        self._next = address

    def integer(self) -> Value:
        self.itemsizes.append(None)
        return self._words(1)[0]

    def memory(self, element: Type, length: Value | int | None = None) -> Memory:
        """Take an array of at least `length` elements. With no length, take each `part` as it is needed."""
        self.itemsizes.append(bits_of(element) // 8)
        memory = self._words(WORDS_PER_ARRAY).listed(0, element)
        return memory if length is None else memory.part(0, length)

    def _words(self, count: int) -> Memory:
        words = Memory(self._next, self._next + 8 * count, I64)
        self._next = words.end
        return words


class Routine:
    """Calling a routine releases the GIL."""

    def __init__(self, source: str, itemsizes: Sequence[int | None], optimises: bool) -> None:
        self._itemsizes = itemsizes
        cpu, features = host()
        with using_compiler():
            self._context = binding.create_context()
            module = binding.parse_assembly(source, self._context)
            self._engine = _compile(module, cpu, features, optimises)
            self.address: int = self._engine.get_function_address("routine")
        self._function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(self.address)

    def __call__(self, *arguments: Array | int) -> int:
        words = self.words([place_of(each) if isinstance(each, np.ndarray) else each for each in arguments])
        result = int(self._function((ctypes.c_int64 * len(words))(*map(int, words))))
        if result in _TRAPS:
            raise BoundsError(f"compiled code was stopped: {_TRAPS[result]}")
        return result

    def words(self, arguments: Sequence[ArrayPlace | Array | int]) -> list[Array | int]:
        """Check the arguments against what the routine declares, and return the words that it reads."""
        itemsizes = [each.itemsize if isinstance(each, ArrayPlace) else None for each in arguments]
        if itemsizes != self._itemsizes:
            raise TypeError(
                f"a routine takes arguments with the item sizes {self._itemsizes}, not {itemsizes}"
            )
        words: list[Array | int] = []
        for argument in arguments:
            words += [argument.start, argument.end] if isinstance(argument, ArrayPlace) else [argument]
        return words


def routine(write: Callable[..., Value], optimises: bool = True) -> Callable[..., Routine]:
    """`write` takes `RoutineArguments`, and then any options. Each set of options is compiled once."""

    @wraps(write)
    def specialised(*options: Hashable) -> Routine:
        key = write, host(), checks_bounds(), options
        if key not in _compiled:
            with _compiling:
                if key not in _compiled:
                    _compiled[key] = _written(write, options, optimises)
        return _compiled[key]

    return specialised


def unoptimised_routine(write: Callable[..., Value]) -> Callable[..., Routine]:
    """A routine that only calls others would take longer to optimise than that could save."""
    return routine(write, optimises=False)


def _written(write: Callable[..., Value], options: tuple[Any, ...], optimises: bool) -> Routine:
    function = ir.Function(ir.Module(), SIGNATURE, "routine")
    with writing(function) as (address,):
        arguments = RoutineArguments(address)
        result = write(arguments, *options)
        builder.get().ret(result.to(I64).raw)
    return Routine(str(function.module), arguments.itemsizes, optimises)


def _compile(module: Any, cpu: str, features: str, optimises: bool) -> Any:
    """Return an engine that holds the module's machine code."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    # Where the system forbids memory that is both written and run, going on would end the process.
    binding.check_jit_execution()
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(cpu, features, opt=2 if optimises else 0, jit=True)
    module.triple = target.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    if optimises:
        _optimise(module, machine)
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine


def _optimise(module: Any, machine: Any) -> None:
    tuning = binding.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = False
    tuning.loop_vectorization = False
    tuning.loop_interleaving = False
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
