"""`tms doctor`. It exits with 1 if it finds something that will fail."""

import argparse
import ctypes
import importlib.metadata
import os
import resource
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from . import preload


class CheckResult(NamedTuple):
    level: Literal["ok", "note", "problem"]
    text: str
    remedy: str = ""


def _read(path: str | Path) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError:
        return b""


def _library(entry: str) -> bytes:
    """The contents of an entry of `LD_PRELOAD`, which is a path or a bare name."""
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    places = [entry] if "/" in entry else [f"{folder}/{entry}" for folder in folders]
    return next(filter(None, map(_read, places)), b"")


def _gib(nbytes: int) -> str:
    return f"{nbytes / 2**30:.1f} GiB"


def _torch() -> Iterator[CheckResult]:
    try:
        import torch
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        yield CheckResult("problem", f"cannot be imported: {error}", "pip install 'torch>=2.11'")
    else:
        cuda = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
        yield CheckResult("ok", f"{torch.__version__}, {cuda}")


def _driver() -> Iterator[CheckResult]:
    remedy = (
        "Only CPU tensors can be paused. For a GPU, install NVIDIA's driver and expose the card."
    )
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        yield CheckResult("note", "libcuda.so.1 was not found", remedy)
        return
    if status := cuda.cuInit(0):
        yield CheckResult("note", f"cuInit failed with code {status}", remedy)
        return

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        getattr(cuda, function)(ctypes.byref(answer), *arguments)
        return answer.value

    version = ask("cuDriverGetVersion")
    text = f"CUDA {version // 1000}.{version % 1000 // 10}"
    needed = sys.modules["torch"].version.cuda if "torch" in sys.modules else None
    if needed and int(needed.split(".")[0]) > version // 1000:
        remedy = "Install a newer driver, or a torch for this one and then tms again."
        yield CheckResult("problem", f"{text} is too old for a torch that needs {needed}", remedy)
    else:
        yield CheckResult("ok", text)
    virtual_memory, descriptors = 102, 103
    for index in range(ask("cuDeviceGetCount")):
        if not ask("cuDeviceGetAttribute", virtual_memory, index):
            remedy = "On a vGPU, enable unified memory. Otherwise use a newer driver or card."
            yield CheckResult("problem", f"cuda:{index} has no VMM support", remedy)
        elif not ask("cuDeviceGetAttribute", descriptors, index):
            remedy = "Send clones that were made under tms.outside()."
            yield CheckResult("note", f"cuda:{index} has VMM support, but no IPC for it", remedy)
        else:
            yield CheckResult("ok", f"cuda:{index} has VMM support")


def _huge_pages() -> Iterator[CheckResult]:
    switch = "/sys/kernel/mm/transparent_hugepage/enabled"
    if (mode := _read(switch)) and b"[never]" not in mode:
        yield CheckResult("ok", mode.decode().strip())
    else:
        yield CheckResult("note", "off, so host backups are slower", f"echo madvise > {switch}")


def _limits() -> Iterator[CheckResult]:
    limits = [
        (resource.RLIMIT_AS, "-v", "address space is limited to {}, and tms reserves far more"),
        (resource.RLIMIT_FSIZE, "-f", "files, and so disk backups, are limited to {}"),
    ]
    for kind, flag, text in limits:
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield CheckResult("note", text.format(_gib(limit)), f"ulimit {flag} unlimited")
    if _read("/proc/sys/vm/overcommit_memory").strip() == b"2":
        yield CheckResult("note", "overcommit is off", "sysctl vm.overcommit_memory=0")
    if tms := sys.modules.get("tms"):
        import torch

        room = tms._base.library.ops._host_headroom()
        indices = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
        cards = sum(torch.cuda.get_device_properties(index).total_memory for index in indices)
        text = f"{_gib(room)} of RAM are free for backups, cgroup limits included"
        remedy = f'The GPUs hold {_gib(cards)}. Raise the limit, or use backup="disk".'
        yield CheckResult("ok", text) if room >= cards else CheckResult("note", text, remedy)


def _settings() -> Iterator[CheckResult]:
    for name in "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF":
        if "backend:cudaMallocAsync" in os.environ.get(name, "").replace(" ", ""):
            text = f"{name} chooses cudaMallocAsync, whose memory cannot be paused"
            yield CheckResult("problem", text, "Remove backend:cudaMallocAsync from it.")
    for entry in preload.preloaded():
        if "torch_memory_saver" in Path(entry).name and b"libtms_core" not in _library(entry):
            text = f"LD_PRELOAD has {entry}, which is not tms's and takes cudaMalloc first"
            yield CheckResult("problem", text, "Remove it from LD_PRELOAD.")
    for peer in importlib.metadata.distributions(name="torch_memory_saver"):
        if "+tms" not in peer.version:
            text = f"torch_memory_saver {peer.version} is the original, so its users do not get tms"
            yield CheckResult("note", text, "pip install ./torch_ext/compat, in tms's checkout")
    if os.environ.get("NCCL_GRAPH_REGISTER", "0") != "0":
        text = "NCCL may register the pages that graphs use, and a resume brings other ones"
        yield CheckResult("note", text, "unset NCCL_GRAPH_REGISTER")


def _trial() -> Iterator[CheckResult]:
    """Each error of tms's says what to do about it."""
    try:
        import torch

        import tms

        for device in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
            with tms.outside():
                expected = torch.rand(1 << 20)
            with tms.region("doctor", backup="disk", device=device):
                tensor = expected.to(device, copy=True)
            with warnings.catch_warnings(record=True) as warned:
                warnings.filterwarnings("always", "tms: .* (will copy backups whole|is on tmpfs)")
                tms.pause("doctor")
                tms.resume("doctor")
            yield from (CheckResult("note", str(warning.message)) for warning in warned)
            if not torch.equal(tensor.cpu(), expected):
                raise RuntimeError(f"a {device} tensor came back changed; please report this")
            yield CheckResult("ok", f"a {device} tensor went to disk and came back")
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        yield CheckResult("problem", str(error).splitlines()[0])


def doctor(options: argparse.Namespace) -> None:
    # The results say what these warnings would.
    warnings.filterwarnings("ignore", "tms:")
    checks = {
        "torch": _torch,
        "driver": _driver,
        "tms": _trial,
        "huge pages": _huge_pages,
        "memory": _limits,
        "settings": _settings,
    }
    levels = set()
    for topic, check in checks.items():
        for level, text, remedy in list(check()) or [CheckResult("ok", "nothing is in the way")]:
            levels.add(level)
            print(f"{level:<8}{topic + ':':<12}{text}")
            if remedy:
                print(" " * 20 + remedy)
    sys.exit(int("problem" in levels))
