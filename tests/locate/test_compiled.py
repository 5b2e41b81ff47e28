"""A compiled model is run compiled, and a fault in it is narrowed to the smallest module that shows it."""

import copy

import pytest

import tensorql as tql

torch = pytest.importorskip("torch")
nn = torch.nn
aten = torch.ops.aten


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)
        self.out = nn.Linear(16, 16)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        return self.out((q @ k.mT).div(0.5).softmax(-1) @ v)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = Attention()
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16))

    def forward(self, x):
        x = x + self.attention(x)
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def rewriting(rewrite):
    def backend(graph, example_inputs):
        for node in graph.graph.nodes:
            rewrite(node)
        graph.recompile()
        return graph.forward

    return backend


def wrong_tanh(node):
    if node.target is torch.tanh:
        node.target = torch.sigmoid


def wrong_scale(node):
    if node.target == "div":
        node.args = node.args[0], 4.0


def wrong_fusion(node):
    """It needs the product before the activation in the same graph."""
    if node.target is torch.tanh and node.args[0].target is nn.functional.linear:
        node.target = torch.sigmoid


def wrong_across_layers(node):
    if node.target is torch.tanh and sum(each.target == "softmax" for each in node.graph.nodes) > 1:
        node.target = torch.sigmoid


def located(compile_model):
    reference = Model().eval()
    return tql.locate(reference, compile_model(copy.deepcopy(reference)), (torch.randn(2, 8, 16),))


def in_place(model, backend):
    model.compile(backend=backend)
    return model


def by_layer(model, backend):
    model.layers = nn.ModuleList(torch.compile(layer, backend=backend) for layer in model.layers)
    return model


def by_forward(model, backend):
    model.forward = torch.compile(model.forward, backend=backend)
    return model


def in_a_function(model, backend):
    return torch.compile(lambda x: model(x), backend=backend)


@pytest.mark.parametrize("compile_model", [torch.compile, in_place, by_layer, by_forward, in_a_function])
def test_a_miscompiled_module_is_named_however_the_model_was_compiled(compile_model):
    result = located(lambda model: compile_model(model, backend=rewriting(wrong_tanh)))
    assert result.summary["origins"] == ["layers.0.mlp.1", "layers.1.mlp.1"]


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_fault_in_a_modules_own_code_is_not_blamed_on_its_child(fullgraph):
    result = located(lambda model: torch.compile(model, backend=rewriting(wrong_scale), fullgraph=fullgraph))
    assert result.summary["origins"] == ["layers.0.attention", "layers.1.attention"]
    assert fullgraph or "before out" in result.rows[0]["change"]


def test_a_wrong_fusion_is_named_at_the_module_that_holds_both_parts():
    result = located(lambda model: torch.compile(model, backend=rewriting(wrong_fusion)))
    assert result.summary["origins"] == ["layers.0.mlp", "layers.1.mlp"]
    assert result.rows[0]["change"].startswith("only the whole module is wrong")


def test_a_fault_that_only_the_whole_shows_says_so():
    (row,) = located(lambda model: torch.compile(model, backend=rewriting(wrong_across_layers))).rows
    assert row["name"] == "output" and row["change"].startswith("only the whole model is wrong")


def test_the_model_is_left_compiled_and_unchanged():
    reference = Model().eval()
    port = torch.compile(copy.deepcopy(reference), backend=rewriting(wrong_scale))
    x = torch.randn(2, 8, 16)
    before = port(x)
    assert not tql.locate(reference, port, (x,)).passed
    assert torch.equal(port(x), before)
    assert not any("forward" in vars(module) for module in port._orig_mod.modules())


@pytest.mark.heavy
def test_real_inductor_passes_and_a_bad_pass_in_it_is_narrowed():
    def bad_pass(graph):
        for node in graph.find_nodes(op="call_function", target=aten.tanh.default):
            node.target = aten.sigmoid.default

    assert located(torch.compile).summary["verdict"] in ("equal", "rounding")
    torch.compiler.reset()
    result = located(lambda model: torch.compile(model, options={"post_grad_custom_post_pass": bad_pass}))
    assert result.summary["origins"] == ["layers.0.mlp.1", "layers.1.mlp.1"]
