"""With no arguments, a pause loses nothing."""

import ctypes
import os
import subprocess
import sys

import pytest
import torch

import machine
import tms
from machine import MIB, environment, execute, python, run
from tensors import noise, same, tagged


def adopted(source, device):
    tms.adopt(tensor := source.to(device, copy=True), "a")
    return tensor


def captured(source, device):
    tms.capture_all("a", device=device)
    return source.to(device, copy=True)


def by_ops(source, device):
    torch.ops.tms.region_enter("a", device=torch.device(device))
    return source.to(device, copy=True)


@pytest.mark.parametrize("make", [tagged, adopted, captured, by_ops])
def test_the_contents_survive_and_an_unchanged_pause_copies_nothing(make, device):
    tensor = make(source := noise(4 * MIB), device)
    assert tms.pause().bytes_copied == 4 * MIB
    held = tms.stats("a")
    assert (held["host_bytes"] > 0, held["disk_bytes"] > 0) == (device == "cuda", device == "cpu")
    tms.resume()
    assert tms.pause().bytes_copied == 0
    tms.resume()
    assert same(tensor, source)


def test_a_graph_s_memory_survives():
    static = (source := noise(MIB)).cuda()
    with tms.graph(graph := torch.cuda.CUDAGraph()):
        out = static.clone()
    graph.replay()
    tms.pause()
    tms.resume()
    assert same(out, source)


def is_discarded(tensor):
    return bool(tms.coverage(tensor).discarded)


def test_a_tag_keeps_its_choice_unless_a_region_says_otherwise(device):
    source = noise(MIB)
    assert is_discarded(tagged(source, device, backup=None))
    assert is_discarded(tagged(source, device))
    assert not is_discarded(tagged(source, device, backup="auto"))
    # A tag that has had a backup never discards unasked.
    assert is_discarded(tagged(source, device, backup=None))
    assert not is_discarded(tagged(source, device))


def test_adopt_discards_only_when_it_is_told_to(device):
    cache = tagged(noise(MIB), device, backup=None)
    assert not is_discarded(adopted(noise(MIB), device))
    tms.adopt(cache, "a")
    assert is_discarded(cache)
    assert is_discarded(tagged(noise(MIB), device))


@pytest.mark.filterwarnings("ignore:tms. a limit is set")
def test_naming_a_tag_chooses_nothing_for_it(device):
    tms.set_limit("a", 1e9)
    tms.adopt([], "a")
    assert not is_discarded(tagged(noise(MIB), device))


@pytest.mark.parametrize(("options", "survives"), [([], True), (["--backup", "none"], False)])
def test_the_launcher_keeps_the_contents(options, survives):
    script = "import torch, tms; x = torch.ones(8); print(not tms.coverage(x).discarded)"
    launcher = [sys.executable, "-m", "tms", "run", "--capture-all", *options, "--"]
    assert execute(*launcher, sys.executable, "-c", script, cuda=False) == str(survives)


def variable(name):
    """As a library that is not Python sees it."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    return getenv(name.encode())


@pytest.mark.parametrize(("chosen", "expected"), [(None, b"0"), ("1", b"1")])
def test_nccl_does_not_register_the_buffers_of_graphs(chosen, expected):
    os.environ.pop("NCCL_GRAPH_REGISTER", None)
    _on_cpu = tagged(noise(MIB), "cpu")
    assert variable("NCCL_GRAPH_REGISTER") is None
    if chosen:
        os.environ["NCCL_GRAPH_REGISTER"] = chosen
    _on_gpu = tagged(noise(MIB), "cuda")
    assert variable("NCCL_GRAPH_REGISTER") == expected


def test_a_program_on_the_cpu_never_starts_the_driver(tmp_path):
    count, not_initialised = "cuDeviceGetCount(ctypes.byref(ctypes.c_int()))", 3
    is_started = (
        f"ctypes.CDLL('libcuda.so.1').{count} != {not_initialised}"
        if machine.HAS_GPU
        else "ctypes.CDLL(None).fakeIsDriverStarted() != 0"
    )
    script = f"""
        import ctypes, torch, tms
        model, inputs = torch.nn.Linear(1024, 1024).requires_grad_(False), torch.ones(1024)
        tms.adopt(model, "a")
        with tms.region("b", device="cpu"):
            cache = torch.ones(8)
        tms.pause()
        tms.overlap(model)
        model(inputs)
        tms.resume_async("b").wait_for(cache)
        with tms.Residency(1e9, device="cpu") as residency, residency.use("b"):
            tms.save(model, {str(tmp_path)!r})
        tms.load({str(tmp_path)!r}, "c", device="cpu")
        tms.offload(model, 8e6, device="cpu")
        model(inputs), tms.summary(), tms.empty_cache()
        print({is_started})
        torch.cuda.init()
        print({is_started})
    """
    assert run(script).split() == ["False", "True"]


FAILS_IN_THE_BACKGROUND = """
import os, sys, torch, tms
tms.save({"weight": torch.ones(1024)}, sys.argv[1])
loaded = tms.load(sys.argv[1], "chat", device="cpu", paused=True)
os.truncate(sys.argv[1], 100)
"""
EXITS_DURING_THE_WARNING = """
import threading, time, warnings
has_begun = threading.Event()
def show_slowly(message, *_):
    has_begun.set()
    time.sleep(0.5)
    print(message, file=sys.stderr)
warnings.simplefilter("always", UserWarning)
warnings.showwarning = show_slowly
tms.resume_async("chat")
has_begun.wait()
"""


@pytest.mark.parametrize(
    "start",
    [
        "tms.resume_async('chat')",
        EXITS_DURING_THE_WARNING,
        "(it := tms.Residency(1e9, device='cpu')).prefetch('chat'); import time; time.sleep(1)",
    ],
)
def test_a_failure_in_the_background_is_reported_once(start, tmp_path):
    command = python(), "-c", FAILS_IN_THE_BACKGROUND + start, tmp_path / "model.safetensors"
    options = {"env": environment(cuda=False), "capture_output": True, "text": True}
    done = subprocess.run(command, check=True, **options)
    assert done.stderr.count("model.safetensors") == 1, done.stderr
