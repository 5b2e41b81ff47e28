"""The runtime of docs/internals/runtimes.md, installed as a package, and the checks that it must pass."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

import tensorql as tql
from tensorql.plugin import runtime_conformance as kit
from tensorql.runtimes import registry

torch = pytest.importorskip("torch")
nn = torch.nn

PAGE = (Path(__file__).parents[2] / "docs/internals/runtimes.md").read_text()
SOURCE = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]


@pytest.fixture
def install(tmp_path, monkeypatch):
    def installed(source):
        (tmp_path / "chain.py").write_text(source)
        (info := tmp_path / "chain-1.dist-info").mkdir()
        (info / "METADATA").write_text("Name: chain\nVersion: 1\n")
        (info / "entry_points.txt").write_text("[tensorql.runtimes]\nchain = chain:open_chain\n")
        monkeypatch.syspath_prepend(tmp_path)
        registry._openers.cache_clear()
        layers = [nn.Linear(8, 8, bias=False) for _ in range(3)]
        reference = nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2], nn.Tanh())
        np.savez("model.chain.npz", **{f"w{at}": each.weight.detach() for at, each in enumerate(layers)})
        return kit.Sample(reference, "model.chain.npz", (torch.randn(16, 8),), "2")

    yield installed
    sys.modules.pop("chain", None)
    registry._openers.cache_clear()


@pytest.mark.parametrize("check", kit.CHECKS)
def test_the_documented_runtime_conforms(install, check):
    check(install(SOURCE))


def test_a_runtime_is_chosen_by_its_name(install):
    sample = install(SOURCE)
    Path(sample.port).rename("model.bin")
    assert tql.locate(sample.reference, "model.bin", sample.args, runtime="chain").passed


@pytest.mark.parametrize(
    ("old", "new", "check"),
    [
        ('x = tap(f"tanh', 'x = np.tanh(x); tap(f"tanh', kit.the_run_goes_on_with_what_tap_returns),
        ("weights=[name]", "weights=['other']", kit.the_trace_follows_the_schema),
        ("inputs=[product]", "inputs=['later']", kit.the_trace_follows_the_schema),
        ("**facts: value", "**facts: 2 * value", kit.a_run_repeats_and_recording_changes_no_result),
        ("np.tanh", "np.sin", kit.a_sound_port_passes),
        ("np.tanh", "np.sin", kit.a_fault_is_named_at_its_module_alone),
    ],
)
def test_each_check_can_fail(install, old, new, check):
    assert old in SOURCE
    with pytest.raises(AssertionError):
        check(install(SOURCE.replace(old, new)))


def test_a_plugin_that_does_not_load_is_named(install):
    sample = install("raise ImportError('no engine here')")
    with pytest.raises(tql.TensorQLError, match="the runtime plugin 'chain' failed to load: no engine here"):
        tql.locate(sample.reference, sample.port, sample.args)
