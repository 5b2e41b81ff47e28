import copy
import os
import pickle
from collections import namedtuple

import numpy as np
import pytest
from support import forking

import tensorql as tql

torch = pytest.importorskip("torch")
nn = torch.nn
Halves = namedtuple("Halves", "low high")


class Split(nn.Module):
    def forward(self, x):
        return Halves(*x.chunk(2, -1))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.v, self.o, self.scale = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4), 0.5

    def forward(self, x):
        q = self.q(x)
        weights = (q @ q.T * self.scale).softmax(-1)
        return self.o(weights @ self.v(x)), weights


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.fc, self.act, self.split = nn.Linear(8, 8), nn.ReLU(inplace=True), Split()
        self.attention, self.side = Attention(), nn.Tanh()

    def forward(self, x):
        hidden = self.fc(self.fc(x))
        self.act(hidden)  # Only its effect on `hidden` is used.
        halves = self.split(hidden)
        return {"y": self.attention(halves.low)[0] + self.side(halves.high * 2)}


@pytest.fixture
def db():
    return tql.connect()


@pytest.fixture
def x():
    return torch.linspace(-2, 2, 24).reshape(3, 8)


def run(db, model, name, x, **options):
    with db.capture(model, name, **options):
        return model(x)


def differing(db):
    return [row["name"] for row in db.query("diff ref act having max_abs > 0").rows]


def test_inputs_and_the_order_of_computing(db, x):
    run(db, Net(), "ref", x)
    assert [tuple(row.values()) for row in db.query("list ref select name, inputs").rows] == [
        ("input:x", []),
        ("fc", ["input:x"]),
        ("fc@1", ["fc"]),
        ("act", ["fc@1"]),
        ("split", ["act"]),
        ("split:1", ["act"]),
        ("attention.q", ["split"]),
        ("attention:1", ["attention.q"]),
        ("attention.v", ["split"]),
        ("attention.o", ["attention.v", "attention:1"]),
        ("attention", ["attention.o"]),
        ("side", ["split:1"]),
        ("output:y", ["attention", "side"]),
    ]


def test_a_value_that_passes_through_numpy_keeps_its_inputs(db, x):
    class Detour(nn.Module):
        def forward(self, x):
            return torch.from_numpy(np.tanh(x.numpy()))

    run(db, nn.Sequential(nn.ReLU(), Detour()), "ref", x)
    assert db.query("list ref where name = '1' select inputs").rows == [{"inputs": ["0"]}]


def test_each_row_of_a_replay_has_its_own_error_only(db, x):
    expected, port = run(db, Net(), "ref", x), Net()
    port.act, port.side = nn.LeakyReLU(0.3, inplace=True), nn.Sigmoid()
    port.fc.bias.data += 1
    returned = run(db, port, "act", x, replay="ref")
    assert differing(db) == ["fc", "fc@1", "act", "side"]
    assert torch.equal(returned["y"], expected["y"])
    returned["y"].sum().backward()
    assert port.fc.weight.grad.any()


def test_functions_between_modules(db, x):
    run(db, Net(), "ref", x, ops=True)
    assert [row["name"] for row in db.query("list ref where node = 'attention'").rows] == [
        f"attention{suffix}" for suffix in (":matmul", ":mul", ":softmax", ":matmul@1", "", ":1")
    ]
    port = Net()
    port.attention.scale = 0.6
    with torch.inference_mode():
        run(db, port, "act", x, ops=True, replay="ref")
    assert differing(db) == ["attention:mul"]


