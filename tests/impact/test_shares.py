"""`tql.impact` against the truth, which is found by changing and restoring one tensor at a time."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
from support.commands import tensorql

import tensorql as tql

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
nn = torch.nn

from support import llama_cpp, zoo  # noqa: E402
from support.impacts import distance, quantised, rounded, true_impacts  # noqa: E402


@pytest.fixture
def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 32), nn.GELU(), nn.Linear(32, 8))


X = torch.randn(64, 16, generator=torch.Generator().manual_seed(1))


def impacts(result):
    return {row["name"]: row["impact"] for row in result.rows}


@pytest.mark.parametrize(
    ("name", "measure"),
    [("llama", "kl"), ("gpt2", "kl"), ("bert", "squared_error"), ("vit", "squared_error")],
)
def test_each_share_is_the_mean_of_changing_and_of_restoring_its_tensor(name, measure):
    model, inputs = zoo.tiny(name)
    port = quantised(model, 8)
    total, truth = true_impacts(model, port.state_dict(), inputs)
    result = tql.impact(model, port, kwargs=inputs)
    assert result.summary["measure"] == measure and result.summary["adds_up"]
    assert result.summary["total"] == pytest.approx(total, rel=1e-3)
    assert sum(row["impact_pct"] for row in result.rows) == pytest.approx(100, abs=0.5)
    expected = {name: truth.get(name, 0) for name, _ in model.named_parameters()}
    found = {name: impact for name, impact in impacts(result).items() if impact or name in expected}
    assert found == pytest.approx(expected, abs=0.003 * total)
    assert list(found.values()) == sorted(found.values(), reverse=True)


def test_small_shares_are_right_beside_one_that_bends(mlp):
    mlp[4].weight.data *= 30
    weights = quantised(mlp, 8).state_dict()
    weights["4.weight"] = weights["4.weight"].roll(1, 0)

    class Classifier(nn.Sequential):
        def forward(self, x):
            return transformers.modeling_outputs.ImageClassifierOutput(logits=super().forward(x))

    model = Classifier(*mlp)
    total, truth = true_impacts(model, weights, {"x": X})
    found = impacts(tql.impact(model, weights, (X,)))
    assert found["4.weight"] == pytest.approx(total, rel=0.04)
    for name in ("0.weight", "2.weight"):
        assert found[name] == pytest.approx(truth[name], rel=0.05)


def test_a_large_error_that_reaches_no_output_costs_nothing(mlp):
    mlp[2].weight.data[:, :8] = 0
    weights = copy.deepcopy(mlp.state_dict())
    weights["0.weight"][:8] *= -3
    weights["4.weight"] *= 1.01
    first, *rest = tql.impact(mlp, weights, (X,)).rows
    assert (first["name"], first["storage"], first["nbytes"]) == ("4.weight", "float32", 8 * 32 * 4)
    assert first["impact_pct"] == pytest.approx(100, abs=0.01) and first["rel_l2"] == pytest.approx(
        0.01, 1e-3
    )
    assert max(row["rel_l2"] for row in rest) > 1


def test_equal_weights(mlp):
    result = tql.impact(mlp, mlp.state_dict(), X)
    assert result.summary["total"] == 0 and result.summary["adds_up"] and set(impacts(result).values()) == {0}


def test_batches_count_by_their_tokens_and_give_a_standard_error():
    model, _ = zoo.tiny("llama")
    port = quantised(model, 10)  # No effect bends at this size, so each call finds its shares alike.
    ids = torch.randint(3, 128, (6, 16))
    whole = tql.impact(model, port, (ids,))
    parts = tql.impact(model, port, batches=iter([ids[:1], (ids[1:4],), {"input_ids": ids[4:]}]))
    assert impacts(parts) == pytest.approx(impacts(whole), abs=1e-3 * whole.summary["total"])
    assert (parts.summary["batches"], whole.rows[0]["impact_se"]) == (3, None)
    each = [tql.impact(model, port, (row[None],)) for row in ids]
    rows = tql.impact(model, port, batches=ids.split(1))
    shares = [impacts(one)[rows.rows[0]["name"]] for one in each]
    assert rows.rows[0]["impact_se"] == pytest.approx(np.std(shares, ddof=1) / 6**0.5, rel=1e-3)
    totals = [one.summary["total"] for one in each]
    assert rows.summary["total_se"] == pytest.approx(np.std(totals, ddof=1) / 6**0.5, rel=1e-3)


def test_a_loss_of_the_users(mlp):
    port = quantised(mlp, 6)
    labels = torch.arange(64) % 8

    def task(output):
        return nn.functional.cross_entropy(output, labels)

    result = tql.impact(mlp, port, (X,), loss=task)
    assert result.summary["total"] == pytest.approx((task(port(X)) - task(mlp(X))).item(), abs=1e-6)
    assert result.summary["explained"] == pytest.approx(result.summary["total"], rel=0.05)
    squared = tql.impact(mlp, port, (X,), loss=nn.MSELoss()).summary["total"]
    assert squared == pytest.approx(nn.functional.mse_loss(port(X), mlp(X)).item(), rel=1e-4)
    divergence = nn.functional.kl_div(port(X).log_softmax(1), mlp(X).softmax(1), reduction="batchmean")
    assert tql.impact(mlp, port, (X,), loss="kl").summary["total"] == pytest.approx(
        divergence.item(), rel=0.02
    )


def test_a_far_fine_tune_takes_more_points(mlp):
    mlp[1] = mlp[3] = nn.Tanh()
    tuned = {name: each * (1 if name.startswith("4") else 30) for name, each in mlp.state_dict().items()}
    summary = tql.impact(mlp, tuned, (X,), loss="kl").summary
    assert summary["adds_up"] and summary["points"] > 2


def test_a_fine_tune_of_a_batch_norms_statistics():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1))
    tuned = copy.deepcopy(model)
    images = torch.randn(4, 3, 12, 12)
    tuned(images + 1)
    result = tql.impact(model, tuned, (images,))
    assert {name for name, impact in impacts(result).items() if impact} == {"1.running_mean", "1.running_var"}
    assert model.training and result.summary["adds_up"]
    with torch.no_grad():
        assert result.summary["total"] == pytest.approx(
            distance(tuned.eval()(images), model.eval()(images)), 1e-3
        )


def test_channels_that_awq_has_rescaled_get_no_share():
    model, inputs = zoo.tiny("llama")
    port = copy.deepcopy(model)
    for layer in port.model.layers:
        factors = torch.rand(64).mul(3).sub(1.5).exp()
        layer.post_attention_layernorm.weight /= factors
        for linear in (layer.mlp.gate_proj, layer.mlp.up_proj):
            linear.weight.copy_(rounded(linear.weight * factors, 7))
    plain = {name: each for name, each in port.state_dict().items() if "mlp" in name}
    for name, norm in model.state_dict().items():
        for part in ("gate_proj", "up_proj") if "post_attention" in name else ():
            plain[name.replace("post_attention_layernorm", f"mlp.{part}")] = plain[
                name.replace("post_attention_layernorm", f"mlp.{part}")
            ] * (port.state_dict()[name] / norm)
    total, truth = true_impacts(model, plain, inputs)
    result = tql.impact(model, port, kwargs=inputs)
    assert result.summary["total"] == pytest.approx(total, rel=0.01) and result.summary["adds_up"]
    assert {name: each for name, each in impacts(result).items() if each} == pytest.approx(
        truth, abs=0.04 * total
    )
    assert "rescales the channels" in result.warnings[0]
    # Without the norm's half, the factors are the fault itself.
    port.model.layers[0].post_attention_layernorm.weight.copy_(
        model.model.layers[0].post_attention_layernorm.weight
    )
    broken = tql.impact(model, port, kwargs=inputs)
    assert broken.summary["total"] > 100 * total
    assert sum(row["impact_pct"] for row in broken.rows if row["layer"] == 0) == pytest.approx(100, abs=5)
    assert "of 3 tensors to no effect" in broken.warnings[0]


def test_shares_that_only_offset_each_other_are_said_to(mlp):
    weights = copy.deepcopy(mlp.state_dict())
    weights["2.bias"] += 0.3
    mlp[3] = nn.Identity()
    weights["4.bias"] = mlp[4].bias.data - 0.98 * mlp[4].weight.data @ torch.full((32,), 0.3)
    result = tql.impact(mlp, weights, (X,))
    assert result.rows[0]["impact_pct"] > 1000 and "offset each other" in result.warnings[0]


def test_a_mask_counts_when_it_is_passed_by_position():
    model, inputs = zoo.tiny("llama")
    port = quantised(model, 6)
    assert not inputs["attention_mask"].all()
    total = tql.impact(model, port, (inputs["input_ids"], inputs["attention_mask"])).summary["total"]
    assert total == tql.impact(model, port, kwargs=inputs).summary["total"]


def test_settings_that_differ_are_named_and_another_model_is_refused():
    model, inputs = zoo.tiny("llama")
    port = copy.deepcopy(model)
    port.save_pretrained("same")
    port.config.hidden_act = "relu"
    port.save_pretrained("other")
    same = tql.impact(model, "same", kwargs=inputs)
    assert not same.warnings and same.summary["total"] == 0
    assert "hidden_act is 'relu', not 'silu'" in tql.impact(model, "other", kwargs=inputs).warnings[0]
    with pytest.raises(tql.TensorQLError, match="another model"):
        tql.impact(model, {"lm_head.weight": model.lm_head.weight, **dict.fromkeys("abc", X)}, kwargs=inputs)


def test_a_picture_shows_the_shares_by_layer():
    pytest.importorskip("matplotlib")
    model, inputs = zoo.tiny("llama")
    tql.impact(model, quantised(model, 6), kwargs=inputs, into="shares.svg")
    assert "impact_pct by layer" in Path("shares.svg").read_text()


def test_what_flipped_routers_cost_is_said_to_be_unexplained():
    model, inputs = zoo.tiny("mixtral")
    weights = {
        name: rounded(each, 3) if name.endswith("gate.weight") else each
        for name, each in model.state_dict().items()
    }
    result = tql.impact(model, weights, kwargs=inputs)
    assert not result.summary["adds_up"] and "router" in result.warnings[0]


def test_the_model_is_left_as_it_was():
    model, inputs = zoo.tiny("gpt2")
    model.bfloat16().train().requires_grad_()
    port = quantised(model, 6)
    before = [(each, each.data_ptr(), each.detach().clone()) for each in model.parameters()]
    state = torch.get_rng_state()
    with torch.inference_mode():
        total = tql.impact(model, port, kwargs=inputs).summary["total"]

    def interrupt(output):
        if output.logits.requires_grad:
            raise KeyboardInterrupt
        return output.logits.mean()

    with pytest.raises(KeyboardInterrupt):
        tql.impact(model, port, kwargs=inputs, loss=interrupt)
    assert torch.equal(state, torch.get_rng_state()) and model.training
    for each, (old, address, values) in zip(model.parameters(), before, strict=True):
        assert each is old and each.data_ptr() == address and torch.equal(each, values) and each.grad is None
    assert model.lm_head.weight is model.transformer.wte.weight
    # It was measured in float32, and without dropout.
    with torch.no_grad():
        outputs = [each.float().eval()(**inputs) for each in (port, model)]
    assert total == pytest.approx(distance(*outputs, inputs["attention_mask"]), rel=1e-3)


def test_a_tied_weight_has_one_row_unless_the_form_parts_it():
    model, inputs = zoo.tiny("gpt2")
    weights = quantised(model, 6).state_dict()
    assert "lm_head.weight" not in impacts(tql.impact(model, weights, kwargs=inputs))
    weights["transformer.wte.weight"] = model.lm_head.weight
    found = impacts(tql.impact(model, weights, kwargs=inputs))
    assert found["lm_head.weight"] > 0 == found["transformer.wte.weight"]


def test_renamed_transposed_and_fused_weights():
    model, inputs = zoo.tiny("llama")
    weights = quantised(model, 6).state_dict()
    other = {name.replace("model.layers", "blocks"): each for name, each in weights.items()}
    for layer in range(2):
        parts = [other.pop(f"blocks.{layer}.mlp.{part}_proj.weight") for part in ("gate", "up")]
        other[f"blocks.{layer}.mlp.both.weight"] = torch.cat(parts)
        other[f"blocks.{layer}.mlp.down_proj.weight"] = other[f"blocks.{layer}.mlp.down_proj.weight"].T
    found, expected = (tql.impact(model, each, kwargs=inputs) for each in (other, weights))
    assert found.rows == expected.rows and not found.warnings


def test_tensors_that_only_one_side_has(mlp):
    weights = quantised(mlp, 6).state_dict()
    del weights["2.bias"]
    weights["head.weight"] = torch.randn(3, 5)
    result = tql.impact(mlp, weights, (X,))
    assert (result.rows[0]["name"], result.rows[0]["impact"]) == ("2.bias", None)
    assert "'2.bias'" in result.warnings[0] and "'head.weight'" in result.warnings[1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda weights: weights["2.weight"][3].fill_(torch.nan),
            "'2.weight' has NaN or inf in the checkpoint",
        ),
        (
            lambda weights: weights.update({"2.weight": torch.randn(30, 64)}),
            r"'2.weight' has the shape \[30, 64\]",
        ),
        (lambda weights: weights["2.weight"].mul_(1e30), "the squared_error is inf"),
        (
            lambda weights: (weights.clear(), weights.update({"a.lora_A.weight": torch.ones(2, 3)})),
            "no tensor of",
        ),
    ],
)
def test_broken_weights_are_an_error(mlp, change, message):
    weights = copy.deepcopy(mlp.state_dict())
    change(weights)
    with pytest.raises(tql.TensorQLError, match=message):
        tql.impact(mlp, weights, (X,))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "can do without inputs"),
        ({"batches": []}, "nothing to measure"),
        ({"batches": X}, "several batches"),
        ({"args": X, "text": "words"}, "only one of"),
        ({"text": "words"}, "needs a transformers model"),
        ({"args": X, "loss": "cosine"}, "unknown loss"),
        ({"args": X, "loss": lambda output: output}, "one number"),
        ({"args": X, "budget": "1MB"}, "several forms"),
        ({"args": X, "recipe": "recipe.json"}, "needs a budget"),
    ],
)
def test_bad_options(mlp, options, message):
    with pytest.raises(tql.TensorQLError, match=message):
        tql.impact(mlp, quantised(mlp, 6), **options)


def test_rows_can_be_grouped_and_plotted():
    model, inputs = zoo.tiny("llama")
    result = tql.impact(model, quantised(model, 6), kwargs=inputs)
    db = tql.connect()
    rows = db.query("from $r group by layer select layer, sum(impact) as cost", r=result).rows
    assert {row["layer"] for row in rows} == {0, 1, None}
    assert sum(row["cost"] for row in rows) == pytest.approx(result.summary["explained"])
    assert "sum(impact) by pattern" in str(
        db.query("plot from $r group by pattern select pattern, sum(impact)", r=result)
    )


def test_the_command():
    folder = llama_cpp.save_tiny_model("llama", "base", dtype="float32")
    quantised(transformers.AutoModelForCausalLM.from_pretrained(folder), 5).save_pretrained("small")
    words = "A text, as some editors save it.\r\nIt has two lines. " * 30
    Path("marked.txt").write_bytes(words.encode("utf-8-sig"))
    Path("plain.txt").write_bytes(words.replace("\r", "").encode())
    answers = [
        tensorql("impact", "base", "small", "--text", name, "--format", "json")
        for name in ("marked.txt", "plain.txt")
    ]
    marked, plain = (json.loads(out) for _, out, _ in answers)
    assert answers[0][0] == 0 and marked["rows"] == plain["rows"] and plain["summary"]["batches"] > 1
    code, out, _ = tensorql("impact", "base", "small", "--report", "impact.html")
    assert code == 0 and "the shares add up to" in out and "8 batches" in out
    assert "lm_head.weight" in Path("impact.html").read_text()
    Path("wide.txt").write_bytes(words.encode("utf-16"))
    code, _, err = tensorql("impact", "base", "small", "--text", "wide.txt")
    assert code == 2 and "not text in UTF-8" in err
