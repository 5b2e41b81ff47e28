"""`grads=True` names the step whose backward pass is wrong, and passes sound ports."""

import copy
import gc
import random
import weakref

import pytest

import tensorql as tql

torch = pytest.importorskip("torch")
nn = torch.nn
functional = nn.functional
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint


from support.mutations import Regraded  # noqa: E402


def halved(values):
    return Regraded.apply(values, lambda gradient: gradient / 2)


class HalfDerivedSilu(nn.Module):
    def forward(self, x):
        return x * x.sigmoid().detach()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(16)
        self.q, self.k, self.v = (nn.Linear(16, 16) for _ in range(3))
        self.act = nn.SiLU()
        self.drop = nn.Dropout(0.0)
        self.out = nn.Linear(16, 16)
        self.mix = functional.scaled_dot_product_attention

    def forward(self, x):
        h = self.norm(x)
        return x + self.out(self.drop(self.act(self.mix(self.q(h), self.k(h), self.v(h)))))


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(16, 8)
        self.run = lambda block, x: block(x)

    def forward(self, x):
        for block in self.blocks:
            x = self.run(block, x)
        return self.head(x)


@pytest.fixture
def sides():
    reference = Stack()
    return reference, copy.deepcopy(reference), (torch.randn(2, 12, 16),)


def origins(*sides, **options):
    result = tql.locate(*sides, grads=True, **options)
    assert result.summary["verdict"] == "fault", result
    return [(row["name"], row["phase"]) for row in result.rows]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_wrong_derivative_is_named_at_its_module(sides, dtype):
    reference, port, args = sides
    assert tql.locate(reference, port.to(dtype), args, grads=True).passed
    port.blocks[1].act = HalfDerivedSilu()
    assert tql.locate(reference, port, args).passed
    assert origins(*sides) == [("blocks.1.act", "backward")]


def test_the_row_says_which_gradient_and_which_code(sides):
    sides[1].blocks[0].act = HalfDerivedSilu()
    result = tql.locate(*sides, grads=True)
    (row,) = result.rows
    assert (row["op"], row["change"]) == ("SiLU", "it is a HalfDerivedSilu, not a SiLU")
    assert row["detail"].startswith("in blocks.0.act:grad_input: ")
    assert str(result).startswith("blocks.0.act  backward  rel_l2")
    assert result.summary["output_rel_l2"] < 1e-6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_of_several_modules_that_take_one_tensor(sides, dtype):
    linear = sides[1].to(dtype).blocks[1].k
    linear.forward = lambda x: functional.linear(halved(x), linear.weight, linear.bias)
    assert origins(*sides) == [("blocks.1.k", "backward")]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda module: module.weight.register_hook(lambda gradient: gradient.T),
        lambda module: module.register_full_backward_hook(lambda _, given, __: (given[0] * 1.01,)),
        lambda module: module.register_forward_hook(lambda _, __, y: y.register_hook(torch.neg) and None),
        lambda module: module.register_forward_hook(lambda _, __, y: y.detach()),
        lambda module: setattr(module, "forward", torch.no_grad()(module.forward)),
    ],
    ids=["a weight's hook", "a module's hook", "a result's hook", "detach", "no_grad"],
)
def test_hooks_and_cuts(sides, spoil):
    spoil(sides[1].blocks[1].out)
    assert origins(*sides) == [("blocks.1.out", "backward")]


def test_a_cut_that_the_port_lacks(sides):
    sides[0].blocks[0].act.register_forward_hook(lambda _, __, y: y.detach())
    assert origins(*sides) == [("blocks.0.act", "backward")]


def test_a_fault_in_the_backward_of_attention(sides):
    sides[1].blocks[0].mix = lambda q, k, v: functional.scaled_dot_product_attention(q, halved(k), v)
    assert origins(*sides) == [("blocks.0:key", "backward")]


def test_a_kernel_that_hides_its_attention_in_a_function_of_its_own(sides):
    class Fused(torch.autograd.Function):
        scale = 0.25

        @staticmethod
        def forward(context, *given):
            context.save_for_backward(*given)
            return functional.scaled_dot_product_attention(*given)

        @staticmethod
        def backward(context, gradient):
            q, k, v = context.saved_tensors
            p = (q @ k.mT / 4).softmax(-1)
            of_p = gradient @ v.mT
            of_scores = p * (of_p - (p * of_p).sum(-1, keepdim=True)) * Fused.scale
            return of_scores @ k, of_scores.mT @ q, p.mT @ gradient

    sides[1].blocks[1].mix = Fused.apply
    assert tql.locate(*sides, grads=True).passed
    Fused.scale = 1.0
    ((name, phase),) = origins(*sides)
    assert (name.partition(":")[0], phase) in (("blocks.1", "backward"), ("blocks.1.act", "backward"))
    assert {row["port_node"] for row in tql.locate(*sides, grads=True).rows} == {"blocks.1"}


