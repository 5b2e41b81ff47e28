"""A whole task can be one program, which reads local files and reduces them without returning to Python.

Each *step* reads a block's worth of each side into a buffer that stays in the CPU's cache, works out any
arithmetic views, and calls the kernels. Python takes over for a step in which any of that fails.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from tensorql.aggregations.batch import SideName
from tensorql.aggregations.kernels.call import KernelCall
from tensorql.core.boxes import BLOCK, batches
from tensorql.core.dtypes import Array, DType
from tensorql.core.errors import os_errors
from tensorql.core.task import check_cancelled
from tensorql.execution.scan.formulas import (
    ElementwiseOperation,
    Formula,
    Leaf,
    NeedsPython,
    formula_of,
    operate,
    type_of,
)
from tensorql.execution.scan.reduction import Reduction
from tensorql.io.block_reader import BlockReader, Blocks
from tensorql.io.local_file import LocalFile
from tensorql.jit import program
from tensorql.jit.arrays import LANES, ArrayPlace, place_of

_MOST_FILES = 16
_ALIGNMENT = 64


def reduce_files(reduction: Reduction, readers: Mapping[SideName, BlockReader], blocks: Blocks) -> bool:
    """Reduce the blocks, or return False with nothing reduced if the task is not one for a program."""
    with ExitStack() as open_files:
        built = _FileProgram(blocks, open_files)
        try:
            buffers = {side: built.fill_from(reader) for side, reader in readers.items()}
        except NeedsPython:
            return False
        n_fills = len(built.parts)
        places = {side: place_of(buffer) for side, buffer in buffers.items()}
        for _, kernel in reduction.kernels:
            built.parts.append((np.arange(len(built.bounds) - 1), kernel.calls(places, built.bounds)))
        for step, part in built.failures([kernel for _, kernel in reduction.kernels]):
            first, stop = built.bounds[step : step + 2].tolist()
            own = blocks.take(np.arange(first, stop))
            if part < n_fills:
                arrays = [next(reader.read(own, [0, stop - first], None)) for reader in readers.values()]
            else:
                arrays = [buffer[: own.count.sum()] for buffer in buffers.values()]
            reduction.add(reduction.layout.batch(first, stop, arrays), first, max(0, part + 1 - n_fills))
    return True


class _FileProgram:
    def __init__(self, blocks: Blocks, open_files: ExitStack) -> None:
        self.blocks = blocks
        self.bounds = np.array(batches(blocks.count.tolist(), BLOCK))
        self.parts: list[tuple[Array, Array]] = []
        """`parts` holds rows of the program, with the step of each. Within a step, the parts run in order."""
        self._step = np.repeat(np.arange(len(self.bounds) - 1), np.diff(self.bounds))
        begins = np.cumsum(blocks.count) - blocks.count
        self._within = begins - begins[self.bounds[self._step]]
        self._open_files = open_files
        self._descriptors = dict[LocalFile, int]()
        self._buffers: list[Array] = []

    def failures(self, kernels: Sequence[KernelCall]) -> Iterator[tuple[int, int]]:
        """Run the program, whose last parts call `kernels`.

        Yield each step that fails, with the part that did, and skip the rest of that step.
        """
        steps = np.concatenate([own for own, _ in self.parts])
        order = np.argsort(steps, kind="stable")
        rows = np.concatenate([rows for _, rows in self.parts])[order]
        steps = steps[order]
        parts = np.repeat(np.arange(len(self.parts)), [len(own) for own, _ in self.parts])[order]
        at = 0
        while (at := program.run(rows, at)) < len(rows):
            check_cancelled()
            yield int(steps[at]), int(parts[at])
            for part, kernel in enumerate(kernels, len(self.parts) - len(kernels)):
                rows[parts == part, 0] = kernel.routine.address  # It may now have its form for NaN and inf.
            at = int(np.searchsorted(steps, steps[at], "right"))

    def fill_from(self, reader: BlockReader) -> Array:
        """Return the buffer in which each step finds this side's values."""
        if not reader.tensors:
            descriptors = np.array([self._descriptor(blob) for blob in reader.blobs])
            return self._read(reader.dtype, descriptors[reader.blob], reader.offset)
        leaves: list[list[Leaf]] = [[] for _ in reader.tensors]
        formulas = {formula_of(tensor, tensor.numel, own) for tensor, own in zip(reader.tensors, leaves)}
        if len(formulas) > 1:
            raise NeedsPython
        return self._work_out(formulas.pop(), zip(*leaves))

    def _work_out(self, formula: Formula, leaves: Iterator[Sequence[Any]]) -> Array:
        """Return a buffer, or for a constant its value in each block.

        `leaves` gives each leaf in every span.
        """
        if formula is None:
            return np.array(next(leaves))[self.blocks.span]
        if not isinstance(formula, ElementwiseOperation):
            tensors = next(leaves)
            places = np.array([(self._descriptor(tensor.blob), tensor.offset) for tensor in tensors])
            return self._read(formula, *places.T)
        operands: list[ArrayPlace | Array] = []
        for operand in (formula.left, formula.right):
            values = self._work_out(operand, leaves)
            operands.append(values.view(np.int64) if operand is None else self._places(values))
        result = self._buffer(formula.dtype)
        called = operate(formula.dtype, formula.symbol, type_of(formula.left), type_of(formula.right))
        rows = program.calls(called, self.blocks.count, self._places(result), *operands)
        self.parts.append((self._step, rows))
        return result

    def _read(self, dtype: DType, descriptors: Array, offsets: Array) -> Array:
        """Add the reads, given a descriptor and an offset for each span.

        Neighbours in a file are read by one call.
        """
        blocks = self.blocks
        buffer = self._buffer(dtype)
        descriptors = descriptors[blocks.span]
        sizes = blocks.count * dtype.itemsize
        offsets = offsets[blocks.span] + blocks.position * dtype.itemsize
        apart = self._within == 0
        apart[1:] |= (descriptors[1:] != descriptors[:-1]) | (offsets[1:] != (offsets + sizes)[:-1])
        at = np.flatnonzero(apart)
        targets = place_of(buffer.view(np.uint8)).from_on(self._within[at] * dtype.itemsize)
        reads = program.reads(descriptors[at], offsets[at], np.add.reduceat(sizes, at), targets)
        self.parts.append((self._step[at], reads))
        return buffer

    def _buffer(self, dtype: DType) -> Array:
        size = (BLOCK + LANES) * dtype.itemsize
        raw = np.empty(size + _ALIGNMENT, np.uint8)
        self._buffers.append(raw[-raw.ctypes.data % _ALIGNMENT :][:size].view(dtype.storage))
        return self._buffers[-1]

    def _places(self, buffer: Array) -> ArrayPlace:
        """Return where each block lies in a buffer, during its step."""
        return place_of(buffer).from_on(self._within)

    def _descriptor(self, file: object) -> int:
        if not isinstance(file, LocalFile):
            raise NeedsPython
        if file not in self._descriptors:
            if len(self._descriptors) == _MOST_FILES:
                raise NeedsPython
            with os_errors(f"read '{file.path}'"):
                self._descriptors[file] = os.dup(file.descriptor())
            self._open_files.callback(os.close, self._descriptors[file])
            self._open_files.callback(file.descriptor)  # So that the task's end checks it for changes.
        return self._descriptors[file]
