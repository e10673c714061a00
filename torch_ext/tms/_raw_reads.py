"""Making the methods of `Tensor` that bypass torch's ops work for offloaded weights.

Without this file each of them would raise, because an offloaded storage gives its address only to
ops. The methods are wrapped at the first offload, and do what they did for every other tensor.
"""

import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch

from ._library import ops

_KEY: Any = torch._C._parse_dispatch_key("TESTING_ONLY_GenericWrapper")


def is_offloaded(tensor: torch.Tensor) -> bool:
    is_watched = torch._C._dispatch_keys(tensor).has(_KEY)
    return is_watched and bool(ops._offloaded_address(tensor.untyped_storage()))


def _data_ptr(tensor: torch.Tensor) -> int:
    """Libraries ask for an address in order to find tied weights."""
    return tensor.untyped_storage().data_ptr() + int(tensor.storage_offset()) * tensor.itemsize


def _answer_for_storages(name: str, answer: Callable[[Any, int], object]) -> None:
    """Has a method of an offloaded storage return `answer` of the storage and its address."""
    original = getattr(torch.UntypedStorage, name)

    @functools.wraps(original)
    def method(self: torch.UntypedStorage) -> object:
        # An offloaded storage cannot be resized, which is quicker to ask.
        address = 0 if self.resizable() else ops._offloaded_address(self)
        return answer(self, address) if address else original(self)

    setattr(torch.UntypedStorage, name, method)


def _divert(name: str, instead: Callable[..., Any]) -> None:
    """Has a method call `instead`, with the method's own arguments, for an offloaded tensor."""
    original = getattr(torch.Tensor, name)

    @functools.wraps(original)
    def method(self: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        is_diverted = not torch.compiler.is_compiling() and is_offloaded(self)
        return (instead if is_diverted else original)(self, *args, **kwargs)

    setattr(torch.Tensor, name, method)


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


@functools.cache
def support_raw_reads() -> None:
    _answer_for_storages("data_ptr", lambda _, address: address)
    # Torch lets an exception in this method abort the process.
    _answer_for_storages("is_shared", lambda storage, _: storage.is_cuda)
    _divert("data_ptr", _data_ptr)
    _divert("numpy", _numpy)
    _divert("tolist", lambda it: _copy(it, "cpu").tolist())
    _divert("__reduce_ex__", _reduce)
    _divert("__deepcopy__", lambda it, memo: _copy(it))
    # These two would take the device from the tensor's topmost dispatch key.
    _divert("new", lambda it, *args, **kwargs: it.new_empty(0).new(*args, **kwargs))
    _divert("new_tensor", lambda it, *args, **kwargs: it.new_empty(0).new_tensor(*args, **kwargs))
