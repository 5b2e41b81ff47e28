"""GGUF's blocks are decoded by compiled loops for the commonest types, and otherwise by the gguf library."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from tensorql.core.boxes import BLOCK, Shape
from tensorql.core.dtypes import Array, DType
from tensorql.core.errors import require
from tensorql.core.records import dataclass
from tensorql.core.tensor import FlatTensor
from tensorql.io.region import Region
from tensorql.jit.policy import CompilerError, is_worthwhile


def gguf_library() -> Any:
    return require("gguf", "formats", "reading a quantised GGUF file")


@dataclass(frozen=True)
class GgufBlocks(FlatTensor):
    """`GgufBlocks` are the blocks of a quantised GGUF tensor, which read as float32."""

    dtype: DType
    shape: Shape
    data: Region
    type_id: int

    def read_flat(self, start: int, stop: int) -> Array:
        return self.read_runs(np.array([start]), stop - start).reshape(-1)

    def read_runs(self, starts: Array, length: int) -> Array:
        if not length:
            return np.empty((len(starts), 0), np.float32)
        gguf = gguf_library()
        quantization = gguf.GGMLQuantizationType(self.type_id)
        per_block, block_bytes = gguf.GGML_QUANT_SIZES[quantization]
        n_blocks = -(-(int((starts % per_block).max()) + length) // per_block)
        firsts = np.minimum(starts // per_block, self.data.size // block_bytes - n_blocks)
        packed = np.empty((len(starts), n_blocks * block_bytes), np.uint8)
        self.data.blob.read_rows(self.data.offset + firsts * block_bytes, packed)
        blocks = packed.reshape(-1, block_bytes)
        values = np.empty((len(blocks), per_block), np.float32)
        _decode(blocks, quantization, values)
        rows = values.reshape(len(starts), -1)
        skips = (starts - firsts * per_block).tolist()
        if len(set(skips)) == 1:
            return rows[:, skips[0] : skips[0] + length]
        return np.stack([row[skip : skip + length] for row, skip in zip(rows, skips)])


def _decode(blocks: Array, quantization: Any, values: Array) -> None:
    if is_worthwhile(values.size):
        with suppress(CompilerError):
            from tensorql.quantization.gguf.kernels import KERNELS, decode_blocks  # It loads LLVM.

            if quantization.name in KERNELS:
                kernel = decode_blocks(quantization.name, blocks.shape[1], values.shape[1])
                kernel(len(blocks), blocks, values)
                return
    step = BLOCK // values.shape[1]  # The library's temporaries then stay in the processor's cache.
    with np.errstate(all="ignore"):
        for at in range(0, len(blocks), step):
            decoded = gguf_library().quants.dequantize(blocks[at : at + step].reshape(1, -1), quantization)
            values[at : at + step] = decoded.reshape(-1, values.shape[1])
