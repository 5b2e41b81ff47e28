"""What each changed tensor truly does to a model's output, found by running the model twice for each."""

import copy

import torch


def rounded(weight, bits):
    """Round to nearest, with a scale for each row."""
    scale = weight.abs().amax(-1, keepdim=True).clamp(min=1e-12) / (2 ** (bits - 1) - 1)
    return (weight / scale).round() * scale


def quantised(model, bits):
    port = copy.deepcopy(model)
    for parameter in port.parameters():
        if parameter.ndim > 1:
            parameter.data = rounded(parameter.data, bits)
    return port


def distance(output, reference, mask=None):
    """Return the mean KL of logits, or else the relative squared error of all results, in float64."""
    if getattr(output, "logits", None) is not None:
        log_q, log_p = (each.logits.double().log_softmax(-1) for each in (output, reference))
        rows = (log_p.exp() * (log_p - log_q)).sum(-1)
        return float(rows.mean() if mask is None or mask.shape != rows.shape else rows[mask.bool()].mean())
    pairs = [(output, reference)] if torch.is_tensor(output) else zip(output.values(), reference.values())
    pairs = [(a.double(), r.double()) for a, r in pairs if torch.is_tensor(a)]
    if mask is not None:
        pairs = [(a[mask.bool()], r[mask.bool()]) if a.shape[:-1] == mask.shape else (a, r) for a, r in pairs]
    return float(sum((a - r).square().sum() for a, r in pairs) / sum(r.square().sum() for _, r in pairs))


@torch.no_grad()
def true_impacts(model, weights, inputs):
    """Return the whole change, and each tensor's mean effect when changed alone and when restored alone."""
    parameters = {name: each for name, each in model.named_parameters() if name in weights}
    own = {name: each.data for name, each in parameters.items()}
    changed = [name for name in parameters if not torch.equal(own[name], weights[name])]
    reference = model(**inputs)

    def with_changed(names):
        for name in names:
            parameters[name].data = weights[name]
        found = distance(model(**inputs), reference, inputs.get("attention_mask"))
        for name in names:
            parameters[name].data = own[name]
        return found

    total = with_changed(changed)
    others = {name: [other for other in changed if other != name] for name in changed}
    return total, {name: (with_changed([name]) + total - with_changed(others[name])) / 2 for name in changed}
