"""Each test runs in a process of its own, on a GPU if there is one and else on tests/fake_cuda."""

import ctypes
import gc
import os
import pickle
import signal
import sys
import tempfile
import traceback
import uuid
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from unittest import mock

import pytest

import fork_server
import machine

if not machine.HAS_GPU:
    # Ahead of torch, so that its CUDA calls bind to the fake.
    ctypes.CDLL(str(machine.fake_cuda()), ctypes.RTLD_GLOBAL)
    # Otherwise from_pretrained would warm up cuBLAS and cuDNN, which cannot run on the fake.
    os.environ["CUDA_MODULE_LOADING"] = "EAGER"

# Transformers would download kernels for a GPU, also for the fake.
os.environ["USE_HUB_KERNELS"] = "0"

# Inductor would compile a probe for each of the CPU's instruction sets, and optimise its wrappers.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"
os.environ["AOT_INDUCTOR_COMPILE_WRAPPER_OPT_LEVEL"] = "O0"

TIME_LIMIT = 600
SLOW_IMPORTS = [
    "torch._inductor.compile_fx",
    "transformers.models.auto.modeling_auto",
    "transformers.models.llama.modeling_llama",
    "peft",
    "diffusers.models.unets.unet_2d",
    "diffusers.pipelines.pipeline_utils",
]


def pytest_addoption(parser):
    parser.addoption(
        "--strict-skips", action="store_true", help="fail a skip that is not for want of a GPU"
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _judged((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _judged((yield), collector.config)


def _judged(report, config):
    if (
        report.skipped
        and config.option.strict_skips
        and "GPU" not in (reason := report.longrepr[2])
    ):
        report.outcome, report.longrepr = (
            "failed",
            f"Only missing hardware may skip a test. {reason}",
        )
    return report


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs torch's kernels, which the fake cannot")
    config.addinivalue_line("markers", "alone: fills or measures the whole card")
    if not machine.HAS_GPU and not hasattr(config, "workerinput"):
        config.add_cleanup(_start_fork_servers().close)


def _start_fork_servers():
    """The one with a GPU does without the libraries that would start CUDA as they load."""
    servers = ExitStack()
    command = fork_server.write_command(servers.enter_context(tempfile.TemporaryDirectory()))
    quiet = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    for cuda, modules in (True, ["torch", "pytest"]), (False, ["pytest", *SLOW_IMPORTS]):
        server = fork_server.start(command, machine.environment(cuda=cuda, **quiet), modules)
        servers.enter_context(server)
        servers.callback(server.kill)
    os.environ["FORKING_PYTHON"] = command
    return servers


def pytest_collection_finish(session):
    """Imports the slow libraries once, and not in each test's process.

    They ask for a GPU as they load, and CUDA must not start before a fork.
    """
    if machine.HAS_GPU or len(session.items) < 20:
        return
    import torch

    with mock.patch.multiple(torch.cuda, is_available=lambda: False, device_count=lambda: 0):
        for name in filter(lambda module: find_spec(module.partition(".")[0]), SLOW_IMPORTS):
            import_module(name)
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not machine.HAS_GPU:
        pytest.skip("runs torch's CUDA kernels, and this machine has no GPU")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """For tests that only allocate and copy."""
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def compute(request):
    """A device, for tests that run kernels."""
    return request.param


@pytest.fixture
def group():
    """A new group's name, which would be a bad path."""
    return f"../ü {uuid.uuid4()}\n"


def _outcome(test, arguments):
    try:
        test(**arguments)
    except pytest.skip.Exception as skipped:
        return "skip", skipped.msg
    except BaseException:
        return "fail", traceback.format_exc()
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Tags last as long as their process, and a fault in one test must not end the run.

    Each test starts from the same seed, so that its random weights are the same at each run.
    """
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        signal.alarm(TIME_LIMIT)
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(0)
        with os.fdopen(writer, "wb") as pipe:
            pickle.dump(_outcome(pyfuncitem.obj, arguments), pipe)
        os._exit(0)
    os.close(writer)
    with os.fdopen(reader, "rb") as pipe:
        outcome = pickle.load(pipe) if pipe.peek(1) else None
    if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        pytest.fail(f"the test's process ended with status {status}", pytrace=False)
    match outcome:
        case "skip", reason:
            pytest.skip(reason)
        case "fail", trace:
            pytest.fail(trace, pytrace=False)
    return True
