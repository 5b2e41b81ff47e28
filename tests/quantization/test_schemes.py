"""Each scheme against its own library, whole and box by box, in numpy and compiled."""

import numpy as np
import pytest
from support.quantized import CASES, assert_decodes_to, checkpoint, sample
from support.views import values_of, view

from tensorql.jit.policy import kernel_setting
from tensorql.quantization.schemes.gptq import word_readings
from tensorql.quantization.step import looks_quantized


@pytest.mark.parametrize("case", CASES)
def test_a_layer_becomes_the_weight_that_its_library_decodes(case):
    parts, config, decoded = sample(case)
    source = checkpoint(parts, config)
    result = view(source, "dequantize")
    assert looks_quantized(source) and not looks_quantized(result)
    assert result.catalog.name.tolist() == ["fc.weight"] and not result.warnings
    assert result.catalog.column("storage")[0] == case.partition("/")[0]
    assert_decodes_to(values_of(result.tensor(0)), decoded)


@pytest.mark.parametrize("kernel", ["numpy", "compiled"])
@pytest.mark.parametrize("case", CASES)
def test_any_box_has_the_bits_of_the_whole(case, kernel):
    tensor = view(checkpoint(*sample(case)[:2]), "dequantize").tensor(0)
    everything, rng = values_of(tensor), np.random.default_rng(0)
    with kernel_setting(kernel):
        assert values_of(tensor).tobytes() == everything.tobytes()
        for _ in range(12):
            box = tuple(slice(*sorted(rng.integers(0, size + 1, 2).tolist())) for size in tensor.shape)
            np.testing.assert_array_equal(tensor.read(box), everything[box], strict=True)
            start, stop = sorted(rng.integers(0, tensor.numel + 1, 2).tolist())
            np.testing.assert_array_equal(tensor.read_flat(start, stop), everything.reshape(-1)[start:stop])
        edges = [1, tensor.numel // 3, tensor.numel - 2]
        np.testing.assert_array_equal(
            np.concatenate([*tensor.read_pieces(edges)]), everything.reshape(-1)[1:-2]
        )


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.startswith(("gptq", "awq")) and "shuffled" not in case]
)
def test_without_a_config_the_scheme_is_among_the_readings(case):
    parts, _, decoded = sample(case)
    source = checkpoint(parts, {})
    names = "fc.qweight", "fc.scales", "fc.qzeros"
    expressions = dict(word_readings(*(parts[name].shape for name in names)))
    expression = expressions[case.partition("/")[0]].format("x", *(f"tensor('{name}')" for name in names[1:]))
    result = view(source, f"map 'fc.qweight' to {expression}")
    row = result.catalog.name.tolist().index("fc.qweight")
    assert_decodes_to(values_of(result.tensor(row)), decoded)
