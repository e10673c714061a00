"""The sleep-mode back end, under vLLM's own worker, factory and plugin loader."""

import importlib
import importlib.machinery
import importlib.util
import logging
import re
import sys
import textwrap
import types
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch

import tms
from machine import MIB, execute
from tensors import empty, is_in_one_allocation, noise, same, used, weights

if not (VLLM := importlib.util.find_spec("vllm")):
    pytest.skip("needs `pip install --no-deps vllm==0.36.0`", allow_module_level=True)

# vLLM's worker fails a sleep during which the card's free memory falls, whoever has taken it.
pytestmark = pytest.mark.alone

FLAGS = {
    "enable_sleep_mode": True,
    "sleep_mode_backend": "tms",
    "sleep_mode_offload_cudagraph": False,
    "sleep_preserve_parameter_names": [],
}

CONNECTORS = "kv_transfer_config", "ec_transfer_config", "weight_transfer_config"

REAL = {
    "vllm.device_allocator",
    "vllm.device_allocator.sleep_mode_backend",
    "vllm.plugins",
    "vllm.v1.worker.gpu_worker",
    "vllm.v1.worker.worker_base",
}


class TheRestOfVllm:
    """Imports mocks in place of the modules that need vLLM's kernels and dependencies."""

    def find_spec(self, name, *_):
        if name.partition(".")[0] == "vllm" and name not in REAL:
            return importlib.machinery.ModuleSpec(name, self)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__path__ = [str(Path(VLLM.origin).parent.joinpath(*module.__name__.split(".")[1:]))]

        def mock(name):
            if name.startswith("__") or f"{module.__name__}.{name}" in REAL:
                raise AttributeError(name)
            return MagicMock()

        module.__getattr__ = mock


def new_worker(name="tms.vllm", connector=None, **options):
    sys.meta_path.insert(0, TheRestOfVllm())
    envs = importlib.import_module("vllm.envs")
    envs.VLLM_PLUGINS, envs.VLLM_FLOAT32_MATMUL_PRECISION = ["tms"], "highest"
    importlib.import_module("vllm.plugins").load_general_plugins()
    config = MagicMock(
        **{setting: MagicMock() if setting == connector else None for setting in CONNECTORS}
    )
    config.model_config.configure_mock(**FLAGS | options)
    worker = importlib.import_module(name).Worker(config, 0, 0, "")
    worker.model_runner, worker.get_draft_model = types.SimpleNamespace(), lambda: None
    return worker


class Engine:
    """Allocates as vLLM's worker does while it starts."""

    def __init__(self, **options):
        self.worker = new_worker(**options)
        self.sources = {name: weights(16 * MIB) for name in ("up", "down", "rotary")}
        self.sources["runtime"] = noise(MIB)
        self.model = self.worker.model_runner.model = torch.nn.Module()
        pool = self.worker._maybe_get_memory_pool_context
        with pool("runtime"):
            self.runtime = self.sources["runtime"].cuda()
        with pool("weights"):
            self.model.up = torch.nn.Parameter(self.sources["up"].cuda(), False)
            self.model.register_buffer("rotary", self.sources["rotary"].cuda(), persistent=False)
            self.model.down = torch.nn.Parameter(self.sources["down"].cuda(), False)
        with pool("kv_cache"):
            self.cache = noise(64 * MIB).cuda()
        with pool("workspace"):
            self.workspace = noise(MIB).cuda()

    def has(self, *names):
        tensors = {"runtime": self.runtime, **vars(self.model)["_buffers"]}
        tensors |= dict(self.model.named_parameters())
        return all(same(tensors[name], self.sources[name]) for name in names)


def paused():
    return {tag.removeprefix("vllm.") for tag in tms.tags() if tms.is_paused(tag)}


def test_level_1_gives_the_memory_back_and_keeps_the_weights():
    engine = Engine()
    address, before = engine.cache.data_ptr(), used("cuda")
    engine.worker.sleep(1)
    assert before - used("cuda") >= 100 * MIB
    assert tms.stats("vllm.kv_cache")["host_bytes"] == 0
    engine.worker.wake_up()
    assert engine.has("up", "down", "rotary", "runtime")
    engine.cache.copy_(source := noise(64 * MIB))
    assert (engine.cache.data_ptr(), same(engine.cache, source)) == (address, True)


