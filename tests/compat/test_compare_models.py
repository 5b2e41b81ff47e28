import copy

import pytest

from tensorql.compat import compare_models

torch = pytest.importorskip("torch")

IDENTICAL = {"mismatched_params": [], "mismatched_buffers": [], "is_identical": True}


@pytest.mark.models
def test_three_changes_to_a_real_resnet18(capsys):
    transformers = pytest.importorskip("transformers")
    hub = pytest.importorskip("huggingface_hub")
    from safetensors.torch import load_file

    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    model = transformers.ResNetForImageClassification(config)
    weights = load_file(hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    model.load_state_dict({name: weights[timm_name(name)] for name in model.state_dict()})
    model.register_buffer("pixel_mean", torch.tensor([0.485, 0.456, 0.406]), persistent=False)
    other = copy.deepcopy(model)
    assert compare_models(model, other, verbose=False) == IDENTICAL
    assert capsys.readouterr().out == ""

    weight = "resnet.encoder.stages.3.layers.1.layer.0.convolution.weight"
    statistic = "resnet.embedder.embedder.normalization.running_var"
    for tensor in (other.get_parameter(weight).data, other.get_buffer(statistic), other.pixel_mean):
        tensor.view(-1)[-1] = torch.nextafter(tensor.view(-1)[-1], torch.tensor(torch.inf))
    assert compare_models(model, other) == {
        "mismatched_params": [weight],
        "mismatched_buffers": ["pixel_mean", statistic],
        "is_identical": False,
    }
    assert "parameters: 1 of 62 mismatched" in capsys.readouterr().out


def timm_name(name):
    match name.split("."):
        case ["classifier", _, leaf]:
            return f"fc.{leaf}"
        case ["resnet", "embedder", _, kind, leaf]:
            return f"{'conv' if kind == 'convolution' else 'bn'}1.{leaf}"
        case [_, _, _, stage, _, block, "shortcut", kind, leaf]:
            return f"layer{int(stage) + 1}.{block}.downsample.{int(kind != 'convolution')}.{leaf}"
        case [_, _, _, stage, _, block, _, at, kind, leaf]:
            part = "conv" if kind == "convolution" else "bn"
            return f"layer{int(stage) + 1}.{block}.{part}{int(at) + 1}.{leaf}"


def test_names_shapes_ties_dtypes_and_nan(capsys):
    first = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    first[1].weight = first[0].weight
    assert compare_models(first, copy.deepcopy(first).double()) == IDENTICAL

    first[0].weight.data[0, 0] = torch.nan
    second = copy.deepcopy(first)
    second[0].bias = torch.nn.Parameter(first[0].bias[None])
    second[1].bias = None
    second[1].register_buffer("shift", first[1].bias.data)
    assert compare_models(first, second) == {
        "mismatched_params": ["0.bias", "0.weight", "1.bias"],
        "mismatched_buffers": ["1.shift"],
        "is_identical": False,
    }
    printed = capsys.readouterr().out
    assert "0.bias: shape [2] against [1, 2]" in printed
    assert "1.shift: only in model2" in printed


def test_models_without_values_are_not_called_identical():
    assert not compare_models(torch.nn.ReLU(), torch.nn.ReLU())["is_identical"]
    empty = torch.nn.Linear(2, 2, device="meta")
    assert compare_models(empty, empty)["mismatched_params"] == ["bias", "weight"]
