"""Making the methods of `Tensor` that copy its memory without an op work for offloaded weights.

Without this file each of them would raise, because an offloaded storage gives its address only to
ops. The methods are wrapped while an offload exists, and do what they did for every other tensor.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from weakref import WeakValueDictionary

import torch

from .._access.methods import storage_of
from .._base.library import ops, unseen
from .._base.patches import wrap


def is_offloaded(tensor: torch.Tensor) -> bool:
    storage = storage_of(tensor)
    # An offloaded storage cannot be resized, which is quicker to ask.
    return storage is not None and not storage.resizable() and unseen(ops._is_offloaded, storage)


def _divert(
    instead: Callable[..., Any], original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    is_diverted = not torch.compiler.is_compiling() and is_offloaded(args[0])
    return (instead if is_diverted else original)(*args, **kwargs)


def _copy(tensor: torch.Tensor, device: str | None = None) -> torch.Tensor:
    return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)


def _numpy(tensor: torch.Tensor, *, force: bool = False) -> Any:
    array = _copy(tensor).numpy(force=force)
    # A write to the array would not reach the weight.
    array.flags.writeable = False
    return array


_pickled: WeakValueDictionary[object, torch.Tensor] = WeakValueDictionary()
"""The copies that a pickler has been given and still holds, so that it writes tied weights once."""


def _reduce(tensor: torch.Tensor, protocol: int) -> tuple[Any, ...]:
    view = (
        tensor.untyped_storage()._cdata,
        tensor.data_ptr(),
        tensor.dtype,
        tensor.shape,
        tensor.stride(),
    )
    if (copy := _pickled.get(view)) is None:
        copy = _pickled[view] = _copy(tensor.detach(), "cpu")
    rebuild = torch._utils._rebuild_device_tensor_from_cpu_tensor
    return rebuild, (copy, tensor.dtype, str(tensor.device), tensor.requires_grad)


def support_raw_reads(undo: ExitStack) -> None:
    methods = {
        "numpy": _numpy,
        "tolist": lambda tensor: _copy(tensor, "cpu").tolist(),
        "__reduce_ex__": _reduce,
    }
    for name, instead in methods.items():
        wrap(undo, torch.Tensor, name, functools.partial(_divert, instead))  # type: ignore[arg-type]
