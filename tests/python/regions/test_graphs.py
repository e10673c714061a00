import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tms
from machine import HAS_GPU, MIB
from tensors import noise, same, tagged


def test_a_graph_replays_after_its_memory_was_paused():
    static = noise(32 * MIB).cuda()
    with tms.graph(graph := torch.cuda.CUDAGraph()):
        out = static.clone().clone()
    assert tms.tag_of(out) == "cuda_graph"
    before = torch.cuda.memory_reserved()
    assert tms.pause().bytes == 64 * MIB
    assert torch.cuda.memory_reserved() == before - 64 * MIB
    tms.resume()
    static.copy_(source := noise(32 * MIB))
    graph.replay()
    assert same(out, source)

    del graph, out
    torch.cuda.empty_cache()
    assert tms.stats()["resident_bytes"] == 0


@pytest.mark.parametrize("by_handle", [True, False])
def test_graphs_share_a_pausable_pool(by_handle):
    static = (source := noise(16 * MIB)).cuda()
    graphs = [torch.cuda.CUDAGraph() for _ in range(3)]
    pool = torch.cuda.graph_pool_handle() if by_handle else None
    with tms.graph(graphs[0], pool=pool, backup="host"):
        first = static.clone().clone()
    with tms.graph(graphs[1], pool=graphs[0].pool(), backup="host"):
        second = first.clone()
    assert tms.stats()["live_bytes"] == 32 * MIB
    with pytest.raises(ValueError, match='belongs to tag "cuda_graph", not "other"'):
        tms.graph(graphs[2], tag="other", pool=graphs[0].pool()).__enter__()

    graphs[0].replay()
    tms.pause()
    with pytest.raises(RuntimeError, match="while it is paused"):
        tms.graph(graphs[2], pool=graphs[0].pool()).__enter__()
    tms.resume()
    graphs[1].replay()
    assert same(second, source)


def test_a_backup_that_the_pool_lacks_is_reported():
    static = noise(MIB).cuda()
    with tms.graph(first := torch.cuda.CUDAGraph(), backup=None):
        static.clone()
    second = tms.graph(torch.cuda.CUDAGraph(), pool=first.pool(), backup="host")
    with pytest.warns(UserWarning, match="this graph gets no backup"), second:
        static.clone()


def test_a_plain_graph_stays_torchs_inside_a_region():
    static = tagged(source := noise(MIB), "cuda", backup="host")
    with tms.region("b"), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = static.clone()
        torch.rand(4, device="cuda")
    # Not even the generator's state, which some versions of torch make at its first use.
    assert tms.stats("b")["live_bytes"] == 0
    with pytest.raises(ValueError, match="already has memory that cannot be paused"):
        tms.graph(torch.cuda.CUDAGraph(), pool=graph.pool()).__enter__()
    tms.pause()
    tms.resume()
    graph.replay()
    assert same(out, source)


@pytest.mark.parametrize("capture", [torch.cuda.graph, tms.graph])
def test_a_capture_refuses_a_pause_and_survives(capture):
    static = tagged(source := noise(MIB), "cuda", backup="host")
    lent, doomed = tagged(source, "cuda"), tagged(source, "cuda", "b", backup="host", retain=True)
    lent.record_stream(torch.cuda.Stream())
    tms.pause("b")
    with capture(graph := torch.cuda.CUDAGraph()):
        out = static.clone()
        with pytest.raises(RuntimeError, match="a CUDA graph is being captured on cuda:0"):
            tms.pause("a")
        del lent, doomed
        tms.empty_cache()
    graph.replay()
    assert same(out, source)
    assert tms.pause("a").bytes == MIB


@pytest.mark.gpu
def test_other_graphs_and_matmuls_outlive_a_paused_graph():
    model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.Dropout()).cuda()
    static = torch.randn(512, 512, device="cuda")

    def forward():
        with torch.no_grad():
            return model(static) @ static

    def replayed(graph, out):
        torch.manual_seed(0)
        graph.replay()
        return out.clone()

    pausable, plain = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with tms.region("first use"):
        forward()
        with tms.graph(pausable):
            pausable_out = forward()
    with torch.cuda.graph(plain):
        plain_out = forward()
    expected = replayed(pausable, pausable_out)
    tms.pause()
    assert torch.equal(replayed(plain, plain_out), expected)
    assert forward().isfinite().all()
    with tms.guard():
        tms.resume()
    assert torch.equal(replayed(pausable, pausable_out), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("inside", [True, False])
def test_reduce_overhead(inside):
    with tms.region("weights", backup="host"):
        model = torch.nn.Linear(256, 256).cuda().requires_grad_(False)
    compiled = torch.compile(model, backend="inductor", mode="reduce-overhead")
    x = torch.randn(32, 256, device="cuda")
    with tms.region("weights", backup="host") if inside else tms.outside():
        for _ in range(4):
            torch.testing.assert_close(compiled(x), model(x))
            tms.pause()
            tms.resume()


def test_a_failed_capture_does_not_stop_later_pauses():
    tensor, stream = tagged(noise(MIB), "cuda"), torch.cuda.current_stream()
    graph = torch.cuda.CUDAGraph()
    with pytest.raises(RuntimeError), torch.cuda.graph(graph):
        torch.cuda.synchronize()
    torch.cuda.set_stream(stream)
    assert tms.pause().bytes == tensor.nbytes
    with tms.region("b"):
        assert tms.tag_of(torch.empty(8, device="cuda")) == "b"


@pytest.mark.skipif(HAS_GPU, reason="only the fake can be slow to begin a capture")
def test_a_capture_that_is_slow_to_begin_still_refuses_a_pause():
    def capture():
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            has_tried.wait()

    _tensor, has_tried = tagged(noise(MIB), "cuda"), threading.Event()
    os.environ["FAKE_CUDA_SLOW_CAPTURE"] = "1"
    with ThreadPoolExecutor(1) as pool:
        captured = pool.submit(capture)
        time.sleep(1.5)
        try:
            with pytest.raises(RuntimeError, match="being captured"):
                tms.pause("a")
        finally:
            has_tried.set()
        captured.result()
