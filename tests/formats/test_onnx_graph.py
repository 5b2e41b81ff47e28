"""An ONNX graph as plain values: a change to what it computes shows, and no other change does."""

import random

import numpy as np
import pytest

import tensorql as tql
from tensorql.formats.source import open_source

onnx = pytest.importorskip("onnx")
helper, from_array, Attribute = onnx.helper, onnx.numpy_helper.from_array, onnx.AttributeProto

TEXT = """
<ir_version: 10, opset_import: ["": 21, "local": 1, "ai.onnx.ml": 3]>
model (float[N,4] x, bool flag, seq(float[2]) others) => (float[N,4] y, string[N] label)
<float[4,4] w = {1,2,3,4,5,6,7,8,9,1,2,3,4,5,6,7}, int64 count = {2}>
{
    mask = Constant<value = float[4] {0, 0, -inf, 0}>()
    empty = Constant<value = int64[0] {}>()
    word = Constant<value_string = "cat">()
    h = Gemm<alpha = 0.5, transB = 1>(x, w)
    a, b = Split<axis = 1, num_outputs = 2>(h)
    joined = Concat<axis = -1>(b, a)
    masked = Add(joined, mask)
    picked = If(flag) <
        then_branch = one () => (float[N,4] out) { out = LeakyRelu<alpha = 0.1>(masked) },
        else_branch = other () => (float[N,4] out) { t = Transpose<perm = [0, 1]>(masked) out = Sub(t, x) }
    >
    looped = Loop(count, "", picked) <
        body = step (int64 i, bool go, float[N,4] state) => (bool again, float[N,4] next) {
            again = Identity(go)
            next = local.Scaled<factor = 3.0>(state, x)
        }
    >
    y = Gelu<approximate = "tanh">(looped)
    best = ArgMax<axis = 1, keepdims = 0>(y)
    label = ai.onnx.ml.LabelEncoder<keys_int64s = [0, 1], values_strings = ["no", "yes"]>(best)
}
<domain: "local", opset_import: ["": 21]>
Scaled <factor, slope: float = 0.25> (p, q) => (r) {
    k = Constant<value_float: float = @factor>()
    two = Constant<value_float = 2.0>()
    m = Mul(p, k)
    n = LeakyRelu<alpha: float = @slope>(q)
    d = Div(m, n)
    r = Pow(d, two)
}
"""


def written(naming):
    model = onnx.parser.parse_model(TEXT)
    for number, node in enumerate(nodes_of(model)):
        node.name = naming.format(number)
    onnx.checker.check_model(model)
    return model


def exported():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.GroupNorm(2, 4), nn.GELU(), nn.Linear(6, 6), nn.GLU())
    axes = {"x": {0: "batch"}}
    torch.onnx.export(
        model, torch.randn(3, 2, 8), "export.onnx", input_names=["x"], dynamic_axes=axes, dynamo=False
    )
    return onnx.load("export.onnx")


@pytest.fixture(
    params=["node{}", "", "same", "metadata", pytest.param(None, marks=pytest.mark.heavy, id="torch")]
)
def model(request):
    return exported() if request.param is None else written(request.param)


def bodies_of(model):
    pending = [model.graph, *model.functions]
    while pending:
        yield (body := pending.pop())
        pending += [item.g for node in body.node for item in node.attribute if item.HasField("g")]


def nodes_of(model):
    return [node for body in bodies_of(model) for node in body.node]


def copy_of(model):
    return onnx.ModelProto.FromString(model.SerializeToString())


def content(model, **options):
    """All that is read of it, but for provenance."""
    onnx.save(copy_of(model), "m.onnx", **options)
    snapshot = open_source("m.onnx")
    assert not snapshot.unread
    found = {name: value for name, value in snapshot.plain_values.items() if "metadata." not in name}
    for row, name in enumerate(snapshot.catalog.name):
        tensor = snapshot.tensor(row)
        found["tensor", name] = tensor.dtype.name, tensor.shape, tensor.read_flat(0, tensor.numel).tobytes()
    return found


