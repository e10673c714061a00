"""The methods of torch's that reach a tensor's memory without an op.

The library hooks them while any tensor is in a tag, as `cpp/src/access/methods.h` explains. Inside
a handler, the method that it handles is torch's own.
"""

import ctypes
import enum
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ._library import ops

Handler = TypeVar("Handler", bound=Callable[..., Any])

_KERNEL_LAUNCHERS = "triton.", "torch._inductor."

tags_with_addresses: set[str] = set()
"""The tags whose paused tensors give their `data_ptr`, as under the tools that tms replaces."""


class Trigger(enum.IntEnum):
    """As in `methods.h`."""

    FAILURE = 0
    ADDRESS = 1
    ALWAYS = 2


def handles(method: Any, trigger: Trigger) -> Callable[[Handler], Handler]:
    """Makes the decorated function the handler of a built-in function or method."""
    # A function has its `PyMethodDef` first, and a method has its type and two names before that.
    index = 0 if isinstance(method, types.BuiltinFunctionType) else 3
    fields = ctypes.cast(id(method) + object.__basicsize__, ctypes.POINTER(ctypes.c_void_p))
    definition = fields[index]
    if ctypes.c_char_p.from_address(definition).value != method.__name__.encode():
        raise ImportError("tms does not know how this Python lays out its methods")

    def define(handler: Handler) -> Handler:
        # The hook may be called for as long as the interpreter runs.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(handler))
        ops._define_hook(definition, id(handler), int(trigger))
        return handler

    return define


def unseen(op: Any, *arguments: object) -> Any:
    """Calls one of tms's ops, hidden from modes such as `FakeTensorMode`."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return op(*arguments)


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """None for a tensor that has no storage of its own, such as a sparse or a batched one."""
    with torch._C.DisableTorchFunction():
        is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        return (
            tensor.untyped_storage() if torch._C._has_storage(tensor) and not is_wrapped else None
        )


def _address_of(storage: torch.UntypedStorage, caller: types.FrameType | None) -> int | None:
    """Waits for a storage that is arriving. It returns None if torch is to answer, or to refuse."""
    address, tag, has_memory = unseen(ops._before_raw_use, storage)
    if not address:
        return None
    is_shown = unseen(ops._is_offloaded, storage) or tag in tags_with_addresses
    # Libraries ask for an address in order to find tied weights, but a kernel would fault there.
    module = str(caller and caller.f_globals.get("__name__"))
    return (
        address if has_memory or (is_shown and not module.startswith(_KERNEL_LAUNCHERS)) else None
    )


@handles(torch._C.StorageBase.data_ptr, Trigger.ADDRESS)  # type: ignore[attr-defined]
def _storage_data_ptr(storage: torch.UntypedStorage) -> int:
    address = _address_of(storage, sys._getframe().f_back)
    return address or torch._C.StorageBase.data_ptr(storage)  # type: ignore[attr-defined]


@handles(torch._C.TensorBase.data_ptr, Trigger.ADDRESS)
def _tensor_data_ptr(tensor: torch.Tensor) -> int:
    storage = storage_of(tensor)
    if storage is not None and (address := _address_of(storage, sys._getframe().f_back)):
        return address + int(tensor.storage_offset()) * tensor.itemsize
    return torch._C.TensorBase.data_ptr(tensor)


@handles(torch._C.StorageBase.is_shared, Trigger.FAILURE)  # type: ignore[attr-defined]
def _is_shared(storage: torch.UntypedStorage) -> bool:
    """It fails only for a sealed CPU storage, which is in a tag and so is not in shared memory."""
    return False


@handles(torch._C.StorageBase.resize_, Trigger.FAILURE)  # type: ignore[attr-defined]
def _resize(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
    """Resizing to nothing frees a storage, which needs none of its contents."""
    if size == 0 and storage.resizable() and unseen(ops._paused_tag, storage):
        unseen(ops._free_storage, storage)
    unseen(ops._before_raw_use, storage)
    return torch._C.StorageBase.resize_(storage, size)  # type: ignore[attr-defined, no-any-return]


@handles(torch._C._from_dlpack, Trigger.ALWAYS)
def _from_dlpack(module: object, capsule: Any) -> torch.Tensor:
    """The result may be a second storage over a tag's memory, which no op has made."""
    tensor = torch._C._from_dlpack(capsule)
    unseen(ops._note_storage, tensor.untyped_storage())
    return tensor
