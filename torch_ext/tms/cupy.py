"""CuPy arrays in tms's heaps: `cupy.cuda.set_allocator(tms.cupy.allocator)`.

CuPy caches FFT plans together with their work areas, so make those plans under `outside()`. tms
cannot stop CuPy from using a paused array.
"""

from typing import Any

import cupy

from ._process.raw import Block

# A stream that has freed a block may be waited for later, so it must not be destroyed.
_streams: dict[int, Any] = {}


def allocator(size: int) -> Any:
    """Memory for the current device and stream, which joins the current region."""
    device, stream = cupy.cuda.get_device_id(), cupy.cuda.get_current_stream()
    _streams[stream.ptr] = stream
    block = Block(size, device, stream.ptr)
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(block.address, size, block, device), 0)
