import warnings

import numpy as np
import pytest

import tensorql as tql

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
X = np.random.default_rng(0).standard_normal((3, 8)).astype(np.float32)


def saved(path, signature, body, weights=(), **options):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {signature} {{ {body} }}')
    for name, value in dict(weights).items():
        is_array = isinstance(value, np.ndarray)
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name) if is_array else value)
    onnx.save(model, path, **options)
    return path


def two_layers(path, activation="Relu", last="Add", **options):
    rng = np.random.default_rng(1)
    weights = {name: rng.standard_normal((8, 8)).astype(np.float32) for name in "wv"}
    body = f"a = MatMul(x, w) b = {activation}(a) c = MatMul(b, v) output = {last}(c, x)"
    return saved(path, "(float[n, 8] x) => (float[n, 8] output)", body, weights, **options)


def oracle(path, **feeds):
    return onnxruntime.InferenceSession(path).run(None, feeds)


def test_each_node_is_recorded_with_what_feeds_it():
    db, path = tql.connect(), two_layers("m.onnx", save_as_external_data=True, size_threshold=0)
    returned = db.capture_onnx(path, "run", {"x": X.astype(np.float64)})
    assert [tuple(row.values()) for row in db.query("list run select name, op, inputs").rows] == [
        ("input:x", None, []),
        ("a", "MatMul", ["input:x"]),
        ("b", "Relu", ["a"]),
        ("c", "MatMul", ["b"]),
        ("node:output", "Add", ["c", "input:x"]),
        ("output", None, ["node:output"]),
    ]
    np.testing.assert_allclose(returned["output"], oracle(path, x=X)[0], atol=1e-5)
    np.testing.assert_array_equal(db["run"]["output"], returned["output"])


def test_replay_shows_each_fault_alone():
    db = tql.connect()
    db.capture_onnx(two_layers("ref.onnx"), "ref", X)
    db.capture_onnx(two_layers("act.onnx", "Tanh", "Sub"), "act", X, replay="ref")
    assert [row["name"] for row in db.query("diff ref act having max_abs > 0").rows] == ["b", "node:output"]
    assert tql.locate("ref.onnx", "act.onnx", X).summary["origins"] == ["b", "node:output"]
    assert tql.locate("ref.onnx", onnx.load("ref.onnx"), X).summary["verdict"] == "equal"


def test_subgraphs_sequences_and_packed_weights_run():
    body = """
        one = Constant<value = float {1.0}>()
        h = Add(x, one)
        picked = If(flag) <
            then_branch = yes () => (float[3, 8] t) { t = Mul(h, x) },
            else_branch = no () => (float[3, 8] e) { e = Neg(h) }>
        parts = SplitToSequence(picked)
        joined = ConcatFromSequence<axis = 0>(parts)
        bias = DequantizeLinear(codes, one)
        y = Add(joined, bias)
    """
    codes = onnx.helper.make_tensor("codes", onnx.TensorProto.INT4, [8], range(-4, 4))
    path = saved("m.onnx", "(float[3, 8] x, bool flag) => (float[3, 8] y)", body, {"codes": codes})
    db = tql.connect()
    with pytest.warns(UserWarning, match="not tensors: 'parts'"):
        returned = db.capture_onnx(path, "run", (X, True))
    np.testing.assert_allclose(returned["y"], (X + 1) * X + np.arange(-4, 4), atol=1e-6)
    inputs = {row["name"]: row["inputs"] for row in db.query("list run select name, inputs").rows}
    assert set(inputs["picked"]) == {"input:flag", "h", "input:x"} and inputs["joined"] == ["picked"]


def test_only_what_feeds_a_tensor_explains_its_error():
    """Each int8 table is an origin, although the second comes after the first and errs less."""
    rng, signature = np.random.default_rng(2), "(int64[n] ids) => (float[n, 8] y)"
    tables = {name: rng.standard_normal((16, 8)).astype(np.float32) for name in ("words", "places")}
    tables["words"][0, 0] = 40
    body = "word = Gather(words, ids) place = Gather(places, ids) y = Add(word, place)"
    quantized, decoded = {}, ""
    for name, table in tables.items():
        scale = np.asarray(np.abs(table).max() / 127)
        quantized |= {f"{name}_q": np.round(table / scale).astype(np.int8), f"{name}_s": scale}
        decoded += f"{name} = DequantizeLinear({name}_q, {name}_s) "
    db = tql.connect()
    db.capture_onnx(saved("f.onnx", signature, body, tables), "float32", np.arange(1, 9))
    db.capture_onnx(saved("q.onnx", signature, decoded + body, quantized), "int8", np.arange(1, 9))
    statement = "diff float32 int8 where name in ('word', 'place') with precision = 'float32'"
    result = db.query(f"{statement} select name, rel_l2, born")
    word, place = result.rows
    assert word["rel_l2"] > 5 * place["rel_l2"] and word["born"] and place["born"]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "needs a value for 'x'"),
        ({"x": X, "z": X}, "no input named 'z'"),
        ((X, X), "too many"),
        (X[0], r"is \[n, 8\], not \[8\]"),
    ],
)
def test_wrong_inputs_are_named_and_nothing_is_stored(inputs, message):
    db = tql.connect()
    with pytest.raises(tql.TensorQLError, match=message):
        db.capture_onnx(two_layers("m.onnx"), "run", inputs)
    assert "run" not in db


