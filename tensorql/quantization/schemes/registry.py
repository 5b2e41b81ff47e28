"""The schemes are listed in the order in which they are tried on a checkpoint that has no config."""

from __future__ import annotations

from tensorql.quantization.scaled import UnknownLayout
from tensorql.quantization.schemes.bitsandbytes import BITSANDBYTES
from tensorql.quantization.schemes.compressed_tensors import COMPRESSED_TENSORS
from tensorql.quantization.schemes.fp8 import FP8
from tensorql.quantization.schemes.gpt_oss import GPT_OSS
from tensorql.quantization.schemes.gptq import AWQ, GPTQ
from tensorql.quantization.schemes.layer import Decoded, Layer, Scheme
from tensorql.quantization.schemes.mlx import MLX
from tensorql.quantization.schemes.modelopt import MODELOPT
from tensorql.quantization.schemes.torchao import TORCHAO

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
