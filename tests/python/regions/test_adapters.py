"""One pool for torch's pluggable allocator, MemPool and C callers."""

import ctypes

import pytest
import torch

import tms
from machine import MIB, run
from tensors import empty, noise, same
from tms._process.raw import library


def test_the_c_entry_points_honour_device_and_stream():
    device, stream = torch.cuda.device_count() - 1, torch.cuda.Stream(torch.cuda.device_count() - 1)
    with tms.region("a"):
        tagged = library.tms_malloc(3 * MIB, device, stream.cuda_stream)
    untagged = library.tms_malloc(MIB, 0, None)
    (segment,) = (s for s in torch.cuda.memory_snapshot() if s["address"] == tagged)
    assert (segment["device"], segment["stream"]) == (device, stream.cuda_stream)
    assert (tms.pause().bytes, tms.stats()["resident_bytes"]) == (3 * MIB, 2 * MIB)
    for block in tagged, untagged, None:
        library.tms_free(block, 0, 0, None)
    assert tms.stats()["live_bytes"] == 0


@pytest.mark.parametrize(
    ("size", "device", "message", "is_full"),
    [(1 << 50, 0, b"is out of memory", 1), (8, 300, b"there is no cuda:300", 0)],
)
def test_a_c_failure_is_null_and_a_reason(size, device, message, is_full):
    flag = ctypes.c_int()
    assert library.tms_malloc(size, device, None) is None
    assert message in library.tms_last_error(flag)
    assert flag.value == is_full


def test_tms_can_be_torchs_pluggable_allocator():
    script = """
        import torch, tms
        torch.cuda.memory.change_current_allocator(tms.pluggable_allocator())
        source = torch.rand(1 << 20)
        with tms.region("a", backup="host"):
            tensor = source.cuda()
            torch.cuda.current_blas_handle()
        other = source.cuda()
        other.record_stream(torch.cuda.Stream())
        print(tms.pause().bytes, torch.equal(other.cpu(), source))
        print(tms.resume().bytes, torch.equal(tensor.cpu(), source))
        try:
            torch.empty(1 << 50, device="cuda")
        except torch.OutOfMemoryError:
            del tensor
            torch.cuda.empty_cache()
            print(tms.stats("a")["resident_bytes"])
    """
    assert run(script).split() == [str(4 * MIB), "True", str(4 * MIB), "True", "0"]


def test_a_mem_pool_takes_its_segments_from_the_region():
    source = noise(16 * MIB)
    pool = torch.cuda.MemPool(tms.pluggable_allocator().allocator())
    with tms.region("a", backup="host"), torch.cuda.use_mem_pool(pool):
        tensor = source.cuda()
    assert (tms.tag_of(tensor), torch.cuda.memory_reserved()) == ("a", 16 * MIB)
    with torch.cuda.use_mem_pool(pool), pytest.raises(RuntimeError, match='memory in tag "a"'):
        empty(8, "cuda")
    tms.pause()
    with (
        tms.region("a", backup="host"),
        torch.cuda.use_mem_pool(pool),
        pytest.raises(RuntimeError, match="while it is paused"),
    ):
        empty(8, "cuda")
    tms.resume()
    assert same(tensor, source)
    del tensor, pool
    torch.cuda.empty_cache()
    assert tms.stats()["resident_bytes"] == 0


def test_scattered_memory_and_other_streams_memory_are_reused():
    tms.capture_all()
    empty(512 * MIB, "cuda")
    kept = [empty(16 * MIB, "cuda") for _ in range(32)][::2]
    source = noise(128 * MIB)
    with torch.cuda.stream(torch.cuda.Stream()):
        stitched = [source.cuda(), source.cuda()]
        assert all(same(tensor, source) for tensor in stitched)
    assert torch.cuda.max_memory_reserved() == sum(t.nbytes for t in kept + stitched)
    stats = tms.stats("default")
    assert (stats["stitches"], stats["stream_waits"], stats["efficiency_percent"]) == (2, 1, 100)
