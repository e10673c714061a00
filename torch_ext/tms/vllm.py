"""A sleep-mode back end for vLLM 0.36.

vllm serve MODEL --enable-sleep-mode --sleep-mode-backend tms --worker-cls tms.vllm.Worker
"""

import gc
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from vllm.device_allocator import DEFERRABLE_TAGS
from vllm.device_allocator.sleep_mode_backend import SleepModeBackend
from vllm.v1.worker import gpu_worker

from ._access.methods import tags_with_addresses
from ._base.library import ops
from ._base.logs import logged, warn
from ._inspection import queries
from ._regions.regions import region
from ._switching import switching

_FLAGS = "--enable-sleep-mode --sleep-mode-backend tms --worker-cls tms.vllm.Worker"

_PREFIX = "vllm."
"""It keeps the engine's tags apart from those of a trainer in the same process."""

_SCRATCH = "kv_cache", "workspace"
"""The tags whose contents do not survive a sleep."""


_CONNECTORS = "kv_transfer_config", "ec_transfer_config", "weight_transfer_config"
"""The settings under which vLLM may register the engine's tensors for RDMA."""


class Worker(gpu_worker.Worker):
    """vLLM's GPU worker, with its memory in tms's tags."""

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        config = vllm_config.model_config
        if not config.enable_sleep_mode or config.sleep_mode_backend != "tms":
            raise ValueError(f"tms: this worker needs all of {_FLAGS}")
        if config.sleep_mode_offload_cudagraph:
            warn("vLLM offloads CUDA graphs only with its own back end, so they stay on the GPU")
        if any(getattr(vllm_config, name) is not None for name in _CONNECTORS):
            ops._prefer_whole_blocks()
        super().__init__(vllm_config, *args, **kwargs)

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[object]:
        is_restored = tag not in _SCRATCH
        tags_with_addresses.add(_PREFIX + tag)
        return region(
            _PREFIX + tag, backup="host" if is_restored else None, retain=is_restored, device="cuda"
        )


class Backend(SleepModeBackend):
    def __init__(self) -> None:
        if not _engine_tags():
            raise ValueError(f"tms: none of the engine's memory is in a tag. Pass {_FLAGS}")

    @classmethod
    def is_supported(cls) -> bool:
        return torch.version.cuda is not None

    def suspend(self, discardable: Collection[int] = ()) -> None:
        _pause(_engine_tags(), list(discardable))
        gc.collect()
        torch.cuda.empty_cache()

    def resume(self, tags: list[str] | None = None) -> None:
        deferred = () if tags is None else set(DEFERRABLE_TAGS) - set(tags)
        gc.collect()
        if wanted := [tag for tag in _engine_tags() if tag not in _named(deferred)]:
            switching.resume(*wanted)

    def discard(self, tags: tuple[str, ...]) -> None:
        _pause([tag for tag in _engine_tags() if tag in _named(tags)], None)


def _named(tags: Iterable[str]) -> list[str]:
    return [_PREFIX + tag for tag in ([tags] if isinstance(tags, str) else tags)]


def _engine_tags() -> list[str]:
    """The engine opens some tags that it may never use."""
    own = (tag for tag in queries.tags() if tag.startswith(_PREFIX))
    return [tag for tag in own if queries.stats(tag)["allocations"]]


@logged
def _pause(tags: list[str], unsaved_storages: list[int] | None) -> None:
    """`None` stands for every storage."""
    if tags:
        ops.wait(ops._start_pause(tags, unsaved_storages))
