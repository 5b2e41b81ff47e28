import copy

import pytest

import tensorql as tql

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.heavy, pytest.mark.models, pytest.mark.filterwarnings("ignore:left out")]

MODEL = "HuggingFaceTB/SmolLM2-135M"
TEXT = (
    "The port runs and gives fluent text, yet its logits are off by a few percent, and nobody can say which "
    "of the thirty layers is to blame for that, or why it is so."
)


@pytest.fixture(scope="module")
def reference():
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()


@pytest.fixture(scope="module")
def ids():
    return transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids[:, :32]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_five_faults_at_once_and_nothing_else(reference, ids, dtype):
    from support.port_faults import with_five_faults

    port, db = with_five_faults(reference, dtype), tql.connect()
    places = ["0.input_layernorm", "4.self_attn.o_proj", "9.mlp.act_fn", "20.mlp.down_proj"]
    names = [f"model.layers.{place}" for place in (*places, "25.post_attention_layernorm")]
    rows = tql.locate(reference, port, (ids,)).rows
    assert [row["name"].replace(":attention", ".o_proj") for row in rows] == names
    assert "scaling is 0.1375, not 0.125" in rows[1]["change"]
    assert [row["cause"] for row in rows[3:]] == ["localized", "scaled"]
    for name, model, replay in (("ref", reference, None), ("act", port, "ref")):
        with torch.no_grad(), db.capture(model, name, replay=replay):
            model(ids)
    flagged = {row["name"]: row["born"] for row in db.query("diff ref act having born").rows}
    assert list(flagged) == names
    # From the type alone, 3% after a residual sum in bfloat16 is too near rounding to call.
    assert list(flagged.values()) == [True] * 4 + [True if dtype is torch.float32 else None]


def test_eager_bfloat16_against_sdpa_is_rounding(reference, ids):
    port, db = copy.deepcopy(reference).to(torch.bfloat16), tql.connect()
    port.set_attn_implementation("eager")
    assert tql.locate(reference, port, (ids,)).summary["verdict"] == "rounding"
    for name, model, replay in (("ref", reference, None), ("free", port, None), ("replayed", port, "ref")):
        with torch.no_grad(), db.capture(model, name, replay=replay):
            model(ids)
    for name in ("free", "replayed"):
        assert str(db.query(f"diff ref {name}")).splitlines()[-1].startswith("rounding · ")
    order = list(db["free"])
    assert order.index("model.layers.0.self_attn:1") < order.index("model.layers.0.self_attn.o_proj")
