"""gpt-oss keeps its experts in MXFP4, as blocks of 32 codes with a power of two for each."""

from __future__ import annotations

from tensorql.quantization.scaled import UnknownLayout, scaled
from tensorql.quantization.schemes.floats import E8M0, MX_BLOCK, along_rows, as_scales, float4_codes
from tensorql.quantization.schemes.layer import Decoded, Layer, Scheme
from tensorql.quantization.schemes.settings import HARMLESS, Settings
from tensorql.views.operations.permute import transposed
from tensorql.views.operations.reshape import reshaped


def _decode(layer: Layer) -> Decoded:
    blocks = layer.part("{weight}_blocks", "uint8", ndim=4)
    if blocks.shape[-1] != MX_BLOCK // 2:
        raise UnknownLayout(f"its blocks are {blocks.shape[-1]} bytes, a layout that is not known")
    codes = float4_codes(reshaped(blocks, (*blocks.shape[:2], blocks.shape[2] * blocks.shape[3])))
    scales = as_scales(layer.part("{weight}_scales", "uint8", E8M0.name))
    return transposed(scaled(codes, along_rows(codes, MX_BLOCK), scales)), "mxfp4"


GPT_OSS = Scheme(
    "mxfp4", ("mxfp4",), {"_blocks": ""}, ("{weight}_scales",), (), _decode, Settings(harmless=HARMLESS)
)
