"""Loops that are compiled to machine code when first used. Importing a module of this package loads LLVM.

A *routine* is a Python function that runs once, on symbolic `values`, and so writes LLVM instructions. That
takes some hundredths of a second, so nothing is cached on disk. A `program` is a list of calls of routines.
"""
