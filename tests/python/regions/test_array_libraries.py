"""CuPy's and Numba's memory in a tag. Their own CUDA calls do not reach the fake."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from machine import MIB
from tensors import noise


def test_a_cupy_pointer_owns_a_block_of_the_region(monkeypatch):
    import cupy

    import tms.cupy

    stream = torch.cuda.Stream()
    monkeypatch.setattr(cupy.cuda, "get_device_id", lambda: 0)
    monkeypatch.setattr(
        cupy.cuda, "get_current_stream", lambda: SimpleNamespace(ptr=stream.cuda_stream)
    )
    with tms.region("a"):
        pointer = tms.cupy.allocator(3 * MIB)
    (segment,) = (s for s in torch.cuda.memory_snapshot() if s["address"] == pointer.ptr)
    assert (segment["stream"], pointer.mem.size) == (stream.cuda_stream, 3 * MIB)
    assert (tms.pause().bytes, tms.resume().bytes) == (3 * MIB, 3 * MIB)
    with pytest.raises(MemoryError, match="is out of memory"):
        tms.cupy.allocator(1 << 45)
    del pointer
    assert tms.stats("a")["live_bytes"] == 0


def test_a_numba_pointer_frees_its_block_after_a_wait():
    import tms.numba

    context = mock.Mock(device=SimpleNamespace(id=0))
    with tms.region("a"):
        pointer = tms.numba.Manager(context=context).memalloc(MIB)
    assert pointer.device_pointer_value in [s["address"] for s in torch.cuda.memory_snapshot()]
    assert (tms.pause().bytes, tms.resume().bytes) == (MIB, MIB)
    context.synchronize.assert_not_called()
    del pointer
    context.synchronize.assert_called_once()
    assert tms.stats("a")["live_bytes"] == 0


@pytest.mark.gpu
def test_cupy_arrays_pause_with_their_region():
    import cupy

    import tms.cupy

    cupy.cuda.set_allocator(tms.cupy.allocator)
    with tms.region("a", backup="host"), cupy.cuda.Stream(non_blocking=True):
        array = cupy.arange(MIB)
    assert tms.tag_of(torch.from_dlpack(array)) == "a"
    assert tms.pause().bytes == array.nbytes
    assert cupy.ones(9).sum() + cupy.empty(0).size == 9
    tms.resume()
    assert array.sum() == MIB * (MIB - 1) // 2
    with pytest.raises(MemoryError, match="is out of memory"):
        cupy.empty(1 << 45)
    del array
    assert tms.stats("a")["live_bytes"] == 0


@pytest.mark.gpu
def test_numba_arrays_pause_with_their_region():
    from numba import cuda

    import tms.numba

    cuda.set_memory_manager(tms.numba.Manager)
    source = noise(MIB).numpy()
    with tms.region("a", backup="host"):
        array = cuda.to_device(source)
    assert (tms.pause().bytes, tms.resume().bytes) == (MIB, MIB)
    assert (array.copy_to_host() == source).all()
    assert cuda.current_context().get_memory_info().total == torch.cuda.mem_get_info()[1]
    del array
    assert tms.stats("a")["live_bytes"] == 0
