"""What the tests run on."""

import fcntl
import functools
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SITE = Path(importlib.util.find_spec("torch").origin).parents[1]
HAS_GPU = Path("/dev/nvidiactl").exists()
MIB = 1 << 20


def cuda_headers():
    return [f"{SITE}/nvidia/cu13/include", f"{SITE}/triton/backends/nvidia/include"]


def built(project, **variables):
    """The build folder of one of the checkout's CMake projects."""
    build = ROOT / "build" / importlib.metadata.version("torch") / project
    build.mkdir(parents=True, exist_ok=True)
    variables["CMAKE_EXPORT_COMPILE_COMMANDS"] = "ON"
    configure = ["-S", ROOT / project, *(f"-D{name}={value}" for name, value in variables.items())]
    with (build / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for arguments in [*configure, "-B", build], ["--build", build, "--parallel", "4"]:
            subprocess.run(["cmake", *arguments], check=True, stdout=subprocess.DEVNULL)
    return build


def built_with_tms(project):
    prefix = Path(importlib.util.find_spec("tms").origin).parent
    return built(project, CMAKE_PREFIX_PATH=f"{prefix};{SITE}/torch")


@functools.cache
def fake_cuda():
    return built("tests/fake_cuda", CUDA_HEADERS=";".join(cuda_headers())) / "libcuda.so.1"


def environment(*, cuda=True, **variables):
    """For a process that is to see what the tests see. A preload goes ahead of the fake."""
    if not cuda:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    elif not HAS_GPU:
        variables["LD_PRELOAD"] = f"{variables.get('LD_PRELOAD', '')} {fake_cuda()}".strip()
        # Or torch would ask NVML, which the fake lacks, how segments can be shared.
        variables["TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC"] = "0"
    return {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **variables}


def execute(*command, status=0, **options):
    """The output of `command`, which must be silent on stderr."""
    done = subprocess.run(
        command, env=environment(**options), capture_output=True, text=True, timeout=500
    )
    complaints = [line for line in done.stderr.splitlines() if "PYTORCH_CUDA_ALLOC" not in line]
    assert (done.returncode, complaints) == (status, []), done.stdout + done.stderr
    return done.stdout.strip()


def python():
    """A command like `python`, whose programs may find torch and transformers imported already."""
    return os.environ.get("FORKING_PYTHON", sys.executable)


def run(script, **options):
    """As `execute`, for `script` in a new process."""
    return execute(python(), "-Wignore", "-c", textwrap.dedent(script), **options)


def call(function, *arguments, **options):
    """The same for a test module's function. Its module is imported, but not conftest."""
    module, name = function.__module__, function.__name__
    script = f"import {module}; {module}.{name}(*{arguments!r})"
    return execute(python(), "-Wignore", "-c", script, **options)


def import_stand_in():
    module = pytest.importorskip("torch_memory_saver", reason="torch_ext/compat is not installed")
    if "stand-in" not in (module.__doc__ or ""):
        pytest.skip("the original torch_memory_saver is installed", allow_module_level=True)
    return module


def require_torchscript():
    if not hasattr(importlib.import_module("torch").jit, "script"):
        pytest.skip("this torch cannot make TorchScript")


def require_hub(*names):
    import huggingface_hub

    try:
        for name in names or ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"):
            huggingface_hub.hf_hub_download(name, "config.json")
    except OSError as error:
        pytest.skip(f"needs models from the Hugging Face hub: {error}")


def until(condition, seconds=60):
    """The first true result of `condition`, which must come in time."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return result


def io_count(name):
    """One of the kernel's counts of this process's reads and writes, such as `wchar`."""
    return int(Path("/proc/self/io").read_text().partition(f"{name}:")[2].split()[0])


def rss():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
