"""A reference in a narrower type has lost digits of its weights, which is no fault of the port."""

import copy

import pytest

import tensorql as tql

torch = pytest.importorskip("torch")


def test_the_rounding_of_the_references_weights_is_not_blamed_on_the_port():
    torch.manual_seed(0)
    port = torch.nn.Sequential(torch.nn.BatchNorm1d(64), torch.nn.Linear(64, 64), torch.nn.GELU()).eval()
    port[0].running_mean.copy_(10 + 5 * torch.rand(64))  # Subtracting it magnifies its rounding.
    x = (port[0].running_mean + torch.randn(32, 64)).bfloat16().float()
    reference = copy.deepcopy(port).bfloat16()
    assert tql.locate(reference, port, (x,)).summary["verdict"] == "rounding"
    port[2] = torch.nn.ReLU()
    assert tql.locate(reference, port, (x,)).summary["origins"] == ["2"]
