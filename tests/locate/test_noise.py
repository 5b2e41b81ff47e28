"""Noise is told from bugs by measuring it on the port, in every row and column."""

import copy

import numpy as np
import pytest

import tensorql as tql

torch = pytest.importorskip("torch")
nn = torch.nn
functional = nn.functional


def verdict(*sides, **options):
    return tql.locate(*sides, **options).summary["verdict"]


def mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 16)).eval().requires_grad_(False)


def computing(model, forward):
    """Return a copy in which each Linear computes `forward(x, weight, bias)`."""
    port = copy.deepcopy(model)
    for layer in port[::2]:
        layer.forward = lambda x, layer=layer: forward(x, layer.weight, layer.bias)
    return port


def as_int8(x):
    step = x.abs().amax(-1, keepdim=True) / 127
    return (x / step).round() * step


@pytest.mark.parametrize(
    ("rounding", "precision", "resembles"),
    [
        (lambda x: x.half().float(), "tf32", "float16 or tf32"),
        (lambda x: x.bfloat16().float(), torch.bfloat16, "bfloat16"),
        (as_int8, "int8", "int8"),
    ],
)
def test_hidden_arithmetic_is_imprecise_until_it_is_declared(rounding, precision, resembles):
    reference = mlp()
    port = computing(
        reference, lambda x, weight, bias: functional.linear(rounding(x), rounding(weight), bias)
    )
    x = torch.randn(32, 64)
    result = tql.locate(reference, port, x)
    assert (result.passed, result.summary["verdict"]) == (False, "imprecise")
    assert result.summary["imprecise"] == {"0": resembles, "2": resembles}
    assert result.summary["origins"] == ["0", "2"] and "imprecise: 2 steps" in str(result)
    assert verdict(reference, port, x, precision=precision) == "rounding"


def test_declared_precision_excuses_no_smooth_error():
    reference = mlp()
    port = computing(reference, lambda x, weight, bias: functional.linear(as_int8(x), weight, bias))
    port[1] = nn.GELU("tanh")
    assert tql.locate(reference, port, torch.randn(32, 64), precision="int8").summary["origins"] == ["1"]


def test_an_unknown_precision_is_refused():
    with pytest.raises(tql.TensorQLError, match="unknown precision 'int32'"):
        tql.locate(mlp(), mlp(), torch.randn(2, 64), precision="int32")


def test_autocast_declares_itself():
    reference = mlp()

    def port(x):
        with torch.autocast("cpu", torch.bfloat16):
            return reference(x).float()

    result = tql.locate(reference, port, torch.randn(32, 64))
    assert (result.summary["verdict"], result.summary["precision"]) == ("rounding", "bfloat16")


def test_a_long_sum_in_order_is_rounding_and_needs_no_float64():
    weight = torch.randn(8, 4096)

    def in_order(x):
        assert x.dtype == torch.float32
        return torch.from_numpy(np.cumsum(x.numpy()[:, None] * weight.numpy(), -1)[..., -1])

    result = tql.locate(lambda x: x @ weight.T, in_order, torch.randn(16, 4096))
    assert result.summary["verdict"] == "rounding" and result.summary["output_rel_l2"] > 8e-7


@pytest.mark.parametrize(
    "where", [(..., -1), (-1, slice(-8, None)), (100,), (7, 7)], ids=["column", "tail", "row", "element"]
)
def test_a_small_part_of_a_bfloat16_result(where):
    def kernel(x):
        result = functional.rms_norm(x.bfloat16(), x.shape[-1:])
        result[where] = 0
        return result

    x = torch.randn(128, 2048)
    x[7, 7] = 1
    (row,) = tql.locate(lambda x: functional.rms_norm(x, x.shape[-1:]), kernel, x).rows
    assert row["cause"] == "localized"


def test_a_fault_beside_one_huge_value():
    x = torch.randn(32, 256)
    x[:, 0] = 1e6

    def port(x):
        result = x.bfloat16()
        result[3, 1:] *= 1.1
        return result

    assert verdict(lambda x: x, port, x) == "fault"
    assert verdict(lambda x: x, lambda x: x.bfloat16(), x) == "rounding"


