"""Letting code that only inspects a model, such as `state_dict`, run while the model is paused."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .._base.library import ops
from .._base.tensors import parts_of
from .._regions.regions import outside
from .methods import shows_all_addresses


class _ReadBackups(TorchDispatchMode):
    """An op that would read a tensor in a tag gets a copy instead, on `device` or on its own."""

    def __init__(self, device: str | None) -> None:
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = args, kwargs or {}
        if func.namespace == "aten" and any(map(_is_tagged, tree_leaves(arguments))):
            # In inference mode an op such as `contiguous` comes whole, and passes for a view.
            if func._can_decompose() and func.is_view:
                with self:
                    return func.decompose(*args, **arguments[1])
            if not (func.is_view or func._schema.is_mutable):
                arguments = tree_map_only(torch.Tensor, self._readable, arguments)
        return func(*arguments[0], **arguments[1])

    def _readable(self, tensor: torch.Tensor) -> torch.Tensor:
        if not _is_tagged(tensor):
            return tensor.to(self._device)
        copy = torch.empty_like(tensor, device=self._device)
        ops.copy_state({"tensor": tensor}, {"tensor": copy})
        return copy


def _is_tagged(value: object) -> bool:
    is_plain = isinstance(value, torch.Tensor) and not value.is_meta and not parts_of(value)
    return is_plain and ops.tag_of(value) is not None


@contextmanager
def reading_backups(device: str | None = "cpu") -> Iterator[None]:
    """Inside, this thread's ops read paused and offloaded tensors, and give results on `device`."""
    token = shows_all_addresses.set(True)
    try:
        with outside(), _ReadBackups(device):
            yield
    finally:
        shows_all_addresses.reset(token)
