"""`compare_models` stands in for NVIDIA's compare_models_thoroughly. Needs torch."""

import copy

import torch

from tensorql.compat import compare_models

model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8))
model.register_buffer("inv_freq", torch.arange(4.0), persistent=False)

restored = copy.deepcopy(model)
restored.inv_freq.zero_()  # A state dict leaves this buffer out, so comparing state dicts would miss it.

print(compare_models(model, restored))
