"""`locate` on functions whose steps have other names, layouts and granularity."""

import numpy as np
import pytest

import tensorql as tql

RNG = np.random.default_rng(0)
X = RNG.standard_normal((2, 6, 16)).astype(np.float32)
WEIGHTS = (RNG.standard_normal((4, 16, 16)) / 3).astype(np.float32)
BIASES = (RNG.standard_normal((4, 16)) / 20).astype(np.float32)


def reference(x, tap):
    x = tap("input:x", x, kind="input", inputs=[])
    last = "input:x"
    for layer, (weight, bias) in enumerate(zip(WEIGHTS, BIASES)):
        h = tap(f"{layer}.dense", x @ weight + bias, inputs=[last])
        h = tap(f"{layer}.dropout", h, inputs=[f"{layer}.dense"])
        h = tap(f"{layer}.act", np.tanh(h), inputs=[f"{layer}.dropout"])
        x, last = tap(f"{layer}.sum", x + h, inputs=[f"{layer}.act", last]), f"{layer}.sum"
    return x


def port_with(faults):
    """Channels first, with the batch folded in, and with the product apart from its bias."""

    def port(x, tap):
        h = x.reshape(12, 16).T
        for layer, (weight, bias) in enumerate(zip(WEIGHTS, BIASES)):
            fault = faults.get(layer)
            y = tap("matmul", (weight if fault == "transposed" else weight.T) @ h)
            y = tap("add", y + bias[:, None] * (fault != "bias"))
            if fault != "skipped":
                y = tap("tanh", {"sine": np.sin, "nan": np.log}.get(fault, np.tanh)(y))
            h = tap("residual", h + y * np.float32(1.001 if fault == "scale" else 1))
        return h.T.reshape(2, 6, 16)

    return port


def test_a_sound_port_passes_with_every_step_paired():
    result = tql.locate(reference, port_with({}), X)
    assert result.passed and result.summary["paired"] == 13


@pytest.mark.parametrize(
    ("faults", "origins"),
    [
        ({0: "transposed", 2: "scale"}, ["0.dense", "2.sum"]),
        ({0: "nan", 1: "bias", 3: "sine"}, ["0.act", "1.dense", "3.act"]),
        ({1: "skipped", 2: "sine"}, ["1.act", "2.act"]),
        (dict.fromkeys(range(4), "bias"), ["0.dense", "1.dense", "2.dense", "3.dense"]),
    ],
)
def test_an_early_fault_does_not_spoil_the_pairs_after_it(faults, origins):
    assert tql.locate(reference, port_with(faults), X).summary["origins"] == origins


def test_a_row_also_names_the_step_in_the_port():
    result = tql.locate(reference, port_with({2: "sine"}), X)
    assert [(row["name"], row["port_name"]) for row in result.rows] == [("2.act", "tanh@2")]
    assert "in the port: tanh@2" in str(result)


def test_the_reference_may_be_the_finer_side():
    rows = tql.locate(port_with({1: "sine", 3: "sine"}), reference, X).rows
    assert [row["port_name"] for row in rows] == ["1.act", "3.act"]


def test_names_that_mean_other_steps_are_not_trusted():
    def numbered(copies):
        def function(x, tap):
            last = []
            for at, weight in enumerate([None] * copies + [*WEIGHTS]):
                x, last = (
                    tap(str(at), x if weight is None else x @ weight, op=f"op{at - copies}", inputs=last),
                    [str(at)],
                )
            return x

        return function

    assert tql.locate(numbered(0), numbered(1), X).passed


def test_a_result_in_another_order_is_a_fault():
    def scrambled(x, tap):
        return port_with({})(x, tap).swapaxes(0, 1).reshape(2, 6, 16)

    assert tql.locate(reference, scrambled, X).summary["origins"] == ["output"]


def test_pairing_too_little_is_undecided():
    def unrelated(x, tap):
        for _ in range(12):
            tap("noise", np.cos(x[..., :5]))
        return reference(x, lambda name, value, **_: value)

    result = tql.locate(reference, unrelated, X)
    assert result.summary["verdict"] == "undecided" and not result.passed