def test_bad_models_are_named(tmp_path):
    db = tql.connect()
    (tmp_path / "text.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "empty.onnx").touch()
    two_layers("lost.onnx", save_as_external_data=True, size_threshold=0, location="lost.data")
    (tmp_path / "lost.data").unlink()
    for path, message in [
        ("absent.onnx", "cannot read 'absent.onnx'"),
        ("text.onnx", "not an ONNX model"),
        ("empty.onnx", "not an ONNX model"),
        ("lost.onnx", "external data of 'w'"),
        (two_layers("odd.onnx", "NoSuchOp"), "cannot run the NoSuchOp node 'b'"),
        (saved("ids.onnx", "(int64[3, 8] x) => (int64[3, 8] y)", "y = Neg(x)"), "cannot hold these values"),
    ]:
        with pytest.raises(tql.TensorQLError, match=message):
            db.capture_onnx(path, "run", X)


@pytest.mark.heavy
@pytest.mark.models
def test_minilm_against_its_export():
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    from huggingface_hub import hf_hub_download
    from support.onnx_exports import altered, node_named, set_operand

    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    export = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = torch.randint(1000, 9000, (2, 12), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(12) < torch.tensor([[12], [8]])).long()
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": torch.zeros_like(ids)}
    assert tql.locate(model, export, kwargs=inputs).summary["origins"] == ["output:pooler_output"]
    call = {"kwargs": inputs, "exclude": "output:pooler_output"}
    result = tql.locate(model, export, **call)
    assert result.summary["verdict"] == "rounding" and result.summary["paired"] > 80

    def change(graph):
        set_operand(graph, node_named(graph, "layer.3/intermediate/intermediate_act_fn/Div"), 1, 1.4)

    (row,) = tql.locate(model, altered(export, "altered.onnx", change), **call).rows
    assert row["name"] == "encoder.layer.3.intermediate.intermediate_act_fn"
    assert "layer.3/intermediate/intermediate_act_fn/" in row["port_name"]


@pytest.mark.parametrize(
    "body",
    [
        "a = RandomNormalLike<seed=3.0>(x) b = RandomNormalLike<seed=3.0>(x) y = Div(a, b)",
        "none = SequenceEmpty<dtype=6>() i = Cast<to=6>(x) one = SequenceInsert(none, i) "
        "all = ConcatFromSequence<axis=0>(one) y = Cast<to=1>(all)",
        "maybe = Optional<type=float[1,8]>() has = OptionalHasElement(maybe) y = Where(has, x, x)",
    ],
)
def test_one_node_at_a_time_gives_what_a_whole_session_does(body):
    import onnx
    import onnxruntime

    header = '<ir_version: 9, opset_import: ["": 20]> g (float[1,8] x) => (float[1,8] y)'
    model = onnx.parser.parse_model(f"{header} {{ {body} }}")
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": X[:1]})
    with warnings.catch_warnings(action="ignore"):
        np.testing.assert_array_equal(tql.connect().capture_onnx(model, "run", X[:1])["y"], expected)


def test_external_data_behind_the_links_of_a_cache(tmp_path):
    import onnx

    weight = np.arange(64, dtype=np.float32).reshape(8, 8)
    model = onnx.load(
        saved("m.onnx", "(float[n, 8] x) => (float[n, 8] y)", "y = MatMul(x, w)", {"w": weight})
    )
    for folder in ("blobs", "snapshot"):
        (tmp_path / folder).mkdir()
    onnx.save(model, tmp_path / "blobs/m.onnx", save_as_external_data=True, location="data", size_threshold=0)
    for name in ("m.onnx", "data"):
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{name}")
    found = tql.connect().capture_onnx(tmp_path / "snapshot/m.onnx", "run", X)
    np.testing.assert_allclose(found["y"], X @ weight, rtol=1e-4, atol=1e-4)
