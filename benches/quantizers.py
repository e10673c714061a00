"""The usual ways to turn a matrix into 8-bit weights. The scales are left out."""

from collections.abc import Callable
from functools import partial

import torch


def _symmetric(dtype: torch.dtype, dims: list[int], weight: torch.Tensor) -> torch.Tensor:
    unit = weight / weight.abs().amax(dims, keepdim=True).clamp_min(1e-12)
    if dtype.is_floating_point:
        return (unit * torch.finfo(dtype).max).to(dtype)
    return (unit * torch.iinfo(dtype).max).round().to(dtype)


def _with_zero_point(weight: torch.Tensor) -> torch.Tensor:
    least, most = weight.aminmax(dim=1, keepdim=True)
    step = (most - least).clamp_min(1e-12) / 255
    return ((weight / step).round() - (least / step).round()).clamp(0, 255).to(torch.uint8)


# Each row is a channel with a scale of its own, unless the name says otherwise.
QUANTIZERS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "e4m3": partial(_symmetric, torch.float8_e4m3fn, [1]),
    "e4m3 per tensor": partial(_symmetric, torch.float8_e4m3fn, [0, 1]),
    "e5m2": partial(_symmetric, torch.float8_e5m2, [1]),
    "e5m2 per tensor": partial(_symmetric, torch.float8_e5m2, [0, 1]),
    "int8": partial(_symmetric, torch.int8, [1]),
    "uint8": _with_zero_point,
}
