"""The untouched call decides: all that it returns, and every argument that it changes."""

import copy

import numpy as np
import pytest

import tensorql as tql

torch = pytest.importorskip("torch")
nn = torch.nn


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(8, 8)
        self.keys = ["scores", "corners"]
        self.gain = 1.0
        self.turns = 3
        self.label = "cat"

    def forward(self, x):
        hidden = self.body(x)
        return dict(zip(self.keys, (hidden.sigmoid(), hidden.tanh())))

    def refine(self, x):
        for _ in range(self.turns):
            x = self(x)["corners"]
        return x * self.gain, self.label


def located(method=None, **changes):
    reference = Detector()
    port = copy.deepcopy(reference)
    vars(port).update(changes)
    sides = [getattr(model, method) if method else model for model in (reference, port)]
    return tql.locate(*sides, torch.randn(6, 8))


def test_a_missing_output_is_a_fault():
    (row,) = located(keys=["scores"]).rows
    assert (row["name"], row["status"]) == ("output:corners", "missing")


def test_a_missing_output_can_be_excluded_by_name():
    reference = Detector()
    port = copy.deepcopy(reference)
    port.keys = ["scores"]
    assert tql.locate(reference, port, torch.randn(6, 8), exclude="output:corners").passed
    more = tql.locate(port, reference, torch.randn(6, 8))
    assert more.passed and "only the port gives" in more.warnings[0]


def test_outputs_that_have_changed_places_are_not_paired_by_value():
    result = located(keys=["corners", "scores"])
    assert result.summary["verdict"] == "fault" and result.rows[0]["cause"] == "swapped"


@pytest.mark.parametrize("change", [{"gain": 2.0}, {"gain": float("nan")}, {"turns": 1}, {"label": "dog"}])
def test_what_a_method_returns_is_compared(change):
    result = located("refine", **change)
    assert result.summary["verdict"] == "fault" and result.summary["origins"][0].startswith("returned")
    assert located("refine").summary["verdict"] == "equal"


def test_an_argument_that_only_one_side_writes_to():
    def fused(x, residual):
        residual += x
        return residual.tanh()

    def forgetful(x, residual):
        return (residual + x).tanh()

    def wrong(x, residual):
        result = fused(x, residual)
        residual[0] = 0
        return result

    arguments = torch.randn(4, 8), torch.randn(4, 8)
    for sides in ((fused, forgetful), (forgetful, fused), (fused, wrong)):
        assert tql.locate(*sides, arguments).summary["origins"] == ["argument:residual"]
    assert tql.locate(fused, fused, arguments).summary["verdict"] == "equal"


def test_a_fault_in_a_fused_path_that_hooks_turn_off():
    reference = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True).eval()
    port = copy.deepcopy(reference)
    x = torch.randn(2, 5, 16)
    assert tql.locate(reference, port, x).passed
    port.activation_relu_or_gelu = 1
    (row,) = tql.locate(reference, port, x).rows
    assert row["name"] == "output" and "what recording turns off" in row["change"]


def test_a_fault_that_only_the_compiled_model_has():
    def backend(graph, example):
        return lambda *values: [result * factor for result in graph(*values)]

    reference = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    for factor, verdict in ((1, "equal"), (1.001, "fault")):  # noqa: B007
        torch.compiler.reset()
        port = torch.compile(copy.deepcopy(reference), backend=backend)
        assert tql.locate(reference, port, torch.randn(4, 8)).summary["verdict"] == verdict


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_padding_on_the_fast_path_is_no_fault_and_survives_a_capture():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
    call = {"src": torch.randn(2, 6, 16), "src_key_padding_mask": torch.arange(6) >= torch.tensor([[6], [2]])}
    assert tql.locate(model, copy.deepcopy(model).half(), kwargs=call).passed
    with torch.no_grad():
        plain = model(**call)
        with tql.connect().capture(model, "run"):
            torch.testing.assert_close(model(**call), plain)


def test_a_port_that_writes_over_a_value_it_still_needs():
    class Residual(nn.Module):
        def __init__(self, inplace):
            super().__init__()
            self.first = nn.Linear(8, 8)
            self.act = nn.ReLU(inplace)

        def forward(self, x):
            hidden = self.first(x)
            return self.act(hidden) + hidden

    reference = Residual(False)
    port = Residual(True)
    port.load_state_dict(reference.state_dict())
    assert tql.locate(reference, port, torch.randn(5, 8)).summary["verdict"] == "fault"


def test_an_empty_comparison_never_passes():
    model = nn.Linear(8, 4)
    result = tql.locate(model, copy.deepcopy(model), torch.randn(0, 8))
    assert (result.passed, result.summary["verdict"]) == (False, "undecided")


def test_an_output_in_another_shape_is_a_fault():
    x = np.arange(12.0).reshape(3, 4) / 7
    (row,) = tql.locate(lambda x: x, lambda x: x.T, x).rows
    assert (row["status"], row["cause"]) == ("shape", "transposed")


def test_the_rows_can_be_queried_again():
    reference = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8), nn.Tanh())
    port = copy.deepcopy(reference)
    port[0].bias.data += 0.01
    port[3] = nn.Sigmoid()
    result = tql.locate(reference, port, torch.randn(9, 8))
    db = tql.connect()
    assert db.query("from $found where rel_l2 > 0.1 select name, op", found=result).rows == [
        {"name": "3", "op": "Tanh"}
    ]
    assert result.to_dask().compute() == result.rows and "Result $rows" in result.explain()
    sound = tql.locate(reference, reference, torch.randn(9, 8))
    assert db.query("from $found where rel_l2 > 0.1", found=sound).rows == []


def test_include_and_exclude_choose_the_steps():
    reference = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))
    port = copy.deepcopy(reference)
    port[1] = nn.Tanh()
    x = torch.randn(9, 8)
    assert tql.locate(reference, port, x, include=nn.Linear).summary["origins"] == ["2"]
    assert tql.locate(reference, port, x, exclude=["1", "2"]).summary["origins"] == ["output"]
    assert "include matched nothing" in tql.locate(reference, port, x, include="head").warnings[0]
