import subprocess
import sys

import numpy as np
import pytest

import tensorql as tql

jax = pytest.importorskip("jax")
jnp = jax.numpy
X, W = np.random.default_rng(0).standard_normal((2, 8, 8)).astype(np.float32)


def network(activation=jnp.tanh, scale=2.0):
    def forward(params, x):
        with jax.named_scope("dense"):
            h = activation(x @ params["w"])
        return {"scores": (h @ params["w"]) * scale}

    return forward


def test_each_equation_is_named_by_its_scope():
    db = tql.connect()
    returned = db.capture_jax(network(), "run", {"w": W}, X)
    rows = db.query("list run select name, inputs, node").rows
    assert [(row["name"], row["inputs"]) for row in rows] == [
        ("input:params:w", []),
        ("input:x", []),
        ("dense/dot_general", ["input:x", "input:params:w"]),
        ("dense/tanh", ["dense/dot_general"]),
        ("dot_general", ["dense/tanh", "input:params:w"]),
        ("mul", ["dot_general"]),
        ("output:scores", ["mul"]),
    ]
    assert rows[3]["node"].startswith("test_jax_capture.py:")
    np.testing.assert_allclose(returned["scores"], np.tanh(X @ W) @ W * 2, atol=1e-4)


def test_replay_shows_each_fault_alone():
    db = tql.connect()
    db.capture_jax(network(), "ref", {"w": W}, X)
    db.capture_jax(network(lambda h: jnp.tanh(h) + 1, 3.0), "act", {"w": W}, X, replay="ref")
    rows = db.query("diff ref act where status != 'extra' having max_abs > 0").rows
    assert [row["name"] for row in rows] == ["dot_general", "mul"]


def test_calls_loops_and_branches_are_opened():
    def function(x, key, turns):
        h, sums = jax.lax.scan(lambda h, row: (jax.nn.relu(h + row), h * 2), x[0], x[:turns], reverse=True)
        h = jax.lax.while_loop(lambda h: h[0] < 20, lambda h: h * 2, jnp.abs(h) + 3)
        h = jax.lax.cond(h[0] > 0, jax.checkpoint(jnp.sin), jnp.cos, h)
        return h, sums, jax.random.key_data(key)

    db, key = tql.connect(), jax.random.key(0)
    returned = db.capture_jax(jax.jit(function, static_argnums=2), "run", X, key, 3)
    for ours, theirs in zip(returned, jax.jit(function, static_argnums=2)(X, key, 3), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    names = {row["name"] for row in db.query("list run").rows}
    assert {"function/relu/max@2", "function/mul@3", "function/sin", "output", "output:1"} <= names
    assert "function/cos" not in names


def tapped(x, tap, slope=1.0):
    def layer(h, _):
        return tap("layer", jnp.tanh(h @ W * slope)), None

    return tap("last", {"twice": jax.lax.scan(layer, x, length=2)[0] * 2})["twice"]


def test_tap_records_and_replays_under_jit():
    db = tql.connect()
    with db.writer("ref") as writer:
        expected = jax.jit(lambda x: tapped(x, writer.tap))(X)
        writer.add("after", expected)
    assert [row["name"] for row in db.query("list ref").rows] == ["layer", "layer@1", "last:twice", "after"]
    np.testing.assert_allclose(db["ref"]["layer"], np.tanh(X @ W), atol=1e-5)
    with db.writer("act", replay="ref") as port:
        np.testing.assert_array_equal(jax.jit(lambda x: tapped(x, port.tap, 2.0))(X), expected)
    assert db.query("diff ref act").summary["origins"] == ["layer", "layer@1"]


def test_tap_under_grad_and_vmap():
    db = tql.connect()
    with db.writer("run") as writer:
        gradient = jax.grad(lambda x: writer.tap("square", x * x).sum())(X)
        jax.vmap(lambda row: writer.tap("rows", row * 2))(X)
    np.testing.assert_allclose(gradient, 2 * X)
    np.testing.assert_array_equal(db["run"]["square"], X * X)
    np.testing.assert_array_equal(db["run"]["rows"], X * 2)


def test_an_error_in_a_compiled_tap_reaches_the_caller():
    db = tql.connect()
    with pytest.raises(tql.TensorQLError, match="unknown kind"), db.writer("run") as writer:
        jax.jit(lambda x: writer.tap("x", x, kind="odd"))(X)
    assert "run" not in db


def test_jax_functions_are_sides_of_locate():
    def reference(x, tap):
        return tap("out", tap("act", np.tanh(tap("in", x @ W))) @ W)

    def port(x, activation=jnp.tanh):
        return activation(x @ W) @ W

    assert tql.locate(reference, port, X).passed
    assert tql.locate(reference, jax.jit(lambda x: port(x, jnp.sin)), X).summary["origins"] == ["act"]
    jitted = jax.jit(lambda x, tap: tap("out", tap("act", jnp.sin(tap("in", x @ W))) @ W))
    assert tql.locate(reference, jitted, X).summary["origins"] == ["act"]
    # A function that JAX cannot trace has one step, which is its result.
    assert tql.locate(reference, lambda x: np.tanh(x @ W) @ W, X).passed
    assert tql.locate(reference, lambda x: np.sin(x @ W) @ W, X).summary["origins"] == ["output"]


@pytest.mark.heavy
def test_a_llama_with_its_own_names_and_no_batch_axis():
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    from support.jax_llama import jax_llama

    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=100, num_hidden_layers=2, initializer_range=0.15, **sizes)
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.randint(100, (1, 10))
    assert tql.locate(model, jax_llama(model), ids).summary["verdict"] == "rounding"
    for fault, place in [
        ("untransposed", "0.self_attn.q_proj"),
        ("mask", "0.self_attn:attention"),
        ("residual", "0"),
    ]:
        origins = tql.locate(model, jax_llama(model, [(0, fault), (1, "gelu")]), ids).summary["origins"]
        assert origins == [f"model.layers.{place}", "model.layers.1.mlp.act_fn"]


