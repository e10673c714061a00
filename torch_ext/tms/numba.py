"""Numba's device arrays in tms's heaps: `numba.cuda.set_memory_manager(tms.numba.Manager)`, or
`NUMBA_CUDA_MEMORY_MANAGER=tms.numba`."""

import ctypes
import weakref
from typing import Any

import torch
from numba import cuda
from numba.cuda.cudadrv import driver

from ._process.raw import Block


class Manager(cuda.HostOnlyCUDAMemoryManager):
    """Arrays join the current region."""

    interface_version = 1

    def initialize(self) -> None:
        """There is nothing to set up."""

    def memalloc(self, size: int) -> Any:
        block = Block(size, int(self.context.device.id), 0)
        context = weakref.proxy(self.context)

        def free() -> None:
            # Numba names no stream, and counts on a free waiting as cuMemFree does.
            context.synchronize()
            block.free()

        pointer: Any = ctypes.c_void_p(block.address)
        if getattr(driver, "USE_NV_BINDING", False):
            pointer = driver.binding.CUdeviceptr(block.address)
        return cuda.MemoryPointer(context, pointer, size, finalizer=free)

    def get_memory_info(self) -> Any:
        return cuda.MemoryInfo(*torch.cuda.mem_get_info(int(self.context.device.id)))

    def get_ipc_handle(self, memory: Any) -> Any:
        raise RuntimeError("tms: its memory has no legacy CUDA IPC handle")


_numba_memory_manager = Manager
