"""Checks an ONNX export against the weights that it came from. Needs the 'formats' extra.

    python examples/onnx_against_source.py [MODEL.safetensors MODEL.onnx]

Exporters transpose each linear layer's weight and name it like onnx::MatMul_787. With no arguments this
builds such a file, in which one bias was also never loaded, so it exits 1.
"""

import sys
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnx import helper, numpy_helper
from safetensors.numpy import save_file

import tensorql as tql

# The graph's constants, such as the shapes for its Reshape nodes, are code in the source and not tensors.
WEIGHTS = "where kind is null or kind != 'constant'"


def make_models(folder):
    rng = np.random.default_rng(0)
    weights, initializers, nodes = {}, [], []
    for n in range(4):
        weight = weights[f"layers.{n}.weight"] = rng.standard_normal((32, 32), np.float32)
        bias = weights[f"layers.{n}.bias"] = rng.standard_normal(32, np.float32)
        anonymous = f"onnx::MatMul_{787 + 3 * n}"
        initializers.append(numpy_helper.from_array(weight.T, anonymous))
        initializers.append(numpy_helper.from_array(bias * (n != 2), f"layers.{n}.bias"))
        nodes.append(helper.make_node("MatMul", [f"x{n}", anonymous], [f"y{n}"], f"/layers.{n}/MatMul"))
        nodes.append(
            helper.make_node("Add", [f"y{n}", f"layers.{n}.bias"], [f"x{n + 1}"], f"/layers.{n}/Add")
        )
    nodes.append(helper.make_node("Constant", [], ["shape"], value_ints=[-1, 32]))
    nodes.append(helper.make_node("Reshape", ["x4", "shape"], ["y"]))
    first, last = (
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 32])] for name in ("x0", "y")
    )
    onnx.save(
        helper.make_model(helper.make_graph(nodes, "mlp", first, last, initializers)), f"{folder}/m.onnx"
    )
    save_file(weights, f"{folder}/m.safetensors")
    return f"{folder}/m.safetensors", f"{folder}/m.onnx"


with TemporaryDirectory() as folder:
    source, export = sys.argv[1:] or make_models(folder)
    db = tql.connect()

    # `why` pairs the weights by their content, and needs no knowledge of the exporter.
    for row in db.query(f"why $source $export {WEIGHTS} allow extra", source=source, export=export).rows:
        print(f"{row['name']}: {row['cause']}: {row['detail']}")

    # The lasting check names each weight after the node that uses it.
    db.execute(
        """
        let named = $export
          | map 'onnx::MatMul_*' to transpose(x)
          | rename 'onnx::MatMul_*' by node
          | rename '*.MatMul' to '*.weight'
        """,
        export=export,
    )
    gate = db.query(f"diff $source named {WEIGHTS} expect max_abs = 0", source=source)
    print("PASSED" if gate.passed else f"FAILED: {', '.join(row['name'] for row in gate.rows)}")
    sys.exit(not gate.passed)