def some_node(model, rng, condition=lambda node: True):
    return rng.choice([node for node in nodes_of(model) if condition(node)])


def change_operator(model, rng):
    setattr(some_node(model, rng), rng.choice(["op_type", "domain", "overload"]), "Other")


def rewire(model, rng):
    node = some_node(model, rng, lambda node: node.input)
    slot = rng.randrange(len(node.input))
    names = {name for other in nodes_of(model) for name in other.output}
    node.input[slot] = rng.choice(sorted((names | {""}) - {node.input[slot]}))


def swap_edges(model, rng):
    lists = [edges for node in nodes_of(model) for edges in (node.input, node.output)]
    lists += [edges for function in model.functions for edges in (function.input, function.output)]
    edges = rng.choice([edges for edges in lists if list(edges) != list(edges)[::-1]])
    edges.reverse()


def remove_node(model, rng):
    body = rng.choice(list(bodies_of(model)))
    del body.node[rng.randrange(len(body.node))]


def remove_attribute(model, rng):
    node = some_node(model, rng, lambda node: node.attribute)
    del node.attribute[rng.randrange(len(node.attribute))]


def add_attribute(model, rng):
    name = rng.choice(["op", "inputs", "outputs"])
    value, kind = rng.choice([(0, Attribute.INT), ("", Attribute.STRING), ([], Attribute.INTS)])
    some_node(model, rng).attribute.append(helper.make_attribute(name, value, attr_type=kind))


def change_attribute(model, rng):
    attributes = [item for node in nodes_of(model) for item in node.attribute]
    item = rng.choice(attributes + [item for f in model.functions for item in f.attribute_proto])
    if item.ref_attr_name:
        item.ref_attr_name += "2"
    elif item.type == Attribute.GRAPH:
        item.g.output[0].name = "x"
    elif item.type == Attribute.TENSOR:
        item.t.CopyFrom(from_array(np.append(onnx.numpy_helper.to_array(item.t), 1)))
    elif item.type == Attribute.FLOAT:
        item.f = np.nextafter(np.float32(item.f), np.float32(np.inf))
    else:
        value = helper.get_attribute_value(item)
        item.CopyFrom(helper.make_attribute(item.name, value + 1 if isinstance(value, int) else value * 2))


def change_interface(model, rng):
    declared = rng.choice([model.graph.input[0], *model.graph.output])
    tensor = declared.type.tensor_type
    match rng.randrange(4):
        case 0:
            declared.name += "2"
        case 1:
            tensor.elem_type = onnx.TensorProto.FLOAT16
        case 2:
            rng.choice(tensor.shape.dim).dim_value = 77
        case 3:
            tensor.shape.dim.add()


def change_opset(model, rng):
    rng.choice([*model.opset_import, *(o for f in model.functions for o in f.opset_import)]).version += 1


CHANGES = [change_operator, rewire, swap_edges, remove_node, change_interface, change_opset]
CHANGES += [remove_attribute, add_attribute, change_attribute]


@pytest.mark.filterwarnings("ignore")
def test_every_change_to_the_computation_shows(model):
    before = content(model)
    for change in CHANGES:
        for seed in range(12):
            change(changed := copy_of(model), random.Random(seed))
            assert content(changed) != before, (change.__name__, seed)


@pytest.mark.filterwarnings("ignore")
def test_no_other_change_shows(model):
    before = content(model)
    model = onnx.shape_inference.infer_shapes(model, data_prop=False)
    for declared, original in zip(model.graph.output, onnx.load("m.onnx").graph.output):
        declared.CopyFrom(original)
    model.producer_name = model.doc_string = model.graph.name = "other"
    helper.set_model_props(model, {"author": "someone"})
    model.opset_import.append(helper.make_opsetid("unused", 1))
    model.opset_import[0].domain = "ai.onnx"
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "renamed"
    rng = random.Random(0)
    for body in bodies_of(model):
        body.node.sort(key=lambda node: rng.random())
    for node in nodes_of(model):
        node.doc_string = "words"
        node.attribute.sort(key=lambda item: rng.random())
        node.input.append("")
    model.graph.initializer.sort(key=lambda tensor: rng.random())
    for tensor in model.graph.initializer:
        tensor.CopyFrom(from_array(onnx.numpy_helper.to_array(tensor), tensor.name))
    assert content(model) == before
    assert content(model, save_as_external_data=True, size_threshold=0, convert_attribute=True) == before


