"""The stand-in, driven as SGLang, Megatron-LM, slime and miles drive it, in both hook modes."""

import importlib.metadata
import importlib.util
import multiprocessing
import os
import sys
import types
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch

import receiver
from machine import MIB, call, import_stand_in

# Not made by torch, whose threads a forked test would miss.
SOURCE = torch.frombuffer(bytearray(range(256)) * (MIB // 8), dtype=torch.int32)


def launch(scenario, mode, **variables):
    """The launchers build the library's path themselves."""
    folder = Path(import_stand_in().__file__).parents[1]
    if mode == "preload":
        variables["LD_PRELOAD"] = str(folder / "torch_memory_saver_hook_mode_preload.abi3.so")
    call(scenario, mode, **variables)


def saver_in(mode):
    from torch_memory_saver import torch_memory_saver

    torch_memory_saver.hook_mode = mode
    return torch_memory_saver


def holds_source(tensor):
    return torch.equal(tensor.cpu(), SOURCE)


def from_sglang(name):
    """One of its real modules, without the rest of SGLang and all that it imports."""
    path = importlib.metadata.distribution("sglang").locate_file(f"sglang/srt/utils/{name}.py")
    absent = types.SimpleNamespace(is_xpu=lambda: False)
    sys.modules.update(dict.fromkeys(["sglang", "sglang.srt.utils.device", "pybase64"], absent))
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def sglang_adapter():
    return from_sglang("torch_memory_saver_adapter").TorchMemorySaverAdapter.create(enable=True)


def take_weights(message):
    """In an SGLang worker."""
    sglang_adapter()
    return holds_source(from_sglang("serialization").MultiprocessingSerializer.deserialize(message))


def serve(adapter):
    """Weights, a KV cache and graphs that share a pool, released and woken by tag."""
    assert adapter.enabled
    with adapter.region("weights", enable_cpu_backup=True):
        weights = SOURCE.cuda()
    with adapter.region("kv_cache"):
        cache = torch.empty_like(weights)
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
    graphs, outputs = [torch.cuda.CUDAGraph() for _ in range(2)], []
    for graph in graphs:
        with adapter.cuda_graph(cuda_graph=graph, pool=pool, stream=stream, tag="cuda_graph"):
            outputs.append(cache.copy_(weights).clone())
    for _ in range(3):
        for tag in "kv_cache", "weights", "cuda_graph", "never used":
            adapter.pause(tag)
        assert torch.cuda.memory_reserved() <= 2 * MIB
        for tag in "cuda_graph", "weights", "kv_cache":
            adapter.resume(tag)
        for graph, output in zip(graphs, outputs, strict=True):
            graph.replay()
            assert holds_source(output)


def like_sglang(mode):
    serve(saver_in(mode))


def through_sglang(mode):
    saver_in(mode)
    adapter = sglang_adapter()
    with adapter.configure_subprocess():
        assert "torch_memory_saver" in os.environ["LD_PRELOAD"]
    serve(adapter)
    with adapter.region("update"):
        update = SOURCE.cuda()
    message = ForkingPickler.dumps(update)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        assert worker.submit(take_weights, bytes(message)).result()


def like_megatron(mode):
    """It sets the hook mode as it is imported, whoever has used the package by then."""
    saver = saver_in(mode)
    saver.pause("kv_cache")
    saver.hook_mode = "torch"
    with saver.region(tag="kv_cache", enable_cpu_backup=True):
        cache = SOURCE.cuda()
    saver.pause("kv_cache")
    assert torch.cuda.memory_reserved() == 0
    saver.resume("kv_cache")
    assert holds_source(cache)


def like_slime(mode):
    """The whole trainer is captured, and sends its weights to the engine while it is paused."""
    early = SOURCE.cuda() if mode == "preload" else None
    saver = saver_in(mode)
    saver.memory_margin_bytes = 64 * MIB
    weights, cdll = SOURCE.cuda() if early is None else early, saver._impl._binary_wrapper.cdll
    with saver.region(tag="grad_buffer", enable_cpu_backup=False):
        _gradients = torch.empty_like(weights)
    cdll.tms_set_interesting_region(False)
    communication = SOURCE.cuda()
    cdll.tms_set_interesting_region(True)
    optimizer = SOURCE.cuda()

    with receiver.started() as engine:
        for _ in range(2):
            saver.pause()
            paused = torch.cuda.memory_reserved()
            assert paused == SOURCE.nbytes
            with saver.disable():
                bucket = saver.get_cpu_backup(weights, zero_copy=True).cuda()
                engine.keep(bucket)
                assert engine.read() == SOURCE.numpy().tobytes()
                engine.drop()
                del bucket
            assert torch.cuda.memory_reserved() == paused
            assert holds_source(communication)
            saver.resume()
            assert holds_source(weights)
            assert holds_source(optimizer)
        assert not engine.has_tms()


def like_miles(mode):
    """The trainer goes to disk, but for a buffer whose settings are changed one at a time."""
    saver = saver_in(mode)
    saver.set_disk_backup_dir(Path(os.environ["TMS_DISK_BACKUP_DIR"]) / "rank 0")
    weights = SOURCE.cuda()
    saver._ensure_initialized()
    cdll = saver._impl._binary_wrapper.cdll
    tag, on_disk = cdll.tms_get_current_tag(), cdll.tms_get_enable_disk_backup()
    assert (tag, on_disk, cdll.tms_get_interesting_region()) == (b"default", True, True)
    cdll.tms_set_current_tag(b"param_buffer")
    cdll.tms_set_enable_disk_backup(False)
    _buffer = SOURCE.cuda()
    cdll.tms_set_current_tag(tag)
    cdll.tms_set_enable_disk_backup(on_disk)

    saver.pause(tag="default")
    assert torch.cuda.memory_reserved() == SOURCE.nbytes
    saver.pause(tag="param_buffer")
    saver.resume(tag="default")
    assert holds_source(weights)


@pytest.fixture(params=["preload", "torch"])
def mode(request):
    return request.param


def test_sglang(mode):
    launch(like_sglang, mode)


def test_sglang_s_own_adapter(mode):
    if importlib.util.find_spec("sglang") is None:
        pytest.skip("needs `pip install --no-deps sglang`")
    launch(through_sglang, mode)


def test_megatron(mode):
    launch(like_megatron, mode)


def test_slime(mode):
    launch(like_slime, mode, TMS_INIT_ENABLE="1", TMS_INIT_ENABLE_CPU_BACKUP="1")


def test_miles(mode, tmp_path):
    disk = {"TMS_DISK_BACKUP_DIR": str(tmp_path), "TMS_DISK_BACKUP_CHUNK_MB": "8"}
    launch(like_miles, mode, TMS_INIT_ENABLE="1", TMS_INIT_ENABLE_DISK_BACKUP="1", **disk)
