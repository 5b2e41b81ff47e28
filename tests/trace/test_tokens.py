"""`diff` and `why` line up recorded runs by token."""

import numpy as np
import pytest

import tensorql as tql

TABLE = np.random.default_rng(0).normal(size=(50, 12)).astype(np.float32)
SEQUENCES = [[4, 9, 9, 30, 2], [4, 17, 8], [11, 3, 25, 6]]


def steps_of(ids):
    """These steps have the tokens on different axes."""
    hidden = TABLE[ids]
    return {
        "embed": hidden,
        "heads": np.tanh(hidden).reshape(*ids.shape, 3, 4).transpose(0, 2, 1, 3),
        "flat": np.sin(hidden).reshape(-1, 12),
        "channels": np.cos(hidden).transpose(0, 2, 1),
    }


def write(db, name, batches, spoil=lambda name, step, values: values):
    with db.writer(name) as writer:
        for step, (ids, mask) in enumerate(batches):
            writer.add("input:input_ids", ids, step=step, kind="input")
            if mask is not None:
                writer.add("input:attention_mask", mask, step=step, kind="input")
            for key, values in steps_of(ids).items():
                writer.add(key, spoil(key, step, values.copy()), step=step, kind="output")


def padded(is_left, order=(0, 1, 2)):
    ids, mask = np.zeros((2, 3, 5), int)
    for row, number in enumerate(order):
        place = slice(5 - len(SEQUENCES[number]), 5) if is_left else slice(len(SEQUENCES[number]))
        ids[row, place] = SEQUENCES[number]
        mask[row, place] = 1
    return [(ids, mask)]


def in_chunks(size):
    ((ids, mask),) = padded(is_left=True)
    return [(ids[:, at : at + size], mask[:, : at + size]) for at in range(0, 5, size)]


LAYOUTS = {
    "alone": [(np.array([each]), None) for each in SEQUENCES],
    "left": padded(is_left=True),
    "right": padded(is_left=False, order=(2, 0, 1)),
    "packed": [(np.concatenate(SEQUENCES)[None], None)],
    "chunks": in_chunks(2),
    "decode": in_chunks(1),
}


@pytest.fixture
def db():
    with tql.connect("store.zarr") as connection:
        yield connection


@pytest.mark.parametrize("act", LAYOUTS)
@pytest.mark.parametrize("ref", ["alone", "left"])
def test_every_layout_holds_the_same_values(db, ref, act):
    write(db, "ref", LAYOUTS[ref])
    write(db, "act", LAYOUTS[act])
    assert db.query("diff ref act with align = true expect bitwise").passed
    result = db.query("diff ref act with align = true select name, n_compared")
    if ref != act:
        assert result.rows == [
            {"name": name, "n_compared": 12 * 12} for name in steps_of(np.zeros((1, 1), int))
        ]
        assert result.summary["by_token"].startswith("12 tokens in") and ";" not in result.summary["by_token"]


@pytest.mark.parametrize("value", [5.0, np.nan])
@pytest.mark.parametrize("verb", ["diff ref act with align = true", "why ref act"])
def test_the_first_module_and_its_positions_are_named(db, verb, value):
    def spoil(name, step, values):
        if name == "heads" and step >= 3:
            values[2, 1] = value
        return values

    write(db, "ref", LAYOUTS["alone"])
    write(db, "act", LAYOUTS["decode"], spoil)
    result = db.query(verb)
    assert (result.summary["verdict"], result.summary["origins"]) == ("fault", ["heads"])
    assert result.summary["reason"] == "the error lies at positions 2 to 3 of sequence 2"


def test_without_align_other_shapes_fail_a_gate_and_blame_nothing(db):
    write(db, "ref", LAYOUTS["alone"])
    write(db, "act", LAYOUTS["left"])
    summary = db.query("diff ref act").summary
    assert (summary["verdict"], summary["origins"]) == ("undecided", []) and "align = true" in summary[
        "reason"
    ]
    assert not db.query("why ref act expect not exception").passed


def test_other_tokens_are_not_aligned(db):
    write(db, "ref", [(np.array([[4, 9, 9, 30]]), None)])
    write(db, "act", [(np.array([[4, 9, 8, 30, 2]]), None)])
    result = db.query("diff ref act with align = true expect status = 'equal'")
    assert not result.passed and "by_token" not in result.summary


def test_a_gate_does_not_pass_tokens_that_the_actual_lacks(db):
    write(db, "ref", LAYOUTS["alone"])
    write(db, "act", [(np.array([SEQUENCES[0][:3]]), None)])
    assert not db.query("diff ref act with align = true expect status = 'equal'").passed
    assert db.query("diff ref act with align = true allow missing expect status = 'equal'").passed
    assert "9 more tokens of the reference not compared" in str(db.query("diff ref act with align = true"))


@pytest.mark.filterwarnings("ignore:left out")
class TestCaptures:
    @pytest.fixture(autouse=True)
    def libraries(self):
        self.torch = pytest.importorskip("torch")
        pytest.importorskip("transformers")
        from support import zoo

        self.tiny = zoo.tiny

    def capture_padded(self, db, name):
        model, _ = self.tiny(name)
        batch = self.torch.randint(3, 128, (2, 12))
        mask = self.torch.ones_like(batch)
        mask[1, :5] = 0
        with db.capture(model, "alone"):
            model(batch[1:, 5:])
        with db.capture(model, "batched"):
            model(batch, attention_mask=mask)
        with db.capture(model, "mended"):
            model(batch, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0))

    def test_left_padding_without_positions_shifts_a_table_of_them(self, db):
        self.capture_padded(db, "gpt2")
        for statement in ("why alone batched", "diff alone batched with align = true"):
            summary = db.query(statement).summary
            assert summary["origins"] == ["transformer.wpe"]
            assert summary["reason"].endswith("positions start at 5, not 0")
        assert db.query("why alone batched").summary["exceptions"] == ["transformer.wpe"]
        assert db.query("why alone mended").summary["verdict"] in ("equal", "rounding")
        assert db.query("diff alone mended with align = true expect rel_l2 < 1e-5").passed

    def test_and_does_no_harm_to_rotary_ones(self, db):
        self.capture_padded(db, "llama")
        result = db.query("diff alone batched with align = true expect rel_l2 < 1e-5")
        assert result.passed and result.summary["verdict"] == "rounding"
        assert "model.rotary_emb" in " ".join(result.warnings)

    def test_generate_with_and_without_a_cache(self, db):
        model, inputs = self.tiny("llama")
        for name in ("cached", "plain"):
            with db.capture(model, name):
                model.generate(inputs["input_ids"][:1, :6], max_new_tokens=3, use_cache=name == "cached")
        assert db.query("diff cached plain with align = true").summary["verdict"] == "rounding"

    def test_generate_against_a_prefill_of_what_it_gave(self, db):
        model, inputs = self.tiny("llama")
        with db.capture(model, "generated"):
            ids = model.generate(inputs["input_ids"][:1, :6], max_new_tokens=5, min_new_tokens=5)
        with db.capture(model, "prefill"):
            model(ids[:, :-1])
        result = db.query("diff prefill generated with align = true select name, shape")
        shapes = {row["name"]: row["shape"] for row in result.rows}
        assert result.summary["verdict"] == "rounding"
        assert shapes["model.norm"] == [1, 10, 64] and shapes["lm_head"] == [1, 5, 128]