def test_a_second_sleep_copies_only_what_has_changed():
    engine = Engine()
    engine.worker.sleep(1)
    engine.worker.wake_up()
    engine.sources["up"][: MIB // 2] = 1
    engine.model.up.copy_(engine.sources["up"])
    records = []
    logging.getLogger("tms").addFilter(records.append)
    logging.getLogger("tms").setLevel(logging.INFO)
    engine.worker.sleep(1)
    assert 0 < float(re.search(r"copied (\S+) MiB", records[-1].getMessage())[1]) <= 2
    engine.worker.wake_up()
    assert engine.has("up", "down", "rotary", "runtime")


@pytest.mark.parametrize("preserved", [[], ["down"]])
def test_level_2_keeps_all_but_the_parameters(preserved):
    engine = Engine()
    engine.worker.model_config.sleep_preserve_parameter_names = preserved
    for _ in range(2):
        engine.worker.sleep(2)
        with pytest.raises(RuntimeError, match="no backup"):
            tms.read_backup(engine.model.up)
        engine.worker.wake_up(["weights"])
        assert engine.has("rotary", "runtime", *preserved)
        for name, parameter in engine.model.named_parameters():
            parameter.copy_(engine.sources[name])
        engine.worker.wake_up(["kv_cache"])
        engine.worker.sleep(1)
        engine.worker.wake_up()
        assert engine.has("up", "down", "rotary", "runtime")


def test_only_weights_and_the_cache_can_be_left_asleep():
    engine = Engine()
    with tms.region("trainer", backup="host"):
        _other = noise(MIB).cuda()
    engine.worker.sleep()
    assert paused() == {"weights", "kv_cache", "runtime", "workspace"}
    tms.pause("trainer")
    engine.worker.wake_up(["kv_cache"])
    assert paused() == {"weights", "trainer"}
    engine.worker.discard(("kv_cache",))
    engine.worker.wake_up(["weights"])
    assert paused() == {"kv_cache", "trainer"}
    engine.worker.sleep()
    engine.worker.wake_up()
    assert paused() == {"trainer"}
    assert engine.has("up", "down", "rotary", "runtime")


@pytest.mark.parametrize("options", [{"enable_sleep_mode": False}, {"sleep_mode_backend": "cumem"}])
def test_the_worker_alone_names_the_other_flags(options):
    with pytest.raises(ValueError, match="--enable-sleep-mode --sleep-mode-backend tms"):
        new_worker(**options)


@pytest.mark.parametrize("connector", [None, *CONNECTORS])
def test_a_connector_gets_tensors_that_rdma_can_register(connector):
    with new_worker(connector=connector)._maybe_get_memory_pool_context("kv_cache"):
        caches = [empty(37 * MIB, "cuda") for _ in range(4)]
    assert all(map(is_in_one_allocation, caches)) == (connector is not None)


def test_a_flag_that_has_no_effect_is_reported():
    with pytest.warns(UserWarning, match="stay on the GPU"):
        new_worker(sleep_mode_offload_cudagraph=True)


def test_the_back_end_alone_names_the_worker():
    with pytest.raises(ValueError, match=r"--worker-cls tms\.vllm\.Worker"):
        new_worker("vllm.v1.worker.gpu_worker").sleep()


def test_the_plugin_loads_nothing_until_it_is_chosen():
    script = """
        import sys, types, _tms_vllm
        names = []
        factory = types.SimpleNamespace(_registry={}, register_backend=lambda *it: names.extend(it))
        module = types.SimpleNamespace(SleepModeBackendFactory=factory)
        sys.modules["vllm.device_allocator.sleep_mode_backend"] = module
        _tms_vllm.register()
        print(*names, "tms" in sys.modules, "torch" in sys.modules)
    """
    output = execute(sys.executable, "-c", textwrap.dedent(script))
    assert output == "tms tms.vllm Backend False False"