def test_loops_and_references_give_what_jax_gives():
    def through_a_reference(x):
        cell = jax.new_ref(x)
        cell[1] = 7.0
        return cell[...]

    def doubled_until_large(value):
        return jax.lax.while_loop(lambda v: v < 20, lambda v: v * 2, value)

    functions = [
        through_a_reference,
        jax.vmap(doubled_until_large),
        lambda x: jax.lax.scan(lambda total, v: (total * x[0] + v, total), 1.0, x)[1],
        lambda x: jax.lax.fori_loop(0, 3, lambda turn, v: v + turn, x),
    ]
    x = np.array([1.5, 4.0, 30.0], np.float32)
    for function in functions:
        found = tql.connect().capture_jax(function, "run", x, replace=True)
        np.testing.assert_array_equal(found, jax.jit(function)(x))


def test_a_first_step_with_unrelated_values_is_found_in_another_layout():
    """Every axis but the batch has one length, so only the later steps can show the layout."""
    torch = pytest.importorskip("torch")
    nn = torch.nn
    torch.manual_seed(1)
    layers = [
        nn.Conv2d(3, 8, 3, 2, 1),
        nn.ReLU(),
        nn.Conv2d(8, 8, 3, 1, 1),
        nn.Tanh(),
        nn.AvgPool2d(2),
        nn.Flatten(),
    ]
    reference = nn.Sequential(*layers).eval().requires_grad_(False)
    kernels = [(layer.weight.permute(2, 3, 1, 0).numpy(), layer.bias.numpy()) for layer in layers[0:3:2]]

    def port_with(padding):
        def convolved(x, number, stride, padding):
            kernel, bias = kernels[number]
            axes = "NHWC", "HWIO", "NHWC"
            return (
                jax.lax.conv_general_dilated(x, kernel, [stride] * 2, padding, dimension_numbers=axes) + bias
            )

        def port(x):
            hidden = jax.nn.relu(convolved(x.transpose(0, 2, 3, 1), 0, 2, padding))
            hidden = jnp.tanh(convolved(hidden, 1, 1, "SAME"))
            return hidden.reshape(2, 4, 2, 4, 2, 8).mean((2, 4)).transpose(0, 3, 1, 2).reshape(2, -1)

        return port

    x = torch.randn(2, 3, 16, 16)
    assert tql.locate(reference, port_with([(1, 1), (1, 1)]), x).passed
    assert tql.locate(reference, port_with("SAME"), x).summary["origins"] == ["0"]


def test_functions_of_other_libraries_do_not_start_jax():
    program = """
import jax, numpy as np, tensorql as tql
from jax._src.xla_bridge import backends_are_initialized

x = np.ones((4, 4), np.float32)
assert tql.locate(np.tanh, lambda x: np.tanh(x), (x,)).passed
assert tql.locate(lambda x: x @ x + 1, lambda x: 1 + x @ x, (x,)).passed
assert not backends_are_initialized()
assert tql.locate(np.tanh, lambda x: jax.numpy.tanh(x), (x,)).passed
assert backends_are_initialized()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
