"""Keeping torch.compile away from offloaded weights.

A compiled kernel reads a weight's memory without an op, which an offload refuses.
"""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorConverter, UnsupportedFakeTensorException

from ._raw_reads import is_offloaded


@functools.cache
def break_graphs_at_weights() -> None:
    """The compiler traces with fake tensors, and runs eagerly the code whose tensors have none."""
    original = FakeTensorConverter.from_real_tensor

    @functools.wraps(original)
    def from_real_tensor(self: Any, fake_mode: Any, t: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(t, torch.Tensor) and is_offloaded(t):
            raise UnsupportedFakeTensorException("tms has offloaded this weight")
        return original(self, fake_mode, t, *args, **kwargs)

    FakeTensorConverter.from_real_tensor = from_real_tensor  # type: ignore[method-assign]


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