def test_packed_lists_and_omitted_zeros_read_the_same():
    """As a proto3 library writes them."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    schema = descriptor_pb2.FileDescriptorProto()
    onnx.ModelProto.DESCRIPTOR.file.CopyToProto(schema)
    schema.syntax = "proto3"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    proto3 = message_factory.GetMessageClass(pool.FindMessageTypeByName("onnx.ModelProto"))
    before = content(model := written("node{}"))
    rewritten = proto3.FromString(model.SerializeToString()).SerializeToString()
    assert len(rewritten) < model.ByteSize()
    with open("packed.onnx", "wb") as file:
        file.write(rewritten)
    assert open_source("packed.onnx").plain_values == {k: v for k, v in before.items() if isinstance(k, str)}


def test_the_names_of_the_values():
    expected = {
        "graph:inputs.0": "x: float32[?,4]",
        "graph:inputs.2": "others: sequence(float32[2])",
        "graph:outputs.1": "label: text[?]",
        "opset:ai.onnx": 21,
        "word": "cat",
        "h:op": "Gemm",
        "h:inputs": "x, w",
        "h.alpha": 0.5,
        "a:outputs": "a, b",
        "looped:inputs": 'count, "", picked',
        "looped.body:inputs": "i, go, state",
        "looped.body.next:op": "local.Scaled",
        "picked.else_branch.t.perm.1": 1,
        "label.values_strings.1": "yes",
        "functions.local.Scaled.n.alpha:reference": "slope",
        "functions.local.Scaled.defaults:slope": 0.25,
    }
    found = content(written(""))
    assert {name: found.get(name) for name in expected} == expected


def test_bytes_that_are_not_text_are_compared():
    def holding(blob):
        model = written("")
        model.graph.node[-1].attribute.append(helper.make_attribute("context", blob))
        return content(model)

    assert holding(b"\xff\x00") == holding(b"\xff\x00") != holding(b"\xfe\x00")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("strict", [False, True])
def test_a_sound_model_passes_against_itself_and_its_stored_form(model, strict):
    onnx.save(model, "a.onnx")
    db = tql.connect()
    db.execute(f"ingest 'a.onnx' as stored; set strict = {strict}")
    for other in ("'a.onnx'", "stored"):
        assert db.query(f"diff 'a.onnx' {other} expect rel_l2 <= 1e-6").passed


@pytest.mark.parametrize("naming", ["node{}", "metadata.{}", "/embed_tokens/logs/{}.version"])
def test_a_changed_operator_fails_a_default_gate(naming):
    onnx.save(model := written(naming), "a.onnx")
    model.graph.node[6].op_type = "Mul"
    onnx.save(model, "b.onnx")
    result = tql.diff("a.onnx", "b.onnx", expect="bitwise")
    assert not result.passed
    assert [row["name"].rpartition(":")[2] for row in result.rows] == ["op"]


@pytest.mark.parametrize("in_folders", [False, True])
def test_seeded_changes_fail_a_default_gate(tmp_path, in_folders):
    paths = [tmp_path / side / "model.onnx" for side in ("ref", "act")]
    for path in paths:
        path.parent.mkdir()
    sides = [path.parent if in_folders else path for path in paths]
    onnx.save(model := written(""), paths[0])
    for change in CHANGES:
        for seed in range(3):
            change(changed := copy_of(model), random.Random(seed))
            onnx.save(changed, paths[1])
            assert not tql.diff(*sides, expect="bitwise").passed, (change.__name__, seed)
