"""Finds every bug in a numpy port of a torch model, in one call. Needs the 'torch' extra.

    python examples/locate_port_bugs.py

The port has two bugs, so it exits 1. It also shows the verdict once they are mended.
"""

import sys
from functools import partial

import numpy as np
import torch
from torch import nn

import tensorql as tql


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(Block() for _ in range(3)))

    def forward(self, x):
        return self.blocks(x)


def port(x, tap, weights, bugs):
    """Each step goes through `tap`, and the port goes on with what that returns."""

    def linear(name, h):
        bias = 0 if bugs and name == "blocks.2.down" else weights[f"{name}.bias"]
        return tap(name, h @ weights[f"{name}.weight"].T + bias)

    for block in ("blocks.0", "blocks.1", "blocks.2"):
        variance = x.var(-1, keepdims=True, ddof=int(bugs and block == "blocks.1"))
        h = tap(f"{block}.norm", (x - x.mean(-1, keepdims=True)) / np.sqrt(variance + 1e-5))
        x = tap(block, x + linear(f"{block}.down", np.tanh(linear(f"{block}.up", h))))
    return x


torch.manual_seed(0)
reference, batch = Model(), np.random.default_rng(0).standard_normal((16, 32), np.float32)
weights = {name: value.numpy() for name, value in reference.state_dict().items()}

result = tql.locate(reference, partial(port, weights=weights, bugs=True), (batch,))
print(result)
print("once mended:", tql.locate(reference, partial(port, weights=weights, bugs=False), (batch,)))
sys.exit(0 if result.passed else 1)
