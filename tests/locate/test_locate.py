import copy
import os

import numpy as np
import pytest

import tensorql as tql
from tensorql.output.formats import FORMATS, render

torch = pytest.importorskip("torch")
nn = torch.nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.act, self.down = (
            nn.LayerNorm(16),
            nn.Linear(16, 32),
            nn.GELU(),
            nn.Linear(32, 16),
        )
        self.gain = 1.0

    def forward(self, x):
        hidden = self.act(self.up(self.norm(x)))
        return x + self.down(hidden if self.gain == 1 else hidden * self.gain)


@pytest.fixture
def reference():
    torch.manual_seed(0)
    return nn.Sequential(Block(), Block(), nn.Linear(16, 8)).eval()


@pytest.fixture
def x():
    return torch.randn(24, 16, generator=torch.Generator().manual_seed(1))


def faulty(reference, dtype):
    port = copy.deepcopy(reference).to(dtype)
    port[0].norm.eps, port[0].gain, port[1].act = 0.1, 1.2, nn.SiLU()
    port[2].weight.data[3] *= -1
    return port


def changes(result):
    return {row["name"]: row["change"] for row in result.rows}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_every_fault_is_named_with_what_differs(reference, x, dtype):
    result = tql.locate(reference, faulty(reference, dtype), (x,))
    found = changes(result)
    assert list(found) == result.summary["origins"] == ["0.norm", "0.down:input", "1.act", "2"]
    assert found["0.norm"] == "eps is 0.1, not 1e-05"
    assert found["0.down:input"] == "in the code of 0 itself: gain is 1.2, not 1"
    assert found["1.act"] == "it is a SiLU, not a GELU"
    assert found["2"].startswith("weight differs") and "index 3 of axis 0" in found["2"]
    assert [row["cause"] for row in result.rows][1::2] == ["scaled", "localized"]
    assert (result.summary["verdict"], result.passed, result.warnings) == ("fault", False, [])
    assert "fault: error is born in 4 places" in str(result) and "0.norm" in result._repr_html_()
    assert all("1.act" in render(result._answer, format) for format in FORMATS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_a_correct_port_passes_either_way_round(reference, x, dtype):
    port = copy.deepcopy(reference).to(dtype)
    for result in (tql.locate(reference, port, x), tql.locate(port, reference, x)):
        assert (result.passed, result.rows) == (True, [])
        assert result.summary["verdict"] == ("equal" if dtype is torch.float32 else "rounding")
    assert not os.listdir()


def test_an_ill_conditioned_step_is_not_blamed():
    class Variance(nn.Module):
        def forward(self, x):
            return (x * x).mean(-1) - x.mean(-1) ** 2

    class Reversed(Variance):
        def forward(self, x):
            return super().forward(x.flip(-1))

    x = torch.randn(256, 64, generator=torch.Generator().manual_seed(0)) + 30
    result = tql.locate(Variance(), Reversed(), (x,))
    assert result.summary["output_rel_l2"] > 3e-5
    assert result.summary["verdict"] == "rounding"


def test_a_kernel_that_rounds_more_is_still_rounding():
    class Eager(nn.Module):
        def forward(self, x):
            return (x @ x.flip(-1).T).softmax(-1)

    class Fused(Eager):
        def forward(self, x):
            return super().forward(x.float()).to(x.dtype)

    x = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    result = tql.locate(Fused(), Eager(), (x,))
    assert result.summary["output_rel_l2"] > 3 * 2**-9 and result.summary["verdict"] == "rounding"


def test_neither_model_nor_argument_is_changed(x):
    reference = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(16), nn.Dropout(0.5))
    port = copy.deepcopy(reference).to(torch.bfloat16)
    before, random_state = copy.deepcopy((reference, port, x)), torch.get_rng_state()
    result = tql.locate(reference, port, (x,))
    assert tql.diff(before, (reference, port, x), expect="bitwise").passed
    assert torch.equal(random_state, torch.get_rng_state()) and reference.training
    assert result.passed and "training mode" in result.warnings[0]


def test_functions_as_steps(reference, x):
    port = copy.deepcopy(reference)
    reference[1].gain, port[1].gain, port[0].gain = 2, 3, 1.2
    assert tql.locate(reference, port, (x,), ops=True).summary["origins"] == ["0.down:input", "1:mul"]


