"""Having CUDA load common kernels while a model is built and its weights cross the link.

CUDA loads each kernel at its first use. That costs a process's first pass 0.3 to 0.5 s, which is as
long as 16 GB take to arrive. A thread makes those first uses meanwhile.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
from torch.nn import functional

from .._regions.regions import outside

_STEPS: list[Callable[[torch.Tensor], object]] = [
    lambda x: functional.linear(x, x[0, 0]),
    lambda x: functional.scaled_dot_product_attention(x, x, x, is_causal=True),
    lambda x: x.float() @ x.float(),
    lambda x: x.float().pow(2).mean(-1).rsqrt().to(x.dtype),
    lambda x: torch.cat([-x, x * x + x]),
    lambda x: functional.embedding(torch.arange(128, device=x.device), x[0, 0]),
    lambda x: (x.float().sin(), x.float().cos(), functional.silu(x)),
    lambda x: ((x.long() - 1).cumsum(-1) == 0).all() & (x != 0).any(),
    lambda x: (functional.layer_norm(x, [128]), functional.gelu(x), x.softmax(-1).argmax()),
]

_remaining: dict[torch.device, Iterator[Callable[[torch.Tensor], object]]] = {}


@contextmanager
def warming_up(device: torch.device | None, dtype: object) -> Iterator[None]:
    """Until the block ends, takes the steps that a GPU has not had.

    The library has yet to read the model's dtype, so a `dtype` that names none counts as bf16.
    """
    is_lazy = os.environ.get("CUDA_MODULE_LOADING") != "EAGER"
    if device is None or device.type != "cuda" or not is_lazy:
        yield
        return
    steps, has_ended = _remaining.setdefault(device, iter(_STEPS)), threading.Event()
    named = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    chosen = named if isinstance(named, torch.dtype) else torch.bfloat16

    def take_steps() -> None:
        while not has_ended.is_set() and (step := next(steps, None)):
            # A step may lack memory or a kernel, and the load does not need it.
            with contextlib.suppress(RuntimeError), outside(), torch.cuda.device(device):
                step(torch.zeros(1, 2, 128, 128, dtype=chosen, device=device))

    with ThreadPoolExecutor(1, "tms") as thread:
        try:
            thread.submit(take_steps)
            yield
        finally:
            has_ended.set()
