import numpy as np
import pytest
from support.stores import assert_tidy

import tensorql as tql

torch = pytest.importorskip("torch")
nn = torch.nn


class Pair(nn.Module):
    def forward(self, x):
        return x + 1, None, (x + 2, x + 3)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.fc, self.act, self.pair = nn.Linear(4, 4), nn.ReLU(inplace=True), Pair()

    def forward(self, x, mask=None, **extra):
        y = self.act(self.fc(self.act(self.fc(x))))
        return {"logits": self.pair(y)[0], "nothing": None}


@pytest.fixture
def db(tmp_path):
    return tql.connect(tmp_path / "store")


@pytest.fixture
def x():
    return torch.linspace(-2, 2, 8).reshape(2, 4)


def listed(db, columns="name", where="numel >= 0"):
    rows = db.query(f"list run where {where} select {columns}").rows
    return [tuple(row.values()) if "," in columns else row[columns] for row in rows]


def n_hooks(model):
    on_modules = sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())
    return on_modules + sum(len(parameter._backward_hooks or ()) for parameter in model.parameters())


def test_names_kinds_and_order(db, x):
    model = Net()
    with db.capture(model, "run"):
        output = model(x, scale=x[0])
    assert listed(db, "name, kind, op, step") == [
        ("input:x", "input", "Net", 0),
        ("input:scale", "input", "Net", 0),
        ("fc", "output", "Linear", 0),
        ("act", "output", "ReLU", 0),
        ("fc@1", "output", "Linear", 0),
        ("act@1", "output", "ReLU", 0),
        ("pair", "output", "Pair", 0),
        ("pair:2:0", "output", "Pair", 0),
        ("pair:2:1", "output", "Pair", 0),
        ("output:logits", "output", "Net", 0),
    ]
    assert np.array_equal(db["run"]["output:logits"], output["logits"].detach())
    assert n_hooks(model) == 0


def test_a_value_is_copied_before_the_next_module_changes_it_in_place(db, x):
    model = Net()
    with db.capture(model, "run"):
        model(x)
    assert np.array_equal(db["run"]["fc"], model.fc(x).detach())
    assert np.asarray(db["run"]["fc"]).min() < 0


def test_each_forward_is_a_step(db, x):
    model = Net()
    with db.capture(model, "run", include="fc") as writer:
        model.fc(x)
        for step in range(2):
            writer.add("loss", model(x + step)["logits"].sum(), step=step)
    assert listed(db, "step, name") == [
        *((0, name) for name in ("fc", "fc@1", "fc@2", "loss")),
        *((1, name) for name in ("fc", "fc@1", "loss")),
    ]


def test_a_child_named_output_does_not_collide_with_the_root(db, x):
    model = nn.Sequential()
    model.add_module("output", nn.Tanh())
    with db.capture(model, "run"):
        model(x)
    assert listed(db) == ["input:input", "output", "output@1"]


@pytest.mark.parametrize("checkpointed", [False, True])
def test_gradients_come_in_backward_order(db, x, checkpointed):
    from torch.utils.checkpoint import checkpoint

    model = nn.Sequential(nn.Linear(4, 3, bias=False), nn.Linear(3, 3), nn.Linear(3, 1, bias=False))
    model[1].requires_grad_(False)
    with db.capture(model, "run", grads=True):
        (checkpoint(model, x, use_reentrant=False) if checkpointed else model(x)).sum().backward()
    assert listed(db) == ["input:input", "0", "1", "2", "output", "2.weight:grad", "0.weight:grad"]
    assert listed(db, where="kind='grad'") == ["2.weight:grad", "0.weight:grad"]
    assert np.array_equal(db["run"]["0.weight:grad"], model[0].weight.grad)
    assert n_hooks(model) == 0


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"include": ["fc", "input:*"]}, ["input:x", "fc", "fc@1"]),
        ({"include": nn.ReLU}, ["act", "act@1"]),
        ({"include": "pa*", "exclude": "*:2:*"}, ["pair"]),
        ({"exclude": [nn.Linear, "act", "pair"]}, ["input:x", "output:logits"]),
    ],
)
def test_include_and_exclude(db, x, options, names):
    with db.capture(model := Net(), "run", **options):
        model(x)
    assert listed(db) == names


@pytest.mark.parametrize(
    ("options", "extra", "message"),
    [
        ({}, {"mode": "fast"}, r"not tensors: 'input:mode \(str\)'"),
        ({"include": ["fc", "fcc"]}, {}, "include matched nothing with 'fcc'"),
        ({"grads": True}, {}, "call backward"),
        ({"cache": True}, {}, "no key-value cache"),
    ],
)
def test_nothing_is_left_out_silently(db, x, options, extra, message):
    with pytest.warns(UserWarning, match=message) as caught, db.capture(model := Net(), "run", **options):
        model(x, **extra)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("options", "width", "error", "message"),
    [
        ({"grads": True}, 3, RuntimeError, "shapes cannot be multiplied"),
        ({"include": "absent"}, 4, tql.TensorQLError, "include and exclude left nothing"),
        ({}, None, tql.TensorQLError, "the model was not called"),
    ],
)
def test_an_exception_commits_nothing_and_removes_the_hooks(db, tmp_path, options, width, error, message):
    with pytest.raises(error, match=message), db.capture(model := Net(), "run", **options):
        width and model(torch.ones(1, width))
    assert n_hooks(model) == 0
    assert_tidy(tmp_path / "store", [])


def test_only_a_module_can_be_captured(db):
    with pytest.raises(tql.TensorQLError, match="use db.writer"), db.capture(len, "run"):
        pass


def test_a_compiled_model_is_captured_only_eagerly_and_under_plain_names(db, x):
    model = Net()
    compiled = torch.compile(model, backend="eager")
    compiled(x)
    with pytest.raises(tql.TensorQLError, match="pass eager=True"), db.capture(compiled, "run"):
        compiled(x)
    for name, captured in (("plain", model), ("run", compiled)):
        with db.capture(captured, name, eager=True):
            captured(x)
    assert db.query("diff plain run expect bitwise").passed


def test_a_key_value_cache(db):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=8, n_head=2, vocab_size=11, n_positions=8)
    config.bos_token_id = config.eos_token_id = None
    model, ids = transformers.GPT2LMHeadModel(config).eval().to(torch.bfloat16), torch.tensor([[1, 2, 3]])
    with db.capture(model, "run", cache=True):
        options = {"max_new_tokens": 2, "return_dict_in_generate": True, "pad_token_id": 0}
        cache = model.generate(ids, **options).past_key_values
    assert listed(db, "step, name, shape, dtype", "prefix='cache'") == [
        (step, f"cache.{layer}.{side}", [1, 2, 3 + step, 4], "bfloat16")
        for step in range(2)
        for layer in range(2)
        for side in ("key", "value")
    ]
    assert db.query(
        "diff run[step=1] $t where name='cache.1.value' expect bitwise",
        t={"cache.1.value": cache.layers[1].values},
    ).passed
    with pytest.warns(UserWarning, match="cache=True records"), db.capture(model, "bare"):
        model(ids)
