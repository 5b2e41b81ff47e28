"""Both models and the random state are the same to the bit after `locate`, however it ends."""

import copy
import os
import random
import sys
import tempfile
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import tensorql as tql
from tensorql.formats.live_torch import TorchTensor
from tensorql.runtimes.runtime import Arguments

torch = pytest.importorskip("torch")
nn = torch.nn


class Streaming(nn.Module):
    """It keeps state in every way that models do."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, 8, max_norm=0.5)
        self.norm = nn.BatchNorm1d(8)
        self.drop = nn.Dropout(0.2)
        self.gain = nn.Parameter(torch.ones(8))
        self.hidden = torch.zeros(8)
        self.history = []
        self.cache = SimpleNamespace(keys=torch.zeros(8), counts=np.zeros(2))
        self.n_calls = 0
        self.fails_at = None

    def forward(self, ids):
        self.n_calls += 1
        self.gain.data *= 1.5
        values = self.drop(self.norm(self.table(ids))) * self.gain + random.random() + np.random.rand()
        self.hidden = self.hidden / 2 + values.mean(0)
        self.cache.keys += 1
        self.cache.counts += 1
        self.history.append(len(self.history))
        self.made_late = True
        if self.fails_at:
            self.fails_at()
        return values + self.hidden


def state_of(*models):
    def frozen(value):
        if torch.is_tensor(value):
            return id(value), value.dtype, value.detach().flatten().view(torch.uint8).tolist()
        if isinstance(value, SimpleNamespace):
            return frozen(vars(value))
        if isinstance(value, dict):
            return [(key, frozen(item)) for key, item in value.items()]
        return list(value) if isinstance(value, np.ndarray | list) else value

    modules = [frozen(vars(module)) for model in models for module in model.modules()]
    generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    return modules, generators, torch.is_grad_enabled(), torch._C._len_torch_function_stack()


@pytest.fixture
def sides():
    reference = Streaming()
    return reference, copy.deepcopy(reference).bfloat16(), torch.arange(12)


def test_a_model_with_state_equals_its_copy_and_keeps_that_state(sides):
    reference, port, ids = sides
    twin = copy.deepcopy(reference)
    before = state_of(reference, port, twin)
    assert tql.locate(reference, twin, ids).summary["verdict"] == "equal"
    tql.locate(reference, port, ids)
    assert state_of(reference, port, twin) == before


def test_after_an_exception_in_any_run(sides):
    reference, port, ids = sides
    for n_runs in range(5):
        remaining = iter(range(n_runs))
        reference.fails_at = port.fails_at = lambda remaining=remaining: 1 / (next(remaining, -1) + 1)
        before = state_of(reference, port)
        with pytest.raises(ZeroDivisionError):
            tql.locate(reference, port, ids)
        assert state_of(reference, port) == before


def interrupted(action, at):
    """Raise KeyboardInterrupt as the `at`-th function of TensorQL's runs starts. Return how many started."""
    count = 0

    def watch(frame, event, argument):
        nonlocal count
        if any(part in frame.f_code.co_filename for part in ("/runtimes/", "locate/runs", "contextlib")):
            count += 1
            if count == at:
                raise KeyboardInterrupt

    sys.settrace(watch)
    try:
        action()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
    return count


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_after_an_interrupt_at_any_moment(sides, monkeypatch, tmp_path):
    reference, port, ids = sides
    monkeypatch.setattr(tempfile, "tempdir", str(folder := tmp_path / "temporary"))
    folder.mkdir()
    before = state_of(reference, port)
    n_moments = interrupted(lambda: tql.locate(reference, port, ids), 0)
    for at in random.Random(0).sample(range(1, n_moments), 80):
        interrupted(lambda: tql.locate(reference, port, ids), at)
        assert state_of(reference, port) == before, at
    assert not os.listdir(folder)


def test_a_model_that_was_made_under_inference_mode():
    with torch.inference_mode():
        model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
        before = state_of(model)
        assert tql.locate(model, model, torch.ones(4, 8).cumsum(0)).passed
        assert state_of(model) == before


@pytest.mark.heavy
def test_an_offloaded_reference():
    accelerate = pytest.importorskip("accelerate")
    reference = nn.Sequential(nn.Linear(8, 16), nn.SiLU(), nn.Linear(16, 4)).requires_grad_(False)
    port = copy.deepcopy(reference).bfloat16()
    accelerate.dispatch_model(reference, {"0": "cpu", "1": "cpu", "2": "disk"}, offload_dir="offloaded")
    x = torch.randn(8, 8)
    before = reference(x)
    assert tql.locate(reference, port, x).passed
    port[1] = nn.ReLU()
    assert tql.locate(reference, port, x).summary["origins"] == ["1"]
    assert torch.equal(reference(x), before)


def test_lengths_stay_on_the_cpu_until_a_run_shows_that_they_must_move():
    from tensorql.runtimes.torch.runtime import TorchRuntime

    model = nn.Linear(2, 2)
    runtime = TorchRuntime(model, model, ops=False)
    device = torch.device("cuda", 0)
    assert not runtime.can_retry()
    assert runtime._device_for(torch.tensor([3, 2]), device, set()).type == "cpu"
    assert runtime._device_for(torch.ones(2, 2, dtype=torch.long), device, set()) == device
    assert runtime.can_retry() and not runtime.can_retry()
    assert runtime._device_for(torch.tensor([3, 2]), device, set()) == device
    assert runtime.own_copy(Arguments([torch.ones(2).double()], {})).args[0].dtype == torch.float32


def test_device_tensors_are_read_on_the_callers_thread(monkeypatch):
    threads = set()
    read = TorchTensor.read
    monkeypatch.setattr(
        TorchTensor, "read", lambda *given: threads.add(threading.get_ident()) or read(*given)
    )
    values = {f"w{number}": torch.randn(300_000) for number in range(3)}
    # A negated view takes the path of a tensor on a device.
    negated = {name: torch._neg_view(-value) for name, value in values.items()}
    assert tql.diff(values, negated).summary["equal"] == 3
    assert threads == {threading.get_ident()}