def test_a_forward_fault_is_named_once_and_hides_no_backward_one(sides):
    sides[1].blocks[1].act = nn.ReLU()
    sides[1].blocks[0].act = HalfDerivedSilu()
    assert origins(*sides) == [("blocks.1.act", "forward"), ("blocks.0.act", "backward")]
    assert [row["phase"] for row in tql.locate(*sides).rows] == ["forward"]


def test_a_nan_in_a_gradient(sides):
    sides[1].blocks[1].act.register_forward_hook(lambda _, __, y: Regraded.apply(y, lambda g: g / 0 * 0))
    (row,) = tql.locate(*sides, grads=True).rows
    assert (row["name"], row["status"]) == ("blocks.1.act", "nonfinite")


def test_a_nan_that_both_sides_give_never_passes():
    def root(x):
        return (x * 0).sqrt()

    result = tql.locate(root, root, (torch.rand(8),), grads=True)
    assert result.summary["verdict"] == "undecided" and "NaN" in result.summary["reason"]


def test_frozen_parameters(sides):
    reference, port, args = sides
    port.head.bias.requires_grad_(False)
    (row,) = tql.locate(*sides, grads=True).rows
    assert (row["name"], row["status"], row["phase"]) == ("head.bias:grad", "missing", "backward")
    assert tql.locate(*sides, grads=True, exclude="head.bias:grad").passed
    assert [row["status"] for row in tql.locate(port, reference, args, grads=True).rows] == ["extra"]


def test_models_that_are_frozen_as_a_whole_are_judged_and_left_so(sides):
    reference, port, _ = sides
    port.blocks[0].q.weight.register_hook(torch.neg)
    with torch.inference_mode():
        found = origins(reference.requires_grad_(False), port.requires_grad_(False), sides[2])
    assert found == [("blocks.0.q", "backward")]
    assert not any(each.requires_grad for each in (*reference.parameters(), *port.parameters()))


def test_nothing_keeps_a_model_alive_afterwards():
    reference = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8))
    port = copy.deepcopy(reference).bfloat16()
    weights = [weakref.ref(side[0].weight) for side in (reference, port)]
    assert tql.locate(reference, port, torch.randn(4, 8), grads=True).passed
    del reference, port
    gc.collect()
    assert [weight() for weight in weights] == [None, None]


def test_old_gradients_and_weights_stay_as_they_were(sides):
    reference, port, args = sides
    port(*args).sum().backward()
    before = [(each.grad, each.grad.clone(), each.detach().clone()) for each in port.parameters()]
    for each in port.parameters():
        each.register_post_accumulate_grad_hook(lambda weight: weight.data.sub_(weight.grad) is None or None)
    assert tql.locate(*sides, grads=True).summary["verdict"] == "equal"
    for each, (gradient, values, weight) in zip(port.parameters(), before):
        assert each.grad is gradient and torch.equal(gradient, values) and torch.equal(each, weight)
        assert len(each._post_accumulate_grad_hooks) == 1
    assert all(each.grad is None for each in reference.parameters()) and args[0].grad is None


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_is_sound_and_hides_no_fault(sides, use_reentrant):
    port = sides[1].bfloat16()
    port.run = lambda block, x: checkpoint(block, x, use_reentrant=use_reentrant)
    assert tql.locate(*sides, grads=True).passed
    port.blocks[0].act = HalfDerivedSilu()
    assert origins(*sides) == [("blocks.0.act", "backward")]


def test_checkpointing_that_draws_another_dropout_mask(sides):
    for model in sides[:2]:
        model.blocks[1].drop.p = 0.5
    sides[1].run = lambda block, x: checkpoint(block, x, use_reentrant=False, preserve_rng_state=False)
    (row,) = tql.locate(*sides, grads=True).rows
    assert row["phase"] == "backward" and row["name"].startswith("blocks.1.out.")
    assert "gradient checkpointing" in row["change"]


def test_modules_that_work_in_place():
    def model(inplace):
        torch.manual_seed(0)
        layers = nn.Linear(8, 8), nn.ReLU(inplace), nn.Linear(8, 8), nn.SiLU(inplace), nn.Linear(8, 4)
        return nn.Sequential(*layers)

    for shape in ((16, 8), (2, 16, 8)):
        port = model(True).bfloat16()
        assert tql.locate(model(False), port, (torch.randn(shape),), grads=True).passed
        port[2].weight.register_hook(torch.neg)
        assert origins(model(False), port, (torch.randn(shape),))[0][0] in ("2", "3")


def test_a_port_with_other_names_and_fused_weights():
    class Apart(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up = nn.Linear(16, 32, bias=False), nn.Linear(16, 32, bias=False)
            self.down = nn.Linear(32, 16, bias=False)

        def forward(self, x):
            return self.down(functional.silu(self.gate(x)) * self.up(x))

    class Fused(nn.Module):
        def __init__(self, apart):
            super().__init__()
            self.both = nn.Parameter(torch.cat([apart.gate.weight, apart.up.weight]).detach())
            self.last = copy.deepcopy(apart.down)

        def forward(self, x):
            gate, up = functional.linear(x, self.both).chunk(2, -1)
            return self.last(functional.silu(gate) * up)

    reference = Apart()
    port = Fused(reference)
    args = (torch.randn(24, 16),)
    assert tql.locate(reference, port, args, grads=True).passed
    port.last.weight.register_hook(torch.neg)
    assert origins(reference, port, args) == [("down", "backward")]


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight, has_mean):
        scale = x.square().mean(-1, keepdim=True).rsqrt()
        context.save_for_backward(x * scale, scale, weight)
        context.has_mean = has_mean
        return x * scale * weight

    @staticmethod
    def backward(context, gradient):
        normed, scale, weight = context.saved_tensors
        along = (gradient * weight * normed).mean(-1, keepdim=True) * normed
        return scale * (gradient * weight - context.has_mean * along), (gradient * normed).sum(0), None


