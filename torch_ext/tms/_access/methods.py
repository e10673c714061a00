"""The methods of torch's that reach a tensor's memory without an op.

The library hooks them while any tensor is in a tag, as `cpp/src/access/methods.h` explains. Inside
a handler, the method that it handles is torch's own.
"""

import ctypes
import enum
import sys
import types
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

from .._base.library import ops, unseen
from .._base.logs import warn

Handler = TypeVar("Handler", bound=Callable[..., Any])

_KERNEL_LAUNCHERS = "triton.", "torch._inductor.", __name__
_STATIC_LAUNCHER = "torch._inductor.runtime.static_triton_launcher"
_TRITON_LAUNCHER = "triton.backends."

tags_with_addresses: set[str] = set()
"""The tags whose paused tensors give their `data_ptr`, as under the tools that tms replaces."""

shows_all_addresses = ContextVar("tms.shows_all_addresses", default=False)
"""Whether every paused tensor gives its `data_ptr`, by which libraries find tied weights."""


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


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """None for a tensor that has no storage of its own, such as a sparse or a batched one."""
    with torch._C.DisableTorchFunction():
        is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        return (
            tensor.untyped_storage() if torch._C._has_storage(tensor) and not is_wrapped else None
        )


def storage_id(tensor: torch.Tensor) -> int:
    """It is the same for all views of a storage, and 0 for a sparse tensor."""
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else 0


def _module_of(frame: types.FrameType | None) -> str:
    """Code that was generated has no module, and counts as its caller's."""
    while frame and "__name__" not in frame.f_globals:
        frame = frame.f_back
    return str(frame.f_globals["__name__"]) if frame else ""


def _address_of(storage: torch.UntypedStorage, caller: str) -> int | None:
    """Waits for a storage that is arriving. It returns None if torch is to answer, or to refuse."""
    address, tag, has_memory = unseen(ops._before_raw_use, storage)
    if not address:
        return None
    # Libraries ask for an address in order to find tied weights, but a kernel would fault there.
    is_shown = unseen(ops._is_offloaded, storage) or tag in tags_with_addresses
    is_shown |= shows_all_addresses.get()
    is_for_kernel = caller.startswith(_KERNEL_LAUNCHERS)
    return address if has_memory or (is_shown and not is_for_kernel) else None


@handles(torch._C.StorageBase.data_ptr, Trigger.ADDRESS)  # type: ignore[attr-defined]
def _storage_data_ptr(storage: torch.UntypedStorage) -> int:
    address = _address_of(storage, _module_of(sys._getframe().f_back))
    return address or torch._C.StorageBase.data_ptr(storage)  # type: ignore[attr-defined]


@handles(torch._C.TensorBase.data_ptr, Trigger.ADDRESS)
def _tensor_data_ptr(tensor: torch.Tensor) -> int | None:
    caller, storage = _module_of(sys._getframe().f_back), storage_of(tensor)
    try:
        if storage is not None and (address := _address_of(storage, caller)):
            return address + int(tensor.storage_offset()) * tensor.itemsize
        return torch._C.TensorBase.data_ptr(tensor)
    except RuntimeError as error:
        if caller.startswith(_STATIC_LAUNCHER):
            return None  # It would crash on an exception, but it refuses what is not a number.
        if caller.startswith(_TRITON_LAUNCHER):
            warn(str(error).removeprefix("tms: "))  # It raises a TypeError in place of the cause.
        raise


def _hook_static_launcher(launch: Any) -> None:
    @handles(launch, Trigger.FAILURE)
    def raise_the_cause(arguments: tuple[Any, ...]) -> Any:
        """The launcher's own error does not say why a tensor had no address."""
        *_, kernel_arguments, _stream = arguments
        for tensor in (
            argument for argument in kernel_arguments if isinstance(argument, torch.Tensor)
        ):
            tensor.data_ptr()
        return launch(*arguments)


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


def _hook_reshaping(method: Any) -> None:
    @handles(method, Trigger.ALWAYS)
    def resize(tensor: torch.Tensor, args: Any, kwargs: Any = None) -> Any:
        """Torch sets the new shape first, and would leave it over a storage that has not grown."""
        if (storage := storage_of(tensor)) is None or not unseen(ops._before_raw_use, storage)[0]:
            return method(tensor, *args, **kwargs or {})
        layout = tensor.shape, tensor.stride()
        try:
            return method(tensor, *args, **kwargs or {})
        except RuntimeError:
            if tensor.shape != layout[0]:
                tensor.as_strided_(*layout)
            raise


def _hook_export(function: Any) -> None:
    @handles(function, Trigger.ALWAYS)
    def export(module: object, args: Any, kwargs: Any = None) -> Any:
        """The capsule may come back as a second storage over a tag's memory, which no op makes."""
        tensors = (
            argument
            for argument in (*args, *(kwargs or {}).values())
            if isinstance(argument, torch.Tensor)
        )
        for storage in map(storage_of, tensors):
            if storage is not None:
                unseen(ops._before_raw_use, storage)
                unseen(ops._note_export, storage)
        return function(*args, **kwargs or {})


_hook_reshaping(torch._C.TensorBase.resize_)
_hook_reshaping(torch._C.TensorBase.resize_as_)
_hook_export(torch._C._to_dlpack)
_hook_export(torch._C._to_dlpack_versioned)
if launcher := getattr(torch._C, "_StaticCudaLauncher", None):
    _hook_static_launcher(launcher._launch_kernel)
