"""Having CUDA load common kernels while a model's weights cross the link.

CUDA loads each kernel at its first use. That costs a process's first pass about 0.3 s, which is as
long as 16 GB take to arrive. The waiting thread makes those first uses meanwhile.
"""

import contextlib
from collections.abc import Callable

import torch
from torch.nn.functional import linear, scaled_dot_product_attention

from .._regions.regions import outside

_LEAST_LEFT = 2 << 30
"""With fewer bytes to come, a step could outlast the load."""

_STEPS: list[Callable[[torch.Tensor], object]] = [
    lambda x: linear(x, x[0, 0]),
    lambda x: x.float() @ x.float(),
    lambda x: scaled_dot_product_attention(x, x, x, is_causal=True),
    lambda x: x.float().pow(2).mean(-1).rsqrt(),
    lambda x: torch.cat([-x, x * x + x]),
]


def warming_up(weight: torch.Tensor) -> Callable[[int], None]:
    """Gives a function that takes one step at each call, for a model with weights like `weight`."""
    steps = iter(_STEPS if weight.is_cuda and weight.is_floating_point() else ())

    def take_step(bytes_left: int) -> None:
        if bytes_left >= _LEAST_LEFT and (step := next(steps, None)):
            # A step may lack memory or a kernel for the dtype, and the load does not need it.
            with contextlib.suppress(RuntimeError), outside():
                step(torch.zeros(1, 2, 128, 128, dtype=weight.dtype, device=weight.device))

    return take_step
