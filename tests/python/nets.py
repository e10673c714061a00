"""A small model for a residency to serve, and a way to have it evicted."""

import torch
from torch import nn

from machine import MIB
from tensors import noise, tagged

WIDTH = 1024


class Net(nn.Module):
    """It has 4 MiB of weights, and calls `during` in the middle of each method."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, WIDTH, bias=False).requires_grad_(False)

    def forward(self, x, during=None):
        if during:
            during()
        return self.layer(x)

    def predict(self, x, during=None):
        if during:
            during()
        return x @ self.layer.weight.t()

    def stream(self, x):
        while True:
            x = yield self.layer(x)


def inputs(device="cpu"):
    return torch.linspace(-1, 1, 2 * WIDTH, device=device).view(2, WIDTH)


def evict(residency, device):
    """Has the scheduler empty a budget of 16 MiB. Python hears nothing of such a pause."""
    _filler = tagged(noise(16 * MIB), device, "filler")
    residency.use("filler", timeout=60).release()
    residency.remove("filler")
