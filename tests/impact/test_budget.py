"""Under a budget, `impact` chooses a form for each tensor, and writes a recipe."""

import itertools
import json
import os
from pathlib import Path

import numpy as np
import pytest
from support import llama_cpp
from support.commands import tensorql

import tensorql as tql

torch = pytest.importorskip("torch")
nn = torch.nn

from support import zoo  # noqa: E402
from support.impacts import distance  # noqa: E402

from tensorql.impact.budget import _cheapest  # noqa: E402


@pytest.mark.parametrize("seed", range(20))
def test_the_choice_is_the_best_of_all_that_fit(seed):
    rng = np.random.default_rng(seed)
    costs = rng.random((6, 3))
    sizes = rng.integers(1, 1000, (6, 3))
    room = int(rng.integers(sizes.min(1).sum(), sizes.max(1).sum() + 300))
    rows = np.arange(6)
    fitting = [each for each in itertools.product(range(3), repeat=6) if sizes[rows, each].sum() <= room]
    numbers = _cheapest(costs, sizes, room)
    assert sizes[rows, numbers].sum() <= room
    assert costs[rows, numbers].sum() == pytest.approx(min(costs[rows, each].sum() for each in fitting))
    assert (sizes * 10**7)[rows, _cheapest(costs, sizes * 10**7, room * 10**7)].sum() <= room * 10**7


class Sum(nn.Module):
    def __init__(self):
        super().__init__()
        self.faint, self.loud = (nn.Linear(32, 32, bias=False) for _ in range(2))

    def forward(self, x):
        return self.faint(x) / 100 + self.loud(x)


@pytest.fixture
def case():
    torch.manual_seed(0)
    model = Sum()
    types = torch.float8_e5m2, torch.bfloat16
    return (
        model,
        [{name: each.to(dtype) for name, each in model.state_dict().items()} for dtype in types],
        torch.randn(64, 32),
    )


def test_the_bytes_go_to_the_tensor_that_matters(case):
    model, forms, x = case
    result = tql.impact(model, forms, batches=iter(x.split(16)), budget="3KiB", recipe="recipe.json")
    chosen = {row["name"]: row["storage"] for row in result.rows}
    assert chosen == {"faint.weight": "float8_e5m2", "loud.weight": "bfloat16"}
    recipe = json.loads(Path("recipe.json").read_text())
    assert recipe["nbytes"] == result.summary["nbytes"] == 3072
    assert {name: each["storage"] for name, each in recipe["tensors"].items()} == chosen
    mixed = Sum()
    mixed.load_state_dict(
        {"faint.weight": forms[0]["faint.weight"].float(), "loud.weight": forms[1]["loud.weight"].float()}
    )
    with torch.no_grad():
        assert result.summary["total"] == pytest.approx(distance(mixed(x), model(x)), rel=1e-3)


def test_a_form_is_judged_by_its_own_shares_where_the_batches_agree(case):
    model, _, x = case
    x[:, :16] = 0
    own = model.state_dict()
    noise = torch.randn(32, 32) * (torch.arange(32) < 16) * own["loud.weight"].std()
    unseen, seen = ({**own, "loud.weight": own["loud.weight"] + each} for each in (noise, noise.flip(1) / 2))
    rows = tql.impact(model, [seen, unseen], batches=x.split(4), budget="1MB").rows
    assert [row["form"] for row in rows if row["name"] == "loud.weight"] == ["form 1"]


class Gated(nn.Module):
    """While `gate` is broken, no error of `value` shows."""

    def __init__(self):
        super().__init__()
        self.gate, self.value, self.faint = (nn.Parameter(torch.ones(64)) for _ in range(3))

    def forward(self, x):
        return x * ((self.gate > 0.95) * (self.value - 1) + self.gate + self.faint / 10)


