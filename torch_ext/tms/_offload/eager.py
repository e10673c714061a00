"""Keeping torch.compile away from offloaded weights.

A compiled kernel reads a weight's memory without an op, which an offload refuses.
"""

import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch._higher_order_ops.utils import _in_hop_compile
from torch._subclasses.fake_tensor import FakeTensorConverter, UnsupportedFakeTensorException

from .._base.patches import wrap
from .raw_reads import is_offloaded


def _refuse_weights(
    original: Callable[..., Any],
    converter: Any,
    /,
    fake_mode: Any,
    t: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    # What `torch.cond` and its kind compile by themselves runs as ordinary ops.
    makes_kernels = torch._guards.CompileContext.try_get() is not None and not _in_hop_compile()
    if makes_kernels and isinstance(t, torch.Tensor) and is_offloaded(t):
        raise UnsupportedFakeTensorException("tms has offloaded this weight")
    return original(converter, fake_mode, t, *args, **kwargs)


def break_graphs_at_weights(undo: ExitStack) -> None:
    """The compiler traces with fake tensors, and runs eagerly the code whose tensors have none."""
    wrap(undo, FakeTensorConverter, "from_real_tensor", _refuse_weights)


class _EagerCall:
    """Stands where `Module.compile` puts its compiled call, which a copy of the module omits."""

    def __init__(self, module: torch.nn.Module) -> None:
        # A cycle would keep a deleted model's memory until the garbage collector runs.
        self._module = weakref.ref(module)
        self._call = torch.compiler.disable(torch.nn.Module._call_impl)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._module(), *args, **kwargs)


def keep_eager(modules: Iterable[torch.nn.Module]) -> None:
    """Transformers compiles a model unasked when it generates with a static cache.

    With a graph break at each weight, that would take long and gain nothing.
    """
    for module in modules:
        if hasattr(type(module), "get_compiled_call") and hasattr(module, "generate"):
            module._compiled_call_impl = _EagerCall(module)


def stop_keeping_eager(modules: Iterable[torch.nn.Module]) -> None:
    for module in modules:
        if isinstance(module._compiled_call_impl, _EagerCall):
            del module._compiled_call_impl
