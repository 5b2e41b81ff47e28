import numpy as np
import pytest
from support.formats import SUB_BYTE, TORCH, assert_reads_as, column, random_array, read_all, write_onnx

from tensorql import TensorQLError, diff
from tensorql.formats.source import open_source

onnx = pytest.importorskip("onnx")
helper, from_array = onnx.helper, onnx.numpy_helper.from_array
ONES = np.ones((2, 2), np.float32)


@pytest.mark.parametrize("dtype", TORCH + SUB_BYTE)
def test_values_in_typed_fields_match_the_library(tmp_path, dtype):
    array = np.abs(random_array(dtype, (3, 5))) if dtype == "float8_e8m0fnu" else random_array(dtype, (3, 5))
    tensor = helper.make_tensor(
        "w", helper.np_dtype_to_tensor_dtype(array.dtype), array.shape, array.reshape(-1)
    )
    assert not tensor.raw_data
    assert_reads_as(write_onnx(tmp_path, {"w": tensor}), {"w": onnx.numpy_helper.to_array(tensor)})


def test_a_long_list_of_integers(tmp_path):
    array = np.random.default_rng(0).integers(-(1 << 63), 1 << 63, 100_000) >> np.arange(100_000) % 64
    tensor = helper.make_tensor("w", onnx.TensorProto.INT64, array.shape, array.tolist())
    assert_reads_as(write_onnx(tmp_path, {"w": tensor}), {"w": array})


def test_a_weight_knows_its_first_consumer(tmp_path):
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["y"], "/fc/MatMul"),
        helper.make_node("Add", ["b", "w"], ["z"]),
    ]
    path = write_onnx(tmp_path, {"w": ONES, "b": ONES, "unused": ONES}, nodes)
    assert column(path, "node") == {"w": "/fc/MatMul", "b": "z", "unused": None}
    assert column(path, "op") == {"w": "MatMul", "b": "Add", "unused": None}
    assert column(path, "slot") == {"w": 1, "b": 0, "unused": -1}


def test_constants_are_tensors(tmp_path):
    forms = {
        "value": from_array(ONES),
        "value_float": 0.5,
        "value_floats": [1.0, 2.0],
        "value_int": -3,
        "value_ints": [4, -5],
    }
    nodes = [helper.make_node("Constant", [], [form], **{form: value}) for form, value in forms.items()]
    path = write_onnx(tmp_path, {}, nodes)
    expected = {
        form: np.array(value, "f4" if "float" in form else "i8") for form, value in list(forms.items())[1:]
    }
    assert_reads_as(path, {"value": ONES, **expected})
    assert column(path, "kind") == dict.fromkeys(forms, "constant")
    assert not open_source(path).warnings and not open_source(path).unread


def test_tensors_in_attributes_and_in_functions(tmp_path):
    held = from_array(ONES)
    constant = helper.make_node("Constant", [], ["c"], value=held)
    nodes = [
        helper.make_node("ConstantOfShape", ["s"], ["a"], "fill", value=held),
        helper.make_node("Mine", [], ["b"], "many", domain="mine", tables=[held, held]),
        helper.make_node("Loop", [], ["d"], "loop", body=helper.make_graph([constant], "body", [], [])),
    ]
    model = onnx.load(path := write_onnx(tmp_path, {}, nodes))
    default = [helper.make_attribute("table", held)]
    model.functions.append(helper.make_function("mine", "F", [], ["c"], [constant], [], [], default))
    onnx.save(model, path)
    names = ["fill.value", "many.tables.0", "many.tables.1", "c"]
    names += ["functions.mine.F.c", "functions.mine.F.defaults:table"]
    assert_reads_as(path, dict.fromkeys(names, ONES))
    assert not open_source(path).unread


def test_a_list_too_long_for_plain_values_is_a_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr("tensorql.formats.onnx.model.MAX_DOCUMENT_BYTES", 8)
    node = helper.make_node("Scaler", ["x"], ["y"], "scaler", scale=[1.0, 2.0, 3.0])
    assert_reads_as(write_onnx(tmp_path, {}, [node]), {"scaler.scale": np.array([1, 2, 3], np.float32)})


