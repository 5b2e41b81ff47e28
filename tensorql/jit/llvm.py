"""LLVM is loaded here and nowhere else, so that failing to load it is a `CompilerError`."""

from __future__ import annotations

from tensorql.jit.policy import using_compiler

with using_compiler():
    from llvmlite import binding, ir

__all__ = ["binding", "ir"]
