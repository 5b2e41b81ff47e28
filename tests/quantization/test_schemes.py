"""Each scheme against its own library, whole and box by box, in numpy and compiled."""

import numpy as np
import pytest
from support.quantized import CASES, assert_decodes_to, checkpoint, sample
from support.views import values_of, view

from tensorql.quantization import compiled
from tensorql.views.dequantize import looks_quantized


@pytest.mark.parametrize("case", CASES)
def test_a_layer_becomes_the_weight_that_its_library_decodes(case):
    parts, config, decoded = sample(case)
    source = checkpoint(parts, config)
    result = view(source, "dequantize")
    assert looks_quantized(source) and not looks_quantized(result)
    assert result.catalog.name.tolist() == ["fc.weight"] and not result.warnings
    assert result.catalog.column("storage")[0] == case.partition("/")[0]
    assert_decodes_to(values_of(result.tensor(0)), decoded)


@pytest.mark.parametrize("with_kernels", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_any_box_has_the_bits_of_the_whole(case, with_kernels, monkeypatch):
    tensor = view(checkpoint(*sample(case)[:2]), "dequantize").tensor(0)
    everything, rng = values_of(tensor), np.random.default_rng(0)
    monkeypatch.setattr(compiled, "is_worthwhile", lambda n_elements: with_kernels)
    assert values_of(tensor).tobytes() == everything.tobytes()
    for _ in range(12):
        box = tuple(slice(*sorted(rng.integers(0, size + 1, 2).tolist())) for size in tensor.shape)
        np.testing.assert_array_equal(tensor.read(box), everything[box], strict=True)
        start, stop = sorted(rng.integers(0, tensor.numel + 1, 2).tolist())
        np.testing.assert_array_equal(tensor.read_flat(start, stop), everything.reshape(-1)[start:stop])
    edges = [1, tensor.numel // 3, tensor.numel - 2]
    np.testing.assert_array_equal(np.concatenate([*tensor.read_pieces(edges)]), everything.reshape(-1)[1:-2])