def test_plain_functions_and_their_arguments():
    def reference(x, weight):
        return functional.rms_norm(x, (64,), weight, eps=0.0)

    args = torch.randn(32, 64), torch.randn(64)
    assert tql.locate(reference, lambda x, w: Norm.apply(x, w, True), args, grads=True).passed
    (row,) = tql.locate(reference, lambda x, w: Norm.apply(x, w, False), args, grads=True).rows
    assert (row["name"], row["phase"]) == ("output", "backward") and "argument:x:grad" in row["detail"]
    # Where some argument requires a gradient, the others get none.
    args[1].requires_grad_()
    assert tql.locate(reference, lambda x, w: Norm.apply(x, w, False), args, grads=True).passed


def test_a_tensor_that_a_function_names():
    weight = torch.randn(8, requires_grad=True)
    (row,) = tql.locate(
        lambda x: x * weight, lambda x: x * halved(weight), (torch.randn(4, 8),), grads=True
    ).rows
    assert "weight:grad" in row["detail"] and weight.grad is None


def test_a_loss_whose_backward_ignores_the_gradient_that_it_gets():
    def port(x):
        return {"scores": x * 2, "loss": Regraded.apply(x.square().mean(), torch.ones_like)}

    found = origins(lambda x: {"scores": x * 2, "loss": x.square().mean()}, port, (torch.randn(8, 8),))
    assert found == [("output:loss", "backward")]


def test_sides_without_a_backward_pass(sides):
    reference, _, args = sides
    with pytest.raises(tql.TensorQLError, match="the port has none to run"):
        tql.locate(reference, torch.export.export(nn.ReLU(), args), args, grads=True)
    with pytest.raises(tql.TensorQLError, match="finds no gradient"):
        tql.locate(torch.argmax, torch.argmax, args, grads=True)
    assert not tql.locate(torch.sin, lambda x: torch.sin(x).detach(), args, grads=True).passed


def test_a_compiled_backward_pass_is_narrowed_to_its_module(sides):
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    def spoiled(graph, _):
        for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.silu_backward.default):
            node.target = torch.ops.aten.gelu_backward.default
        graph.recompile()
        return make_boxed_func(graph)

    reference, port, args = sides
    torch.compiler.reset()
    assert tql.locate(reference, torch.compile(port, backend="aot_eager"), args, grads=True).passed
    backend = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph), bw_compiler=spoiled)
    found = origins(reference, torch.compile(port, backend=backend), args)
    assert found == [("blocks.0.act", "backward"), ("blocks.1.act", "backward")]


@pytest.mark.parametrize("name", ["opt", "blenderbot", "olmoe", "resnet"])
def test_sound_ports_of_transformers(name):
    pytest.importorskip("transformers")
    from support import zoo

    reference, inputs = zoo.tiny(name)
    inputs |= {"use_cache": False} if hasattr(reference.config, "use_cache") else {}
    result = tql.locate(reference, zoo.in_type(reference, torch.bfloat16), kwargs=inputs, grads=True)
    assert result.summary["verdict"] == "rounding", result


def test_seeded_faults_in_a_language_model():
    pytest.importorskip("transformers")
    from support import mutations, zoo

    reference, inputs = zoo.tiny("llama")
    inputs |= {"use_cache": False}
    sites = mutations.sites_of(copy.deepcopy(reference), inputs)
    sites = [site for site in sites if ".layers." in site[0] and site[2] == "damage"]
    for seed in (1, 2, 3):
        port = copy.deepcopy(reference)
        mutation = mutations.mutate_backward(port, sites, random.Random(seed))
        rows = tql.locate(reference, port, kwargs=inputs, grads=True).rows
        assert {(row["port_node"], row["phase"]) for row in rows} == {(mutation.path, "backward")}, mutation


def test_steps_that_only_the_reference_shows_name_their_module():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.act, self.down = nn.Linear(8, 8), nn.SiLU(), nn.Linear(8, 8)

        def forward(self, x):
            return self.down(self.act(self.gate(x)))

    reference = nn.Sequential(Gated())
    port = copy.deepcopy(reference)
    port[0].forward = lambda x: port[0].down(functional.silu(halved(port[0].gate(x))))
    (row,) = tql.locate(reference, port, (torch.randn(16, 8),), grads=True).rows
    assert row["name"] in ("0", "0.act", "0.down:input")
