"""Every scheme, in the order in which they are tried on a checkpoint that has no config."""

from __future__ import annotations

from tensorql.quantization.scaled import UnknownLayout
from tensorql.views.dequantize.bitsandbytes import BITSANDBYTES
from tensorql.views.dequantize.compressed_tensors import COMPRESSED_TENSORS
from tensorql.views.dequantize.floats import GPT_OSS
from tensorql.views.dequantize.fp8 import FP8
from tensorql.views.dequantize.gptq import AWQ, GPTQ
from tensorql.views.dequantize.layer import Decoded, Layer, Scheme
from tensorql.views.dequantize.mlx import MLX
from tensorql.views.dequantize.modelopt import MODELOPT
from tensorql.views.dequantize.torchao import TORCHAO

SCHEMES = (TORCHAO, BITSANDBYTES, MODELOPT, FP8, GPT_OSS, COMPRESSED_TENSORS, GPTQ, AWQ, MLX)


def _refuse(layer: Layer) -> Decoded:
    raise UnknownLayout(f"the quantisation method '{layer.config.method}' is not known")


UNKNOWN_SCHEME = Scheme(
    "unknown",
    (),
    {**dict.fromkeys(("qweight", "W_q", "codes", "weight._data"), "weight"), "_packed": "", "": ""},
    (),
    (),
    _refuse,
)