def chain(x, tap, scale=1.0, dtype=np.float32):
    hidden = tap("exp", np.exp(x.astype(dtype)))
    for _ in range(2):
        hidden = tap("root", np.sqrt(hidden * dtype(scale)))
    return hidden + 1


def test_functions_that_take_tap():
    x = np.linspace(-2, 2, 500)
    assert (
        tql.locate(chain, lambda x, tap: chain(x, tap, dtype=np.float16), (x,)).summary["verdict"]
        == "rounding"
    )
    result = tql.locate(chain, lambda x, tap: chain(x, tap, scale=4), (x,))
    assert [(row["name"], row["cause"]) for row in result.rows] == [("root", "scaled"), ("root@1", "scaled")]


def test_a_recorded_reference_and_kept_runs(reference, x):
    db = tql.connect()
    with db.capture(reference, "ref"):
        reference(x)
    port = faulty(reference, torch.bfloat16)
    for given in ("ref", db["ref"]):
        assert tql.locate(given, port, (x,)).summary["origins"] == ["0.norm", "0.down", "1.act", "2"]
    assert list(db) == ["ref"]
    assert tql.locate("ref", copy.deepcopy(reference).half(), (x,)).passed
    kept = tql.locate(reference, port, (x,), store=db)
    again = db.query("diff locate_reference locate_replayed")
    assert again.summary["origins"] == kept.summary["origins"] and again.summary["replayed"]
    assert sorted(kept.summary["snapshots"].values()) == sorted(set(db) - {"ref"})


def test_a_nan_is_born_once_and_never_passes(reference, x):
    port = copy.deepcopy(reference)
    port[0].up.bias.data[0] = np.nan
    result = tql.locate(reference, port, (x,))
    assert [(row["name"], row["status"], row["change"]) for row in result.rows] == [
        ("0.up", "nonfinite", "bias has NaN or inf")
    ]
    both = tql.locate(port, port, (x,))
    assert not both.passed and "nonfinite" in both.summary["reason"]


def test_what_cannot_be_decided_fails():
    def taps(names, returns=True):
        def side(x, tap):
            rng = np.random.default_rng(ord(names[0]))
            for name in names:
                tap(name, rng.standard_normal(40))
            return x if returns else None

        return side

    x = np.arange(9.0)
    for sides, reason in (
        ((taps("abcdef"), taps("uvwxyz")), "only 1 of 7"),
        ((taps("abcdef", False), taps("abcdef", False)), "no element of any result"),
    ):
        result = tql.locate(*sides, (x,))
        assert (result.passed, result.summary["verdict"], result.rows) == (False, "undecided", [])
        assert reason in result.summary["reason"] and reason in str(result)


def test_errors_that_only_add_up_are_not_passed():
    def drifting(x, tap, factor=1.0):
        for _ in range(100):
            x = tap("step", (x * np.float32(factor)).astype(np.float16))
        return x

    result = tql.locate(drifting, lambda x, tap: drifting(x, tap, 1.0006), (np.linspace(1, 2, 64),))
    assert not result.passed and "end to end" in result.summary["reason"]


@pytest.mark.parametrize(
    ("sides", "message"),
    [
        ((chain, {"w": 1.0}), "cannot run a dict"),
        (({"w": 1.0}, chain), "no execution order"),
    ],
)
def test_what_cannot_be_a_side(sides, message):
    with pytest.raises(tql.TensorQLError, match=message):
        tql.locate(*sides, (np.ones(2),))


@pytest.mark.heavy
def test_generate_with_a_fault_that_needs_the_cache():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 50, "initializer_range": 0.2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=2, eos_token_id=None)
    reference = transformers.LlamaForCausalLM(config).eval()
    port, call = (
        copy.deepcopy(reference).to(torch.bfloat16),
        {"inputs": torch.tensor([[3, 9, 4]]), "max_new_tokens": 4},
    )
    assert tql.locate(reference.generate, port.generate, kwargs=call).summary["verdict"] == "rounding"

    def forget(module, args, kwargs):
        return args, {
            key: None if isinstance(item, transformers.Cache) else item for key, item in kwargs.items()
        }

    port.model.layers[1].self_attn.register_forward_pre_hook(forget, with_kwargs=True)
    rows = tql.locate(reference.generate, port.generate, kwargs=call).rows
    assert [(row["name"], row["step"]) for row in rows] == [("model.layers.1.self_attn:attention", 1)]
