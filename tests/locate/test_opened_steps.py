"""Attention and choices are steps of their own, and only what is confirmed is blamed."""

import copy

import pytest

import tensorql as tql

torch = pytest.importorskip("torch")
nn = torch.nn
functional = nn.functional


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(32, 96)
        self.out = nn.Linear(32, 32)
        self.register_buffer("cache", torch.zeros(1, 2, 12, 16))
        self.kernel = "fused"
        self.is_causal = True
        self.turn = 1

    def forward(self, x):
        query, key, value = self.qkv(x).view(1, 12, 3, 2, 16).permute(2, 0, 3, 1, 4)
        self.cache[:] = key.roll(self.turn, -1)
        if self.kernel == "fused":
            mixed = functional.scaled_dot_product_attention(
                query, self.cache, value, is_causal=self.is_causal
            )
        else:
            scores = (
                (query / 4) @ self.cache.mT if self.kernel == "scaled first" else query @ self.cache.mT / 4
            )
            mixed = scores.masked_fill(torch.ones(12, 12).triu(1).bool(), -torch.inf).softmax(-1) @ value
        return self.out(mixed.transpose(1, 2).reshape(1, 12, 32))


def located(dtype=torch.float32, **changes):
    reference = nn.Sequential(Attention(), nn.Tanh())
    port = copy.deepcopy(reference).to(dtype)
    vars(port[0]).update(changes)
    return tql.locate(reference, port, 2 * torch.randn(1, 12, 32))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kernel", ["fused", "eager"])
def test_a_wrong_key_is_named_where_it_enters(kernel, dtype):
    assert located(dtype, kernel=kernel).passed
    assert located(dtype, kernel=kernel, turn=2).summary["origins"] == ["0:key"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_missing_causal_mask_behind_a_cache(dtype):
    (row,) = located(dtype, is_causal=False).rows
    assert row["name"] == "0:attention" and "the mask hides is 0.00%, not 45.83%" in row["change"]


def test_a_query_that_is_scaled_first_is_a_convention():
    result = located(kernel="scaled first")
    assert result.passed and result.summary["not_compared"] == 1 and "'0:query'" in result.warnings[0]


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(16, 64)
        self.experts = nn.Parameter(torch.randn(64, 16))
        self.is_largest = True

    def forward(self, x):
        weights, chosen = self.gate(x).sigmoid().topk(4, largest=self.is_largest)
        return (weights[..., None] * self.experts[chosen]).sum(1)


def test_routing_among_near_scores_is_a_tie():
    reference = nn.Sequential(Router(), nn.Linear(16, 16))
    port = copy.deepcopy(reference).bfloat16()
    x = torch.randn(200, 16)
    result = tql.locate(reference, port, x)
    assert result.summary["output_rel_l2"] > 0.05
    assert result.passed and result.summary["ties"] == ["0:choice"]
    port[0].is_largest = False
    assert tql.locate(reference, port, x).summary["origins"] == ["0:choice"]


def test_indices_among_equal_scores_in_any_library():
    scores = torch.randint(5, (6, 40)).float() / 3

    def last_first(x):
        return 39 - x.flip(-1).argsort(descending=True, stable=True)[:, :10]

    def reference(x):
        return x.argsort(descending=True, stable=True)[:, :10]

    assert tql.locate(reference, last_first, scores).summary["ties"] == ["output"]
    assert tql.locate(reference, lambda x: last_first(x).flip(-1), scores).summary["verdict"] == "fault"


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["mixtral", "phimoe", "mamba", "t5", "swin"])
def test_sound_ports_of_an_architecture_pass(name):
    pytest.importorskip("transformers")
    from support import zoo

    reference, inputs = zoo.tiny(name)
    for text in ("bfloat16", "eager attention", "eager experts in bfloat16", "batched experts", "autocast"):
        if (port := zoo.SOUND_PORTS[text](reference)) is not None:
            result = tql.locate(reference, port, kwargs=inputs)
            assert result.passed, f"{text}: {result}"


