"""How far honest runs move small tensors, which is what the default tolerance must allow.

python tests/benchmarks/tolerance.py

For each kind of run it prints how many tensors torch.testing accepts, and how many of those TensorQL calls
`differs`. `needed` is the largest share of a tensor's size that `atol` had to be, in any of the three norms,
beyond `rtol` and underflow. The default allows 1e-5 / ORDINARY_SIZE. It downloads distilgpt2 and MiniLM.
"""

import copy

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from transformers import AutoModel, BertConfig, BertModel

import tensorql as tql
from tensorql.aggregations.tolerance import ORDINARY_SIZE, default_tolerance, underflow
from tensorql.core.dtypes import dtype_named

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
NORMS = (lambda x: x.mean(), lambda x: x.square().mean().sqrt(), lambda x: x.max())


def needed(ref, act):
    """None if torch.testing refuses the pair."""
    dtypes = [dtype_named(str(side.dtype).removeprefix("torch.")) for side in (ref, act)]
    atol, rtol = default_tolerance(*dtypes)
    if not torch.allclose(act.double(), ref.double(), rtol, atol):
        return None
    error = (act.double() - ref.double()).abs()
    size = ref.double().abs()
    floor = max(map(underflow, dtypes))
    shares = [(norm(error) - floor) / norm(size) - rtol for norm in NORMS if norm(error) > floor]
    return float(max([0, *shares]))


def report(kind, ref, act):
    shares = {name: needed(ref[name], act[name]) for name in ref}
    accepted = {name: share for name, share in shares.items() if share is not None}
    refused = [row["name"] for row in tql.diff(ref, act) if row["status"] == "differs"]
    n_refused = len(accepted.keys() & refused)
    most = max(accepted.values(), default=0)
    print(f"{kind:<56}{len(ref):>8}{len(accepted):>8}{n_refused:>8}{most:>10.1e}", flush=True)


def report_noise_apart(kind, ref, act):
    """A key's bias moves all scores of a row alike, so its true gradient is zero."""
    noise = [name for name in ref if "key.bias" in name]
    rest = [name for name in ref if name not in noise]
    for label, names in ((kind, rest), (f"{kind}, key biases", noise)):
        report(label, {name: ref[name] for name in names}, {name: act[name] for name in names})


def casts():
    weights = load_file(hf_hub_download("distilbert/distilgpt2", "model.safetensors"))
    weights = {name: weight.flatten()[:200_000] for name, weight in weights.items()}
    tiny = {f"1e-{power}": torch.randn(10_000, dtype=torch.float64) / 10.0**power for power in range(1, 48)}
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        for kind, ref in (("weights", weights), ("tiny values", tiny)):
            report(f"{kind} cast to {dtype}", ref, {name: value.to(dtype) for name, value in ref.items()})
    least = torch.finfo(torch.float32).smallest_normal
    flushed = {name: torch.where(value.abs() < least, 0, value).float() for name, value in tiny.items()}
    report("tiny values, float32 subnormals flushed to zero", tiny, flushed)


def backward(model, tokens, n_parts):
    for part in tokens.chunk(n_parts):
        output = model(part).last_hidden_state
        target = torch.sin(part[..., None] * torch.arange(output.shape[-1]))
        ((output - target).square().mean() / n_parts).backward()


def gradients(model, tokens, n_parts):
    model = copy.deepcopy(model)
    backward(model, tokens, n_parts)
    return {name: weight.grad for name, weight in model.named_parameters()}


def moments(model, batches, n_parts, learning_rate):
    model = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate)
    for tokens in batches:
        optimizer.zero_grad()
        backward(model, tokens, n_parts)
        optimizer.step()
    return {
        f"{name}.{moment}": optimizer.state[weight][moment]
        for name, weight in model.named_parameters()
        for moment in ("exp_avg", "exp_avg_sq")
    }


def activations(model, tokens):
    model = copy.deepcopy(model)
    seen = {}
    for name, module in model.named_modules():
        if not list(module.children()):
            module.register_forward_hook(lambda _, __, output, name=name: seen.update({name: output}))
    with torch.no_grad():
        model(tokens)
    return seen


def training():
    model = AutoModel.from_pretrained(MINILM, add_pooling_layer=False, attn_implementation="eager").eval()
    fused = AutoModel.from_pretrained(MINILM, add_pooling_layer=False, attn_implementation="sdpa").eval()
    batches = torch.randint(1000, 3000, (100, 4, 16))
    tokens = batches[0]

    ref = activations(model, tokens)
    act = activations(fused, tokens)
    report("activations, fused attention", ref, act)
    shrunk = [{name: value / 2**14 for name, value in side.items()} for side in (ref, act)]
    report("the same, times 2^-14", *shrunk)

    ref = gradients(model, tokens, 1)
    report_noise_apart("gradients, reordered and accumulated", ref, gradients(fused, tokens.flip(0), 2))
    report_noise_apart("gradients against float64", gradients(copy.deepcopy(model).double(), tokens, 1), ref)

    small = BertConfig(
        vocab_size=3000, hidden_size=64, num_hidden_layers=2, num_attention_heads=4, intermediate_size=128
    )
    small.hidden_act = "relu"
    untrained = BertModel(small, add_pooling_layer=False).eval()
    for kind, start, n_steps, rate in (
        ("fine-tuning", model, 10, 1e-4),
        ("from scratch", untrained, 100, 1e-3),
    ):
        ref = moments(start, batches[:n_steps], 1, rate)
        act = moments(start, batches[:n_steps].flip(1), 2, rate)
        report_noise_apart(f"Adam's moments, reordered, {kind}", ref, act)


if __name__ == "__main__":
    torch.manual_seed(0)
    print(f"allowed: {1e-5 / ORDINARY_SIZE:.1e}")
    print(f"{'':<56}{'tensors':>8}{'torch':>8}{'differs':>8}{'needed':>10}")
    casts()
    training()