def test_tap_gives_the_references_value_in_the_callers_type_and_layout(db):
    values = np.array([[1.5, np.finfo(np.float32).min, -np.inf], [3, 4, 5]], np.float32)
    with db.writer("ref") as writer:
        for name in ("numpy", "torch", "torch", "long"):
            assert writer.tap(name, values, step=0) is values
        writer.tap("nest", {"n": 3, "pair": (values[None], "text")}, step=0)
    expected = np.array([[1.5, -65504, -np.inf], [3, 4, 5]], np.float16)
    with pytest.warns(UserWarning, match="another shape: 'long'"), db.writer("act", replay="ref") as writer:
        array = writer.tap("numpy", np.zeros((2, 3), np.float16, order="F"))
        assert array.flags.f_contiguous and array.dtype == np.float16 and np.array_equal(array, expected)
        for _ in range(2):
            tensor = writer.tap("torch", torch.zeros(3, 2, dtype=torch.float16).T)
            assert tensor.stride() == (1, 2) and torch.equal(tensor, torch.from_numpy(expected))
        assert not writer.tap("long", np.zeros(7)).any()
        assert not writer.tap("new", np.zeros(7)).any()
        nest = writer.tap("nest", {"n": 0, "pair": (np.zeros((2, 3)), "text")})
        assert nest["n"] == 3 and np.array_equal(nest["pair"][0], values) and nest["pair"][1] == "text"
    assert not np.asarray(db["act"]["torch@1"]).any()


def test_a_replay_that_finds_no_name_says_so(db):
    with (
        pytest.warns(UserWarning, match="nothing was replayed"),
        db.writer("act", replay={"a": 1.0}) as writer,
    ):
        writer.tap("b", 2.0)


@pytest.mark.parametrize("leaves_the_block", [False, True])
def test_a_forked_process_records_nothing_and_damages_nothing(db, x, leaves_the_block):
    model = nn.Sequential(nn.ReLU())
    db.ingest({"old": x}, "run")
    with pytest.warns(UserWarning, match="forked"), db.capture(model, "run", replace=True) as writer:

        def child():
            model[0](x + 1)
            writer.add("late", x)
            if leaves_the_block:
                writer.__exit__(SystemExit, SystemExit(), None)

        model(x)
        assert forking.finish(forking.start(child)) == forking.DONE
        model(x)
    assert db.query("verify run").rows[0]["tensors"] == 6
    assert db.query("diff run across step expect bitwise").passed


def test_a_commit_never_names_files_that_something_else_wrote_to(db):
    db.ingest({"old": np.ones(3)}, "run")
    with (
        pytest.raises(tql.TensorQLError, match="changed its files"),
        db.writer("run", replace=True) as writer,
    ):
        writer.add("new", np.ones(3))
        (array,) = writer._recorder._writer._growing.values()
        os.write(array._file._draft.descriptor, b"stray")
        writer.add("next", np.ones(3))
    assert list(db["run"]) == ["old"] and db.query("verify run").rows


def test_a_copy_that_is_made_inside_a_capture_records_nothing(db, x):
    model = nn.Sequential(nn.Linear(8, 2))
    with db.capture(model, "run", grads=True):
        model(x).sum().backward()
        twin, loaded = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
        assert torch.equal(twin(x), loaded(x))
    assert len(db["run"]) == 5
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in twin.modules())


@pytest.mark.parametrize("transform", [torch.vmap, lambda model: torch.func.grad(lambda x: model(x).sum())])
def test_a_transform_that_hides_values_is_named(db, x, transform):
    with pytest.raises(tql.TensorQLError, match="torch.vmap"), db.capture(model := nn.Tanh(), "run"):
        transform(model)(x)
    assert not torch._C._len_torch_function_stack()


def test_the_cache_of_a_hybrid_model(db):
    transformers = pytest.importorskip("transformers")
    sizes = dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size"), 16)
    counts = dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 2)
    config = transformers.Lfm2Config(**sizes, **counts, layer_types=["conv", "full_attention"])
    with db.capture(model := transformers.Lfm2ForCausalLM(config).eval(), "run", cache=True):
        cache = model(torch.tensor([[1, 2, 3, 4]]), use_cache=True).past_key_values
    names = [name for name in db["run"] if name.startswith("cache")]
    assert names == ["cache.0.conv_states.0", "cache.1.key", "cache.1.value"]
    assert np.array_equal(db["run"][names[0]], cache.layers[0].conv_states[0].detach())