@pytest.mark.heavy
def test_a_cache_that_is_off_on_purpose_is_no_origin():
    pytest.importorskip("transformers")
    from support import zoo

    cached = zoo.tiny("llama")[0].bfloat16()
    uncached = copy.deepcopy(cached)
    uncached.generation_config.use_cache = False
    call = {"inputs": torch.randint(3, 128, (1, 8)), "max_new_tokens": 3, "min_new_tokens": 3}
    assert tql.locate(uncached.generate, cached.generate, kwargs=call).passed


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(32, 96)

    def forward(self, x, mask=None):
        query, key, value = self.qkv(x).view(1, 12, 3, 2, 16).permute(2, 0, 3, 1, 4)
        return functional.scaled_dot_product_attention(query, key, value, mask)


class Masking(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = Masked()
        self.passes_mask = True

    def forward(self, x):
        return self.attention(x, torch.ones(12, 12).tril().bool() if self.passes_mask else None)


def test_a_mask_that_is_not_passed_blames_the_caller():
    torch.manual_seed(0)
    reference = Masking()
    port = copy.deepcopy(reference)
    port.passes_mask = False
    [row] = tql.locate(reference, port, torch.randn(1, 12, 32)).rows
    assert (row["name"], row["status"]) == ("attention:input:mask", "missing")
    assert "the port does not pass it" in row["change"]


@pytest.mark.parametrize(("kernel", "dtype"), [("sdpa", torch.float32), ("eager", torch.float16)])
def test_queries_that_see_no_key_are_not_judged_and_the_others_are(kernel, dtype):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=99, initializer_range=0.1, attn_implementation="eager", **sizes
    )
    reference = transformers.LlamaForCausalLM(config).eval()
    port = copy.deepcopy(reference).to(dtype)
    port.set_attn_implementation(kernel)
    inputs = {"input_ids": torch.randint(99, (2, 10)), "attention_mask": torch.ones(2, 10, dtype=torch.long)}
    inputs["attention_mask"][1, :3] = 0
    result = tql.locate(reference, port, kwargs=inputs)
    if kernel == "eager":
        assert result.passed
    else:  # The two kernels give other logits for the padding, and the same for the rest.
        assert "positions that both masks hide" in result.summary["reason"] and not result.rows
        sides = (lambda model=model, **given: model(**given).logits[:, 3:] for model in (reference, port))
        assert tql.locate(*sides, kwargs=inputs).passed
    port.model.layers[1].self_attn.scaling *= 1.1
    [row] = tql.locate(reference, port, kwargs=inputs).rows
    assert row["port_node"] == "model.layers.1.self_attn"


def test_a_folded_norm_is_not_blamed_for_the_fault_before_it():
    torch.manual_seed(0)
    reference = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval()
    reference[2].running_mean.normal_()
    reference[2].running_var.uniform_(0.5, 2)
    folded = nn.utils.fuse_conv_bn_eval(reference[1], reference[2])
    port = nn.Sequential(nn.AvgPool2d(2), folded, nn.Identity(), nn.ReLU())
    [row] = tql.locate(reference, port, torch.randn(4, 3, 12, 12)).rows
    assert (row["name"], row["change"]) == ("0", "it is an AvgPool2d, not a MaxPool2d")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_ports_that_torch_has_rewritten():
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)).eval()
    x = torch.randn(8, 16)
    assert tql.locate(reference, torch.jit.trace(copy.deepcopy(reference), x), x).passed
    assert tql.locate(reference, torch.export.export(reference, (x,)).module(), x, ops=True).passed
    assert tql.locate(reference, torch.ao.quantization.quantize_dynamic(reference), x).passed


@pytest.mark.heavy
def test_noise_is_measured_through_a_step_that_cannot_be_replayed():
    from support import zoo

    # The router uses its logits before it returns them.
    reference, inputs = zoo.tiny("deepseek_v3", 1)
    assert tql.locate(reference, zoo.SOUND_PORTS["autocast"](reference), kwargs=inputs).passed
