import numpy as np
import pytest

from tensorql.quantization.gguf import kernels as gguf_kernels

gguf = pytest.importorskip("gguf")


@pytest.mark.parametrize("name", gguf_kernels.KERNELS)
def test_a_kernel_gives_the_bits_of_the_library(name):
    """Random bytes, so that some scales are NaN, infinite or subnormal."""
    kind = gguf.GGMLQuantizationType[name]
    per_block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    data = np.random.default_rng(0).integers(256, size=300 * block_bytes, dtype=np.uint8)
    values = np.empty(300 * per_block, np.float32)
    gguf_kernels.decode_blocks(name, block_bytes, per_block)(300, data, values)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(data, kind)
    np.testing.assert_array_equal(values, expected)
    assert (np.signbit(values) == np.signbit(expected))[~np.isnan(values)].all()