def test_subgraphs_sparse_tensors_and_text_are_not_dropped(tmp_path):
    branches = {
        f"{side}_branch": helper.make_graph(
            [], side, [], [], [from_array(ONES * at, "w"), from_array(ONES, side)]
        )
        for at, side in enumerate(["then", "else"])
    }
    path = write_onnx(
        tmp_path, {"text": np.array(["a"], object)}, [helper.make_node("If", ["c"], ["y"], "if", **branches)]
    )
    model = onnx.load(path)
    sparse = helper.make_sparse_tensor(from_array(ONES[0], "sparse"), from_array(np.array([0, 3])), [9])
    model.graph.sparse_initializer.append(sparse)
    onnx.save(model, path)
    read = read_all(path)
    sparse_parts = {"sparse.values": [1, 1], "sparse.indices": [0, 3]}
    assert set(read) == {"if.then_branch.w", "if.else_branch.w", "then", "else", *sparse_parts}
    assert (read["if.then_branch.w"].sum(), read["if.else_branch.w"].sum()) == (0, 4)
    assert {name: read[name].tolist() for name in sparse_parts} == sparse_parts
    values = open_source(path).plain_values
    assert (values["text.0"], values["sparse:shape"]) == ("a", "[9]")


@pytest.mark.parametrize(
    ("location", "message"),
    [("../w.bin", "leaves the folder"), ("{}", "leaves the folder"), ("w.bin", "w.bin")],
)
def test_external_data_must_be_in_the_models_folder(tmp_path, location, message):
    (tmp_path / "w.bin").write_bytes(ONES.tobytes())
    (tmp_path / "model").mkdir()
    tensor = onnx.TensorProto(name="w", dims=[2, 2], data_type=1, data_location=1)
    tensor.external_data.add(key="location", value=location.format(tmp_path / "w.bin"))
    with pytest.raises(TensorQLError, match=message):
        open_source(write_onnx(tmp_path / "model", {"w": tensor}))


def test_a_folder_of_test_data(tmp_path):
    large = random_array("float32", (50, 60))
    onnx.save_tensor(from_array(large), tmp_path / "input_0.pb")
    onnx.save_tensor(from_array(np.array(3), "y"), tmp_path / "output_0.pb")
    assert_reads_as(tmp_path, {"input_0": large, "y": np.array(3)})
    (tmp_path / "input_1.pb").write_bytes(onnx.numpy_helper.from_list([ONES], "list").SerializeToString())
    with pytest.raises(TensorQLError, match="input_1.pb"):
        open_source(tmp_path)


def with_constants(path, weight_name, **constants):
    tensors = {name: onnx.numpy_helper.from_array(value) for name, value in constants.items()}
    nodes = [onnx.helper.make_node("Constant", [], [name], value=tensor) for name, tensor in tensors.items()]
    weight = onnx.numpy_helper.from_array(np.ones(2), weight_name)
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph(nodes, "graph", [], [], [weight])), path)
    return path


def test_another_format_does_not_lack_the_constants_of_a_graph():
    source = {"w": np.ones(2)}
    of_the_graph = {"shape": np.array([1, -1]), "epsilon": np.array(1e-5), "fill": np.array(-np.inf)}
    assert diff(source, with_constants("a.onnx", "w", **of_the_graph), expect="bitwise").passed
    with_constants("b.onnx", "w", **of_the_graph, table=np.ones(3), broken=np.array(np.nan))
    for sides in ((source, "b.onnx"), ("b.onnx", source)):
        assert {row["name"] for row in diff(*sides, expect="bitwise")} == {"table", "broken"}


def test_the_graphs_of_a_folder_may_name_their_constants_alike(tmp_path):
    with_constants("encoder.onnx", "u", c=np.array(1)), with_constants("decoder.onnx", "v", c=np.array(2))
    assert sorted(read_all(tmp_path)) == ["decoder.onnx/c", "encoder.onnx/c", "u", "v"]
