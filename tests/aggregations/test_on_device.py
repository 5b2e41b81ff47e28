"""The torch form of the aggregations against numpy, on the CPU and on a GPU if there is one."""

import numpy as np
import pytest

import tensorql as tql
from tensorql.execution.scan import device as device_scan
from tensorql.execution.scan.blocks import BlockScan

torch = pytest.importorskip("torch")

COLUMNS = """status, max_abs, mean_abs, rmse, rel_l2, cosine, bias, max_rel, n_diff, n_mismatch, n_nonfinite,
    worst_index, ref_value, act_value, ref_min, ref_mean, act_std, act_l2, act_n_zero, act_n_neg, act_n_nan"""


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    monkeypatch.setattr(device_scan, "SLAB", 1000)
    return request.param


def pair(device, ref_type, act_type):
    generator = torch.Generator().manual_seed(0)
    shapes = {"scalar": (), "row": (7,), "empty": (0, 3), "matrix": (70, 90), "turned": (90, 70)}
    ref = {name: torch.randn(shape, generator=generator) * 9 for name, shape in shapes.items()}
    act = {name: each + (torch.rand(each.shape, generator=generator) < 0.3) for name, each in ref.items()}
    ref["constant"] = act["constant"] = torch.full((3000,), 0.1)
    for side in (ref, act):
        side["turned"] = side["turned"].T
    return [
        {name: each.to(device, dtype) for name, each in side.items()}
        for side, dtype in ((ref, ref_type), (act, act_type))
    ]


def rows(kernel, ref, act, statement=f"diff $r $a select {COLUMNS}"):
    return tql.connect().execute(f"set kernel = {kernel}; {statement}", r=ref, a=act)[-1].rows


def assert_alike(found, expected):
    assert len(found) == len(expected) > 0
    for ours, theirs in zip(found, expected):
        for column, value in theirs.items():
            wanted = pytest.approx(value, rel=1e-11, abs=0, nan_ok=True) if type(value) is float else value
            assert ours[column] == wanted, (column, theirs)


@pytest.mark.parametrize(
    "types",
    ["float32 bfloat16", "float64 float16", "bfloat16 float8_e4m3fn", "int32 int8", "bool bool"],
)
def test_no_value_reaches_the_host(device, types, monkeypatch):
    ref, act = pair(device, *(getattr(torch, name) for name in types.split()))
    expected = rows("numpy", ref, act), rows("numpy", ref, act, "stats $a")
    monkeypatch.delattr(BlockScan, "run")
    kernel = "torch" if device == "cpu" else "auto"
    assert_alike(rows(kernel, ref, act), expected[0])
    assert_alike(rows(kernel, ref, act, "stats $a"), expected[1])


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e200, 1e-200])
def test_a_piece_that_torch_cannot_do_goes_to_numpy(device, value):
    ref, act = pair(device, torch.float64, torch.float64)
    act["matrix"][50, 3] = value
    ref["row"][:] = act["row"][:] = value
    assert_alike(rows("torch", ref, act), rows("numpy", ref, act))


def test_what_has_no_torch_form_is_read_as_ever(device):
    ref, act = pair(device, torch.float32, torch.float32)
    ref["ids"], act["ids"] = (torch.tensor([2**60 + n], device=device) for n in (0, 1))
    ref["row"] = ref["row"].cpu().numpy()
    for statement in ("diff $r $a", "diff $r $a select kl", "diff $r $a where name = 'matrix' per axis 0"):
        assert_alike(rows("torch", ref, act, statement), rows("numpy", ref, act, statement))


def test_a_record_is_made_without_the_host(monkeypatch):
    """A tensor on the meta device has no values, so whatever needed one on the host would raise."""
    record_of = device_scan.DeviceScan.record_of
    real = device_scan.reducible_in_torch
    devices = []

    def on_both(self, span):
        with monkeypatch.context() as patch:
            patch.setattr(device_scan, "reducible_in_torch", lambda tensor: real(tensor).to("meta"))
            devices.append(record_of(self, span).device.type)
        return record_of(self, span)

    monkeypatch.setattr(device_scan.DeviceScan, "record_of", on_both)
    rows("torch", *pair("cpu", torch.float64, torch.bfloat16))
    assert set(devices) == {"meta"}
