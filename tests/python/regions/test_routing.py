"""What the CUDA allocator takes, and what it leaves to torch."""

import ctypes

import pytest
import torch

import machine
import tms
from machine import MIB, run
from tensors import empty, noise, same, tagged

ROUND_TRIP = """
    source = torch.rand(1 << 20)
    with tms.region(backup="host"):
        tensor = source.cuda()
    other = source.cuda()
    print(tms.pause().bytes, tms.resume().bytes, torch.equal(tensor.cpu(), other.cpu()))
"""
WORKED = f"{4 * MIB} {4 * MIB} True"


def test_tms_may_be_loaded_after_cuda_has_started():
    script = """
    import torch
    early = torch.empty(1 << 20, device="cuda")
    import tms
    early.record_stream(torch.cuda.Stream())
    del early
    """
    assert run(script + ROUND_TRIP) == WORKED


@pytest.mark.parametrize(
    "variables",
    [
        {"PYTORCH_ALLOC_CONF": "expandable_segments:True"},
        {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
        {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
    ],
    ids=str,
)
def test_torch_allocator_settings(variables):
    assert run("\n    import torch, tms" + ROUND_TRIP, **variables) == WORKED


def test_a_graph_is_pausable_under_expandable_segments():
    script = """
        import torch, tms
        static = torch.empty(1 << 20, device="cuda")
        with tms.graph(torch.cuda.CUDAGraph()):
            out = static.clone()
        print(tms.tag_of(out), tms.pause().bytes > 0)
    """
    assert run(script, PYTORCH_ALLOC_CONF="expandable_segments:True") == "cuda_graph True"


REFUSAL = """
    try:
        refused()
    except RuntimeError as error:
        print(error)
"""


def test_cuda_malloc_async_is_refused():
    script = "\n    import tms\n    refused = tms.region().__enter__" + REFUSAL
    output = run(script, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
    assert '"cudaMallocAsync" CUDA allocator, so nothing would be paused' in output


def test_a_pluggable_allocator_is_refused_even_if_it_comes_later():
    script = """
    import torch, tms
    tms.capture_all()
    allocator = torch.cuda.memory.CUDAPluggableAllocator("libc.so.6", "malloc", "free")
    torch.cuda.memory.change_current_allocator(allocator)
    refused = tms.pause
    """
    assert '"pluggable" CUDA allocator, so nothing would be paused' in run(script + REFUSAL)


@pytest.mark.parametrize("tag", ["a", None])
def test_record_stream_delays_reuse(tag):
    side = torch.cuda.Stream()
    with tms.region(tag) if tag else tms.outside():
        tensor, source = empty(16 * MIB, "cuda"), empty(16 * MIB, "cuda")
        address = tensor.data_ptr()
        with torch.cuda.stream(side):
            torch.cuda._sleep(500_000_000)
            tensor.copy_(source)
        tensor.record_stream(side)
        del tensor
        other = empty(16 * MIB, "cuda")
        assert other.data_ptr() != address
        side.synchronize()
        assert empty(16 * MIB, "cuda").data_ptr() == address


def test_a_mem_pool_keeps_its_tensors_inside_a_region():
    pool = torch.cuda.MemPool()
    with tms.region("a"):
        with torch.cuda.use_mem_pool(pool):
            pooled = empty(MIB, "cuda")
            with pytest.raises(RuntimeError, match="while a memory pool or a graph capture"):
                tms.adopt(pooled, "a")
        ours = empty(MIB, "cuda")
    assert (tms.tag_of(pooled), tms.tag_of(ours), len(pool.snapshot())) == (None, "a", 1)
    with torch.cuda.use_mem_pool(pool):
        assert tms.pause().bytes == MIB


def test_raw_memory_and_the_cublas_workspace_join_no_tag():
    with tms.region("a"):
        raw = torch.cuda.caching_allocator_alloc(MIB)
        torch.cuda.current_blas_handle()
    assert tms.stats("a")["live_bytes"] == 0
    torch.cuda.caching_allocator_delete(raw)


def test_one_tag_spans_two_devices():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    source = noise(3 * MIB)
    with tms.region("both", backup="host"), tms.region("second", backup="host", device=1):
        first, second = source.to("cuda:0"), source.to("cuda:1")
    with tms.region("both", backup="host"):
        copied = first.to("cuda:1")
    assert [tms.tag_of(t) for t in (first, second, copied)] == ["both", "second", "both"]
    tms.pause("both")
    assert [torch.cuda.memory_allocated(n) for n in (0, 1)] == [0, 3 * MIB]
    tms.resume("both")
    assert all(same(tensor, source) for tensor in (first, second, copied))
    if not machine.HAS_GPU:
        can_reach = ctypes.CDLL(str(machine.fake_cuda())).fakeCanReach
        assert can_reach(0, ctypes.c_void_p(copied.data_ptr())) & 1


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["matmul", "addmm", "convolution", "fft", "sort", "lstm"])
def test_the_first_use_of_a_library_leaves_nothing_in_the_tag(op):
    x = torch.randn(8, 8, 64, 64, device="cuda")
    lstm = torch.nn.LSTM(64, 64, num_layers=2, dropout=1e-9).cuda()
    torch.backends.cudnn.benchmark = True
    call = {
        "matmul": lambda: x @ x,
        "addmm": lambda: torch.addmm(x[0, 0, 0].half(), x[0, 0].half(), x[0, 1].half()),
        "convolution": lambda: torch.conv2d(x, x[:, :, :3, :3]),
        "fft": lambda: torch.fft.fft2(x),
        "sort": lambda: x.flatten().sort().values,
        "lstm": lambda: lstm(x[0])[0].detach(),
    }[op]
    with tms.region("a"):
        expected = call().cpu()
    assert tms.pause().bytes == 0
    torch.testing.assert_close(call().cpu(), expected)


def test_a_capture_on_a_peer_refuses_a_pause_and_survives():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    source = noise(MIB)
    static = source.cuda()
    tensor = tagged(static, "cuda:1")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = static.clone()
        with pytest.raises(RuntimeError, match="being captured on cuda:0"):
            tms.pause()
    graph.replay()
    assert same(out, tensor)
