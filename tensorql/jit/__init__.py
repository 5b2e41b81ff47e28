"""Loops are written in a small language, and compiled to machine code when first used.

A *routine* is a Python function that runs once, on symbolic values, and so writes LLVM instructions. That
takes some hundredths of a second, so nothing is cached on disk. Only `policy` and `arrays` can be imported
without loading LLVM.
"""
