"""A whole vLLM engine, which generates between sleeps.

It needs vLLM's dependencies and its version of torch, so pytest collects this file only by name.
"""

import contextlib
import gc
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import torch

import machine
import tms
from machine import MIB
from tensors import fill_the_card, is_in_one_allocation, used

pytestmark = pytest.mark.alone

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_BYTES = 256 * MIB
CACHE_BYTES = 512 * MIB
"""The KV cache is at least this large."""
PROMPTS = ["The capital of France is", "One, two, three,"]
ANSWERS = [" Paris. Paris", " four, five"]

# vLLM reports nothing and stays on the loopback interface.
ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}

# These choose vLLM's plain torch code over its compiled kernels.
PLAIN_KERNELS = {
    "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "custom_ops": ["none"]},
    "kernel_config": {
        "enable_jit_warmup": False,
        "enable_flashinfer_autotune": False,
        "ir_op_priority": {"rms_norm": ["native"], "fused_add_rms_norm": ["native"]},
    },
}


class Probe:
    """vLLM mixes this into its worker."""

    def measure(self, name: str, tag: str | None) -> int:
        """Gives one of tms's statistics, or for "used" the driver's figure."""
        return used("cuda") if name == "used" else tms.stats(tag)[name]

    def fill_torch_cache(self) -> None:
        """Leaves all free memory in torch's cache, as a weight update or a trainer may."""
        fill_the_card()

    def free_beyond_the_cap(self) -> float:
        """Gives the free memory that vLLM's cap on torch keeps for other libraries."""
        free, total = torch.cuda.mem_get_info()
        cap = torch.cuda.get_per_process_memory_fraction() * total
        return free - (cap - torch.cuda.memory_reserved())

    def can_register_weights(self: Any) -> bool:
        return all(map(is_in_one_allocation, self.get_model().parameters()))


def offer_fake_platform(folder: Path) -> None:
    """Makes it a plugin of vLLM's, in this process and in those that it starts."""
    (package := folder / "fake_platform-0.dist-info").mkdir()
    (package / "METADATA").write_text("Name: fake_platform\nVersion: 0\n")
    (package / "entry_points.txt").write_text(
        "[vllm.platform_plugins]\nfake=fake_platform:register"
    )
    sys.path.append(str(folder))
    os.environ.update(machine.environment(TRITON_INTERPRET="1", VLLM_USE_FLASHINFER_SAMPLER="0"))


@contextlib.contextmanager
def running_engine(folder: Path, **options: Any) -> Iterator[Any]:
    machine.require_hub(MODEL)
    # The tests share vLLM's cache, so that it inspects the model's class only once.
    os.environ.update(ENVIRONMENT, VLLM_CACHE_ROOT=str(folder.parent))
    if not machine.HAS_GPU:
        offer_fake_platform(folder)
        options |= PLAIN_KERNELS
    from vllm import LLM

    engine = LLM(
        MODEL,
        enable_sleep_mode=True,
        sleep_mode_backend="tms",
        worker_cls="tms.vllm.Worker",
        worker_extension_cls=f"{__name__}.Probe",
        max_model_len=32,
        max_num_batched_tokens=32,
        max_num_seqs=len(PROMPTS),
        gpu_memory_utilization=0.15,
        **options,
    )
    try:
        yield engine
    finally:
        engine.llm_engine.engine_core.shutdown()


def generate(engine: Any) -> list[str]:
    from vllm import SamplingParams

    answers = engine.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=3), use_tqdm=False)
    return [answer.outputs[0].text for answer in answers]


def measure(engine: Any, name: str, tag: str | None = None) -> int:
    return engine.collective_rpc("measure", args=(name, tag))[0]


def check_both_levels(engine: Any) -> None:
    """An answer's first token comes from a prefill, and the others from replays of a graph."""
    assert generate(engine) == ANSWERS
    awake = measure(engine, "used")
    assert measure(engine, "resident_bytes", "vllm.weights") >= MODEL_BYTES

    engine.sleep(level=1)
    assert measure(engine, "resident_bytes") == 0
    assert awake - (asleep := measure(engine, "used")) >= MODEL_BYTES + CACHE_BYTES
    assert 0.6 < measure(engine, "host_bytes") / MODEL_BYTES < 0.75
    engine.wake_up(tags=["kv_cache"])
    assert measure(engine, "resident_bytes", "vllm.weights") == 0
    engine.collective_rpc("fill_torch_cache")
    engine.wake_up(tags=["weights"])
    assert generate(engine) == ANSWERS

    engine.sleep(level=2)
    assert measure(engine, "resident_bytes") == 0
    assert measure(engine, "host_bytes") < 0.05 * MODEL_BYTES
    engine.wake_up(tags=["weights"])
    assert MODEL_BYTES <= measure(engine, "used") - asleep < CACHE_BYTES
    engine.collective_rpc("reload_weights")
    engine.collective_rpc("fill_torch_cache")
    engine.wake_up(tags=["kv_cache"])
    assert generate(engine) == ANSWERS


def test_an_engine_in_its_own_process_with_the_extensible_cache(tmp_path: Path):
    with running_engine(tmp_path) as engine:
        assert measure(engine, "live_bytes", "vllm.kv_cache") == 0
        # vLLM means to keep 512 MiB. If it overlooked the tags, they would come on top of that.
        assert engine.collective_rpc("free_beyond_the_cap")[0] < 512 * MIB + MODEL_BYTES / 2
        check_both_levels(engine)


def test_an_engine_in_this_process_with_a_connector_and_its_cache_in_a_tag(tmp_path: Path):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    connector = {
        "kv_connector": "ExampleConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"shared_storage_path": str(tmp_path)},
    }
    options = {"enable_extensible_kv_cache": False, "kv_transfer_config": connector}
    with running_engine(tmp_path, **options) as engine:
        assert tms.stats("vllm.kv_cache")["resident_bytes"] >= CACHE_BYTES
        engine.sleep(level=0)
        engine.release_kv_cache_memory()
        assert list(filter(tms.is_paused, tms.tags())) == ["vllm.kv_cache"]
        engine.wake_up()
        check_both_levels(engine)
        assert engine.collective_rpc("can_register_weights") == [True]
        engine.sleep(level=1)
    del engine
    gc.collect()
    assert tms.stats()["host_bytes"] == 0, "a shutdown during a sleep must free the backup"
