"""ONNX Runtime names the codes that it makes after the weight that they stand for."""

from __future__ import annotations

import re

from tensorql.core.records import dataclass

_ENDING = re.compile(
    r"(?:(?P<transposed>_Transposed(?:_\d+)?)(?:_quantized)?|_quantized|(?P<qdq>_DQ)?_Q\d(?:G-?\d+)?|_Bnb4)\Z"
)


@dataclass(frozen=True)
class Original:
    """A `Original` holds what the name of some codes tells of the weight that they were made from."""

    name: str
    transposed: bool
    """`transposed` says that it transposed the weight of a Gemm, to make that a MatMul."""
    weight_only_qdq: bool
    """`weight_only_qdq` says that the weight fed a MatMul directly, so a Transpose is the quantiser's."""


def original_of(codes_name: str) -> Original:
    ending = _ENDING.search(codes_name, 1)
    if ending is None:
        return Original(codes_name, transposed=False, weight_only_qdq=False)
    return Original(codes_name[: ending.start()], bool(ending["transposed"]), bool(ending["qdq"]))