def test_a_choice_is_made_again_when_one_error_has_hidden_another():
    model = Gated()
    values = {"gate": 0.0, "value": 1.5, "faint": 1.5}
    coarse = {name: torch.full((64,), value).to(torch.float8_e5m2) for name, value in values.items()}
    result = tql.impact(model, [coarse, model.state_dict()], (torch.ones(2, 64),), budget=64 * 9)
    assert [row["name"] for row in result.rows if row["form"] == "form 0"] == ["faint"]


def test_tensors_that_are_rescaled_together_take_one_form():
    model, inputs = zoo.tiny("llama")
    own = model.state_dict()
    rescaled = dict(own)
    for layer in range(2):
        factors = torch.rand(64).mul(3).sub(1.5).exp()
        norm = f"model.layers.{layer}.post_attention_layernorm.weight"
        rescaled[norm] = own[norm] / factors
        for name in (f"model.layers.{layer}.mlp.{part}_proj.weight" for part in ("gate", "up")):
            rescaled[name] = own[name] * factors
    forms = [{name: each.bfloat16() for name, each in rescaled.items()}, own]
    size = sum(each.numel() for each in own.values())
    summary = tql.impact(model, forms, kwargs=inputs, budget=3 * size).summary
    assert summary["total"] < summary["totals"]["form 0"] / 2


def test_several_forms_without_a_budget_each_have_their_rows(case):
    model, forms, x = case
    result = tql.impact(model, forms, (x,))
    assert [row["form"] for row in result.rows] == ["form 0"] * 2 + ["form 1"] * 2
    assert result.summary["totals"]["form 1"] == tql.impact(model, forms[1], (x,)).summary["total"]


def test_refusals_come_before_anything_is_written(case):
    model, forms, x = case
    with pytest.raises(tql.TensorQLError, match="the smallest choice takes 2.0 KiB"):
        tql.impact(model, forms, (x,), budget=2047, recipe="recipe.json")
    with pytest.raises(tql.TensorQLError, match="GGUF"):
        tql.impact(model, forms, (x,), budget="3KiB", recipe="recipe.txt")
    torch.save(forms[0], "coarse.json")
    with pytest.raises(tql.TensorQLError, match="cannot write 'coarse.json'"):
        tql.impact(model, ["coarse.json", forms[1]], (x,), budget="1MB", recipe="coarse.json")
    assert os.listdir() == ["coarse.json"]


@pytest.mark.heavy
@pytest.mark.skipif(not llama_cpp.IS_INSTALLED, reason="needs llama.cpp")
@pytest.mark.parametrize("name", ["llama", "qwen3", "mixtral"])
def test_llama_quantize_makes_the_file_that_was_measured(name):
    gguf = pytest.importorskip("gguf")
    folder = llama_cpp.save_tiny_model(name, "model")
    llama_cpp.convert([{"model": folder, "out": "model.gguf"}])
    forms = [llama_cpp.quantize("model.gguf", kind, "--pure") for kind in ("Q4_0", "Q5_0", "Q8_0")]
    budget = (os.path.getsize(forms[0]) + os.path.getsize(forms[2])) // 2
    Path("ids.json").write_text(json.dumps(list(range(5, 105))))
    given = "--inputs", "ids.json", "--format", "json"
    code, out, err = tensorql(
        "impact", folder, *forms, "--budget", str(budget), "--recipe", "recipe.txt", *given
    )
    assert code == 0, err
    chosen = json.loads(out)
    made = llama_cpp.quantize("model.gguf", "Q8_0", "--tensor-type-file", "recipe.txt", out="mixed.gguf")
    assert (
        0.99 * chosen["summary"]["nbytes"] <= os.path.getsize(made) <= chosen["summary"]["nbytes"] <= budget
    )
    assert len({row["storage"] for row in chosen["rows"]}) > 2
    measured = json.loads(tensorql("impact", folder, made, *given)[1])
    assert measured["summary"]["total"] == pytest.approx(chosen["summary"]["total"], rel=1e-4)
    in_file = sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(made).tensors)
    assert sum(row["nbytes"] for row in measured["rows"]) == in_file
