"""llama.cpp multiplies an NVFP4 weight by the tensor `NAME.scale` as it runs."""

import numpy as np
import pytest
from support.views import arrays_of, view

import tensorql as tql
from tensorql.formats.source import open_source

gguf = pytest.importorskip("gguf")
NVFP4 = getattr(gguf.GGMLQuantizationType, "NVFP4", None)
pytestmark = pytest.mark.skipif(NVFP4 is None, reason="this release of gguf has no NVFP4")


def write(blocks, quantization, others, **options):
    """Returns the weight without its global scale."""
    writer = gguf.GGUFWriter("m.gguf", "llama", **options)
    writer.add_tensor("up.weight", blocks, raw_dtype=quantization)
    for name, values in others.items():
        writer.add_tensor(name, np.float32(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return gguf.quants.dequantize(blocks, quantization)


def nvfp4(*leading):
    blocks = np.random.default_rng(0).integers(0, 256, (*leading, 36), np.uint8)
    blocks[..., :4] &= 0x77
    return blocks


@pytest.mark.parametrize(("leading", "scale"), [((4,), [1e-4]), ((3, 3), [1e-4, 2e-3, 5.0]), ((3, 2), [7.0])])
def test_the_global_scale_is_part_of_the_weight(leading, scale):
    unscaled = write(nvfp4(*leading), NVFP4, {"up.scale": scale})
    base = {"up.weight": unscaled * np.float32(scale).reshape(-1, *[1] * len(leading))}
    db = tql.connect()
    db.execute("ingest 'm.gguf' as stored")
    for source in ("'m.gguf'", "('m.gguf' | dequantize)", "stored", "(stored | dequantize)"):
        assert db.query(f"diff $base {source} expect max_abs = 0", base=base).passed
    assert db.query("list 'm.gguf' select storage").rows == [{"storage": "NVFP4"}]


def test_the_scale_may_be_in_another_part():
    unscaled = write(nvfp4(4), NVFP4, {"up.scale": [0.25]}, split_max_tensors=1)
    np.testing.assert_array_equal(arrays_of(open_source("m-00001-of-00002.gguf"))["up.weight"], unscaled / 4)


def test_a_scale_that_does_not_fit_leaves_the_weight_unchecked():
    write(nvfp4(4), NVFP4, {"up.scale": [1, 2, 3]})
    catalog = open_source("m.gguf").catalog
    assert dict(zip(catalog.name, catalog.readable)) == {"up.weight": False, "up.scale": True}


def test_a_scale_that_is_nan_shows_in_the_weight():
    write(nvfp4(4), NVFP4, {"up.scale": [np.nan]})
    assert np.isnan(arrays_of(open_source("m.gguf"))["up.weight"]).all()


def test_beside_another_type_a_scale_is_a_parameter():
    q8 = gguf.GGMLQuantizationType.Q8_0
    weight = write(gguf.quants.quantize(np.ones((2, 4, 32), np.float32), q8), q8, {"up.scale": [2, 3]})
    found = arrays_of(view(open_source("m.gguf"), "dequantize"))
    np.testing.assert_array_equal(found["up.weight"], weight)
    assert found["up.scale"].tolist() == [2, 3]


def test_the_scale_of_an_input_has_its_kind():
    write(nvfp4(4), NVFP4, {"up.input_scale": [0.5]})
    catalog = open_source("m.gguf").catalog
    assert dict(zip(catalog.name, catalog.column("kind")))["up.input_scale"] == "activation_scale"
