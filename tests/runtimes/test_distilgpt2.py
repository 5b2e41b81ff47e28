import copy

import pytest

import tensorql as tql

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore:left out")]

MODEL = "distilbert/distilgpt2"
FAULTY = "transformer.h.3.mlp.act"
FIRST_FAULT = "diff ref act having born limit 1"


@pytest.fixture(scope="module")
def reference():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    batch = tokenizer("The port gives fluent text, yet its logits are off.", return_tensors="pt")
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL).eval(), batch


def compare(store, reference, ref_dtype, act_dtype, fault):
    db, (model, batch) = tql.connect(store), reference
    for name, dtype in (("ref", ref_dtype), ("act", act_dtype)):
        run = copy.deepcopy(model).to(getattr(torch, dtype))
        if fault and name == "act":
            run.set_submodule(FAULTY, torch.nn.ReLU())
        with torch.no_grad(), db.capture(run, name):
            run(**batch)
    return db


@pytest.mark.parametrize(
    "dtypes", [("float32", "float32"), ("float32", "bfloat16"), ("bfloat16", "bfloat16")]
)
def test_a_swapped_activation_is_named(tmp_path, reference, dtypes):
    db = compare(tmp_path / "store", reference, *dtypes, fault=True)
    assert [row["name"] for row in db.query(FIRST_FAULT).rows] == [FAULTY]
    summary = db.query("diff ref act").summary
    assert (summary["origins"][0], summary["order"]) == (FAULTY, "execution")
    later = db.query("diff ref act where layer = 5 select born")
    assert later.summary["origins"] == [] and not any(row["born"] for row in later.rows)


def test_a_correct_bfloat16_run_is_not_blamed(tmp_path, reference):
    db = compare(tmp_path / "store", reference, "float32", "bfloat16", fault=False)
    assert db.query(FIRST_FAULT).rows == []
    summary = db.query("diff ref act").summary
    assert (summary["verdict"], summary["origins"]) == ("rounding", [])
    assert summary["differs"] > 0
