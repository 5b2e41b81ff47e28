"""Exported programs, TorchScript and optimised ONNX graphs are sides as they are."""

import copy

import pytest

import tensorql as tql
from tensorql.plugin.runtime_conformance import CHECKS, Sample

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def model():
    return nn.Sequential(
        nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16), nn.ReLU(inplace=True), nn.Linear(16, 4)
    ).eval()


def saved(model, x):
    torch.export.save(torch.export.export(model, (x,)), "model.pt2")
    return "model.pt2"


def as_onnx(model, x):
    pytest.importorskip("onnxruntime")
    torch.onnx.export(model, (x,), "model.onnx", dynamo=False)
    return "model.onnx"


FORMS = {
    "traced": lambda model, x: torch.jit.trace(model, (x,)),
    "scripted": lambda model, x: torch.jit.script(model),
    "frozen": lambda model, x: torch.jit.freeze(torch.jit.script(model)),
    "exported": lambda model, x: torch.export.export(model, (x,)),
    "decomposed": lambda model, x: torch.export.export(model, (x,)).run_decompositions(),
    "its module": lambda model, x: torch.export.export(model, (x,)).module(),
    "saved": saved,
}


@pytest.mark.parametrize("ops", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_a_sound_graph_is_equal_and_a_fault_in_one_is_named(form, ops):
    reference = model()
    x = torch.randn(6, 8)
    port = copy.deepcopy(reference)
    assert tql.locate(reference, FORMS[form](port, x), (x,), ops=ops).summary["verdict"] == "equal"
    port[2].eps = 0.1
    (row,) = tql.locate(reference, FORMS[form](port, x), (x,), ops=ops).rows
    assert row["name"] == "2" and "layer_norm" in row["port_name"]


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("make", [FORMS["scripted"], saved, as_onnx, lambda model, x: model])
def test_conformance(make, check):
    reference = model()
    x = torch.randn(6, 8)
    check(Sample(reference, make(copy.deepcopy(reference), x), (x,), "2"))


def test_a_scripted_module_inside_a_model_is_one_step():
    reference = model()
    port = copy.deepcopy(reference)
    port[1] = torch.jit.script(nn.Sequential(nn.ReLU()))
    assert tql.locate(reference, port, (torch.randn(6, 8),)).summary["origins"] == ["1"]
    assert not port[1]._forward_hooks and not port[1]._forward_pre_hooks


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))

    def forward(self, input_ids, doubles: bool = False):
        for layer in self.layers:
            input_ids = layer(input_ids)
        return 2 * input_ids if doubles else input_ids


def test_a_saved_script_with_a_list_of_modules_runs():
    reference = Stack()
    torch.compile(len)  # Only with the compiler loaded are modules asked whether they are compiled.
    torch.jit.save(torch.jit.script(reference), "model.pt")
    assert tql.locate(reference, "model.pt", (torch.randn(6, 8),), runtime="torchscript").passed


def test_a_program_gets_the_options_that_it_was_exported_with():
    reference = Stack()
    x = torch.randn(6, 8)
    program = torch.export.export(reference, (x,), {"doubles": False})
    assert tql.locate(reference, program, kwargs={"input_ids": x}).summary["verdict"] == "equal"


def test_a_scripted_model_keeps_its_statistics():
    port = torch.jit.script(nn.BatchNorm1d(8))
    assert tql.locate(nn.BatchNorm1d(8), port, (torch.randn(6, 8),)).passed
    assert port.num_batches_tracked == 0 and not port.running_mean.any()


def test_an_archive_brings_its_own_example_and_a_damaged_one_is_an_error(tmp_path):
    reference = model()
    assert tql.locate(reference, saved(reference, torch.randn(6, 8))).passed
    (tmp_path / "cut.pt2").write_bytes((tmp_path / "model.pt2").read_bytes()[:500])
    with pytest.raises(tql.TensorQLError, match="torch cannot load 'cut.pt2'"):
        tql.locate(reference, "cut.pt2")


def test_images_in_onnx_runtimes_blocks_of_channels_are_compared():
    onnxruntime = pytest.importorskip("onnxruntime")
    blocks = [(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for _ in range(5)]
    reference = nn.Sequential(*(module for block in blocks for module in block)).eval()
    x = torch.randn(1, 32, 8, 8)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "optimised.onnx"
    options.log_severity_level = 3
    onnxruntime.InferenceSession(as_onnx(reference, x), options)
    assert tql.locate(reference, "optimised.onnx", (x,)).summary["verdict"] == "rounding"
    reference[7].eps = 0.5
    assert tql.locate(reference, "optimised.onnx", (x,)).summary["origins"] == ["8"]
