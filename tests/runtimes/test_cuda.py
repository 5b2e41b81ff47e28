"""Live diffs, captures and `locate`, with the tensors on a GPU."""

import copy

import numpy as np
import pytest

import tensorql as tql

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def encoder():
    layer = nn.TransformerEncoderLayer(64, 4, 256, activation="gelu", batch_first=True)
    return nn.TransformerEncoder(layer, 3).eval(), torch.randn(2, 16, 64)


def busy(tensor):
    """Return a copy that the current stream will not have written for a while."""
    late = torch.zeros_like(tensor)
    torch.cuda._sleep(500_000_000)
    return late.copy_(tensor)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float8_e4m3fn", "int8", "complex64"])
def test_a_live_diff_gives_what_it_does_on_the_cpu(dtype):
    values = [(10 * torch.randn(700, 900)).to(getattr(torch, dtype)) for _ in range(2)]
    on_cpu, on_gpu = (
        tql.diff(*({"w": each.to(device), "t": each.to(device).T} for each in values)).rows
        for device in ("cpu", "cuda")
    )
    assert on_gpu == [pytest.approx(row, rel=1e-9) for row in on_cpu]


def test_a_nan_on_the_device_fails():
    values = torch.randn(1 << 20, device="cuda")
    broken = values.clone()
    broken[-1] = torch.nan
    assert tql.diff({"w": values}, {"w": broken}).rows[0]["status"] == "nonfinite"


def test_values_are_read_on_the_callers_stream():
    values = torch.randn(1 << 20, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert tql.diff({"w": values}, {"w": busy(values)}).summary["equal"] == 1


def test_a_capture_has_the_values_and_gradients_of_a_plain_run():
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 4)).cuda()
    x = torch.randn(8, 32, device="cuda")
    torch.cuda.synchronize()
    db = tql.connect()
    with torch.cuda.stream(torch.cuda.Stream()), db.capture(model, "run", grads=True):
        output = model(busy(x))
        output.square().sum().backward()
    torch.cuda.synchronize()
    expected = {"0": model[0](x), "output": output, "0.weight:grad": model[0].weight.grad}
    for name, tensor in expected.items():
        assert torch.equal(torch.from_numpy(np.asarray(db["run"][name])), tensor.detach().cpu()), name


def test_a_capture_on_the_cpu_is_replayed_on_the_device():
    reference, x = encoder()
    port = copy.deepcopy(reference).cuda()
    port.layers[1].norm1.eps = 0.1
    db = tql.connect()
    with db.capture(reference, "reference"):
        reference(x)
    with db.capture(port, "port", replay="reference"):
        port(x.cuda())
    assert db.query("diff reference port").summary["origins"] == ["layers.1.norm1"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("reference_device", ["cpu", "cuda"])
def test_locate_passes_a_sound_port_and_names_a_fault(dtype, reference_device):
    reference, x = encoder()
    port = copy.deepcopy(reference).to("cuda", getattr(torch, dtype))
    reference.to(reference_device)
    before = torch.cuda.get_rng_state()
    sound = tql.locate(reference, port, (x,))
    assert sound.passed, sound
    port.layers[1].norm2.eps = 0.1
    assert tql.locate(reference, port, (x,)).summary["origins"] == ["layers.1.norm2"]
    assert torch.equal(before, torch.cuda.get_rng_state())


def test_tf32_is_declared_by_torchs_own_settings(monkeypatch):
    reference = nn.Sequential(nn.Conv2d(64, 64, 3), nn.Flatten(), nn.Linear(6400, 64)).eval()
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    result = tql.locate(reference, copy.deepcopy(reference).cuda(), torch.randn(16, 64, 12, 12))
    assert (result.summary["verdict"], result.summary["precision"]) == ("rounding", "tf32")


def test_autocast_is_declared():
    reference, x = encoder()
    port = copy.deepcopy(reference).cuda()

    def call(x):
        with torch.autocast("cuda", torch.bfloat16):
            return port(x.cuda())

    assert tql.locate(reference, call, (x,)).summary["verdict"] == "rounding"


def test_lengths_stay_on_the_cpu():
    class Packed(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.LSTM(8, 16, batch_first=True)

        def forward(self, x, lengths):
            return self.rnn(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True))[1][0]

    reference = Packed().eval()
    result = tql.locate(
        reference, copy.deepcopy(reference).cuda(), (torch.randn(2, 9, 8), torch.tensor([9, 4]))
    )
    assert result.passed, result
