"""From a Python function on symbolic values to machine code for this CPU."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Hashable
from functools import cache, wraps
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from tensorql.core.machine.values import I64, Memory, Value, builder, writing

SIGNATURE = ir.FunctionType(I64, [I64])
"""Every routine takes the address of its integer arguments, and returns an integer."""

_compiling = threading.Lock()
_compiled: dict[Hashable, Routine] = {}
"""Never emptied: programs hold bare addresses, and LLVM crashes if a context is freed before its code."""


@cache
def host() -> tuple[str, str]:
    """The name and the features of the CPU to compile for."""
    try:
        return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system, such as macOS on ARM.
        return "", ""


def converts_float16() -> bool:
    """Without the instruction, LLVM calls a helper that this process may not have."""
    return "+f16c" in host()[1] or llvm.get_process_triple().startswith(("arm64", "aarch64"))


class Routine:
    """Calling it releases the GIL."""

    def __init__(self, source: str) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        cpu, features = host()
        target = llvm.Target.from_triple(llvm.get_process_triple())
        machine = target.create_target_machine(cpu, features, opt=2, jit=True)
        self._context = llvm.create_context()
        module = llvm.parse_assembly(source, self._context)
        module.triple = target.triple
        module.data_layout = str(machine.target_data)
        module.verify()
        tuning = llvm.create_pipeline_tuning_options(speed_level=1)
        tuning.loop_unrolling = tuning.loop_vectorization = tuning.loop_interleaving = False
        passes = llvm.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(module, passes)
        self._engine = llvm.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address("routine")
        self._function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(self.address)

    def __call__(self, *arguments: int) -> int:
        return int(self._function((ctypes.c_int64 * len(arguments))(*arguments)))


def routine(write: Callable[..., Value]) -> Callable[..., Routine]:
    """`write` takes the arguments as `Memory`, then any options. Each set of options is compiled once."""

    @wraps(write)
    def specialised(*options: Hashable) -> Routine:
        key = write, host(), options
        if key not in _compiled:
            with _compiling:
                if key not in _compiled:
                    _compiled[key] = Routine(_source(write, options))
        return _compiled[key]

    return specialised


def _source(write: Callable[..., Value], options: tuple[Any, ...]) -> str:
    function = ir.Function(ir.Module(), SIGNATURE, "routine")
    with writing(function) as (arguments,):
        result = write(Memory(arguments, I64), *options)
        builder.get().ret(result.to(I64).raw)
    return str(function.module)
