import numpy as np
import pytest
from support.formats import assert_reads_as, column, read_all, small_model, write_gguf

from tensorql import TensorQLError
from tensorql.formats.source import open_source

gguf = pytest.importorskip("gguf")
QUANTIZED = [kind for kind, (per_block, _) in gguf.GGML_QUANT_SIZES.items() if per_block > 1]


def write_blocks(path, kind, data, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_custom_alignment(64)
    writer.add_array("nested", [[1, 2], ["a"]])
    writer.add_tensor("w", data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("kind", QUANTIZED, ids=lambda kind: kind.name)
def test_every_quantised_type_matches_the_library_or_is_unchecked(tmp_path, kind):
    data = np.random.default_rng(0).integers(0, 120, (3, 5, 9 * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    path = write_blocks(tmp_path / "x.gguf", kind, data)
    assert column(path, "storage") == {"w": kind.name}
    try:
        with np.errstate(all="ignore"):
            expected = gguf.quants.dequantize(data, kind)
    except NotImplementedError:
        assert read_all(path) == {"w": f"the gguf library cannot dequantise {kind.name}"}
    else:
        assert_reads_as(path, {"w": expected})


def test_a_type_from_the_future_spoils_only_its_tensor(tmp_path):
    path = write_gguf(tmp_path, {"a": np.ones(7, np.float32), "b": np.ones(1, np.float32)})
    described = b"a\1\0\0\0\7" + bytes(7)
    path.write_bytes(path.read_bytes().replace(described + b"\0", described + b"\xfe"))
    assert read_all(path) == {"a": "the gguf library does not know its type, 254", "b": [1]}


def test_any_part_or_the_folder_opens_a_split_model_and_a_lost_part_is_an_error(tmp_path):
    write_gguf(tmp_path, small_model(), split_max_tensors=1)
    parts = sorted(tmp_path.iterdir())
    for path in (tmp_path, *parts):
        assert_reads_as(path, small_model())
    parts[1].unlink()
    with pytest.raises(TensorQLError, match="1 of its 3 parts cannot be found: 'x-00002-of-00003.gguf'"):
        open_source(parts[0])


def test_big_endian_is_refused_by_name(tmp_path):
    with pytest.raises(TensorQLError, match="big-endian GGUF"):
        open_source(write_gguf(tmp_path, small_model(), endianess=gguf.GGUFEndian.BIG))
