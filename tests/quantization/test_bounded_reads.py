"""Reading a box of a weight of 2^32 elements takes memory in proportion to the box, in every scheme."""

import json
import tracemalloc

import numpy as np
import pytest
from support.quantized import checkpoint, sample
from support.views import Counting, view

from tensorql.core.boxes import SLAB, tile_at, tile_shape
from tensorql.core.dtypes import dtype_named
from tensorql.jit.policy import kernel_setting
from tensorql.quantization.schemes.registry import SCHEMES

N = 1 << 16
STATE = {"shape": [N, N], "blocksize": 64, "nested_blocksize": 256, "nested_offset": 0.5}
LAYERS = {
    "gptq_v2 int4/shuffled": {
        "qweight": ("int32", N // 8, N),
        "qzeros": ("int32", N // 32, N // 8),
        "scales": ("f16", N // 32, N),
        "g_idx": np.random.default_rng(0).permutation(N) // 32,
    },
    "awq int4/gemm": {
        "qweight": ("int32", N, N // 8),
        "qzeros": ("int32", N // 32, N // 8),
        "scales": ("f16", N // 32, N),
    },
    "compressed-tensors int3/asymmetric groups": {
        "weight_packed": ("int32", N, 3 * N // 32),
        "weight_scale": ("bf16", N, N // 16),
        "weight_zero_point": ("int32", 3 * N // 32, N // 16),
        "weight_shape": np.array([N, N]),
    },
    "bitsandbytes nf4/double": {
        "weight": ("u8", N * N // 2, 1),
        "weight.absmax": ("u8", N * N // 64),
        "weight.nested_absmax": ("f32", N * N // 64 // 256),
        "weight.quant_state.bitsandbytes__nf4": np.frombuffer(json.dumps(STATE).encode(), np.uint8),
    },
    "fp8/blocks": {"weight": ("f8_e4m3", N, N), "weight_scale_inv": ("f32", N // 8, N // 32)},
    "mxfp4/experts": {"weight_blocks": ("u8", 1, N, N // 32, 16), "weight_scales": ("u8", 1, N, N // 32)},
    "modelopt nvfp4/groups": {"weight": ("u8", N, N // 2), "weight_scale": ("f8_e4m3", N, N // 16)},
    "mlx int6/groups": {
        "weight": ("u32", N, 6 * N // 32),
        "scales": ("f16", N, N // 32),
        "biases": ("f16", N, N // 32),
    },
    "torchao int4/packed": {
        "_weight_qdata": ("i8", N, N // 2),
        "_weight_scale": ("bf16", N // 32, N),
        "_weight_zero_point": ("bf16", N // 32, N),
    },
}


def test_every_scheme_is_covered():
    assert all(any(case.startswith(scheme.name) for case in LAYERS) for scheme in SCHEMES)


@pytest.mark.parametrize("case", LAYERS)
@kernel_setting("numpy")  # numpy has more temporaries.
def test_a_box_is_read_in_bounded_memory(case):
    (parts, config, _), reads = sample(case), []
    for name, part in LAYERS[case].items():
        parts[f"fc.{name}"] = Counting(dtype_named(part[0]), part[1:], reads) if type(part) is tuple else part
    tensor = view(checkpoint(parts, config), "dequantize").tensor(0)
    assert tensor.numel == N * N and not reads
    elements, last = SLAB // 32, len(tensor.shape) - 1
    for fast_axes in ([last], [last - 1, last]):
        tracemalloc.start()
        tensor.read(tile_at(tensor.shape, tile_shape(tensor.shape, elements, fast_axes), 1))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 64 * elements
        assert 0 < max(reads) <= 3 * elements