def test_masks_match_as_masks_and_hide_nothing():
    def masked(fill, factor=1.0, diagonal=0):
        return lambda x: (x * factor).masked_fill(torch.ones(16, 16).triu(diagonal + 1).bool(), fill)

    x = torch.randn(16, 16)
    for fill in (-1e4, -torch.inf, torch.finfo(torch.float32).min):
        assert verdict(masked(-1e9), masked(fill), x) == "rounding"
        assert verdict(masked(-1e9), masked(fill, factor=1.001), x) == "fault"
        assert verdict(masked(-1e9), masked(fill, diagonal=1), x) == "fault"


class NaiveNorm(nn.Module):
    def forward(self, x):
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


@pytest.mark.parametrize("n_rows", [1, 12])
def test_an_overflow_that_leaves_no_infinity(n_rows):
    reference = nn.Sequential(nn.Linear(32, 32), NaiveNorm(), nn.Linear(32, 4))
    x = torch.randn(12, 32)
    x[:n_rows] *= 2000
    (row,) = tql.locate(reference, copy.deepcopy(reference).half(), x).rows
    assert (row["name"], row["cause"]) == ("1", "overflow") and "square overflows float16" in row["detail"]


def test_one_overflow_is_one_origin():
    reference = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.LeakyReLU(), nn.LayerNorm(8)).eval()
    reference[0].weight.data *= 3000
    result = tql.locate(reference, copy.deepcopy(reference).half(), 100 * torch.randn(8, 8))
    assert result.summary["origins"] == ["0"]


def test_a_shifted_random_stream_is_one_origin():
    class Drawing(nn.Identity):
        def forward(self, x):
            torch.rand(3)
            return x

    def model(second):
        return nn.Sequential(nn.Dropout(), second, nn.Dropout(), nn.Dropout())

    (row,) = tql.locate(model(nn.Identity()), model(Drawing()), torch.randn(16, 16)).rows
    assert row["name"] == "1" and "other random numbers" in row["change"]


def test_a_sealed_model_of_integers_cannot_be_told_from_rounding():
    table = torch.randn(50, 32)

    def model(dtype):
        def run(ids):
            hidden = table.to(dtype)[ids]
            for _ in range(8):
                hidden = (hidden @ table[:32].to(dtype) / 4).tanh()
            return hidden

        return run

    assert verdict(model(torch.float32), model(torch.bfloat16), torch.arange(40)) in ("undecided", "rounding")


@pytest.mark.heavy
@pytest.mark.parametrize("config", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"])
def test_a_quantised_port_passes_and_its_faults_do_not(config):
    quantization = pytest.importorskip("torchao.quantization")
    reference = mlp()
    x = torch.randn(32, 64)

    def quantised(change):
        port = copy.deepcopy(reference)
        change(port[2].weight)
        quantization.quantize_(port, getattr(quantization, config)())
        return tql.locate(reference, port, x)

    assert quantised(lambda weight: None).passed
    for change in (lambda weight: weight[3].zero_(), lambda weight: weight.mul_(1.03)):
        assert quantised(change).summary["origins"] == ["2"]


def test_weights_that_were_rounded_in_secret_are_imprecise():
    reference = mlp()
    port = copy.deepcopy(reference).bfloat16().float()
    x = torch.randn(32, 64)
    assert tql.locate(reference, port, x).summary["imprecise"] == {"0": "bfloat16", "2": "bfloat16"}
    assert verdict(reference, port, x, precision="bfloat16") == "rounding"
    port[0].weight += 1e-3 * torch.randn(64, 64)
    assert tql.locate(reference, port, x, precision="bfloat16").summary["origins"] == ["0"]


def test_a_wrong_weight_that_the_arguments_never_reach():
    reference = nn.Sequential(nn.Embedding(30, 8), nn.Linear(8, 8))
    port = copy.deepcopy(reference).bfloat16()
    port[0].weight.data[29] = 0
    (row,) = tql.locate(reference, port, torch.arange(10)).rows
    assert row["name"] == "0" and "0.weight" in row["detail"]


def test_a_wrong_scale_in_float8_stands_out_from_its_noise():
    def as_float8(x, is_late):
        exact = x.abs().amax(-1, keepdim=True) / 448
        power = exact.log2().ceil().exp2()
        return (x / (exact if is_late else power)).to(torch.float8_e4m3fn).float() * power

    reference = mlp()
    port = computing(
        reference, lambda x, weight, bias: functional.linear(as_float8(x, len(bias) == 16), weight, bias)
    )
    result = tql.locate(reference, port, torch.randn(32, 64))
    assert (result.summary["origins"], result.summary["imprecise"]) == (["2"], {"0": "float8_e4m3fn"})
