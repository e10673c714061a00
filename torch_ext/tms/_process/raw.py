"""The C entry points, and torch's pluggable allocator made of them."""

import ctypes
import functools
import weakref
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p

import torch

from .._base.library import library_path

library = ctypes.CDLL(library_path)
library.tms_malloc.argtypes = [c_size_t, c_int, c_void_p]
library.tms_malloc.restype = c_void_p
library.tms_free.argtypes = [c_void_p, c_size_t, c_int, c_void_p]
library.tms_free.restype = None
library.tms_last_error.argtypes = [POINTER(c_int)]
library.tms_last_error.restype = c_char_p


class Block:
    """CUDA memory in the current region, which is freed along with this object."""

    def __init__(self, size: int, device: int, stream: int) -> None:
        self.address: int = library.tms_malloc(min(size, 2**63), device, stream) or 0
        if size and not self.address:
            is_full = c_int()
            message = library.tms_last_error(is_full).decode(errors="replace")
            raise (MemoryError if is_full else RuntimeError)(message)
        self.free = weakref.finalize(self, library.tms_free, self.address, 0, 0, None)
        self.free.atexit = False


@functools.cache
def pluggable_allocator() -> torch.cuda.memory.CUDAPluggableAllocator:
    """For `torch.cuda.memory.change_current_allocator`; its `allocator()` is for a `MemPool`.

    Its memory joins the region that is open, and outside any it is never paused. A `MemPool`
    belongs to the region in which it is first used, and refuses to allocate in another or while its
    tag is paused.

    Prefer `capture_all` for all of torch's memory. Under `change_current_allocator`, torch has no
    memory statistics and no CUDA graphs, convolutions fail if `cudnn.benchmark` is on, and a GPU
    gets peer access only if it has started before the first allocation on the other.
    """
    pluggable = torch.cuda.memory.CUDAPluggableAllocator(
        library_path, "tms_malloc_or_throw", "tms_free"
    )
    hooks = {"record_stream": library.tms_record_stream, "reset": library.tms_empty_cache}
    for name, function in hooks.items():
        getattr(pluggable.allocator(), f"set_{name}_fn")(ctypes.cast(function, c_void_p).value)
    return pluggable
