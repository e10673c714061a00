"""Making the methods of `Tensor` that bypass torch's ops work for offloaded weights.

Without this file each of them would raise, because an offloaded storage gives its address only to
ops. The methods are wrapped at the first offload, and do what they did for every other tensor.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ._library import ops

_KEY: Any = torch._C._parse_dispatch_key("TESTING_ONLY_GenericWrapper")


def is_offloaded(tensor: torch.Tensor) -> bool:
    return torch._C._dispatch_keys(tensor).has(_KEY) and bool(_home_of(tensor))


def _home_of(holder: torch.Tensor | torch.UntypedStorage) -> int:
    """The fixed address of an offloaded tensor or storage, and 0 for any other."""
    if isinstance(holder, torch.UntypedStorage):
        return int(ops._home_of(holder))
    home = _home_of(holder.untyped_storage())
    return home and home + int(holder.storage_offset()) * holder.itemsize


def _answer_data_ptr(kind: type) -> None:
    """Libraries ask for an address in order to find tied weights."""
    original = kind.data_ptr  # type: ignore[attr-defined]

    @functools.wraps(original)
    def data_ptr(self: Any) -> Any:
        try:
            return original(self)
        except RuntimeError as error:
            if "is offloaded" in str(error):
                return _home_of(self)
            raise

    kind.data_ptr = data_ptr  # type: ignore[attr-defined]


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


@functools.cache
def support_raw_reads() -> None:
    _answer_data_ptr(torch.Tensor)
    _answer_data_ptr(torch.UntypedStorage)
    _divert("numpy", _numpy)
    _divert("tolist", lambda it: _copy(it, "cpu").tolist())
    _divert("__reduce_ex__", lambda it, protocol: _copy(it, "cpu").__reduce_ex__(protocol))
    _divert("__deepcopy__", lambda it, memo: _copy(it))
    # These two would take the device from the tensor's topmost dispatch key.
    _divert("new", lambda it, *args, **kwargs: it.new_empty(0).new(*args, **kwargs))
    _divert("new_tensor", lambda it, *args, **kwargs: it.new_empty(0).new_tensor(*args, **kwargs))
