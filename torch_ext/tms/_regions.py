"""Choosing the tag that new tensors join."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ._arguments import Backup, Device, backup_name, device_of, tag_name
from ._library import ops
from ._logs import logged, warn
from ._region_scope import RegionScope
from ._scope import Scope

__all__ = ["Backup", "capture_all", "graph", "outside", "region", "stop_capture"]


def region(
    tag: str = "default",
    *,
    backup: Backup = None,
    retain: bool = False,
    device: Device = None,
    threads: bool = False,
) -> Scope:
    """Inside, new tensors join `tag`. The innermost region for a device wins.

    A region applies to the thread that enters it. If a coroutine or a generator enters it, it does
    not apply to the code that runs while that coroutine or generator is suspended.

    Args:
        backup: What a pause does with the contents: `None` discards them, `"host"` and `"disk"`
            store them, and `"mapped"` keeps them usable in host RAM.
        retain: Keep the backup after a resume, so that the next pause copies only what changed.
        device: By default every CUDA device if there is one, else the CPU.
        threads: Threads that are started inside the region are in it too, until it ends.
    """
    arguments = tag_name(tag), backup_name(backup), bool(retain), device_of(device)
    return RegionScope(lambda: ops._open_region(*arguments), tag, threads)


@logged
def capture_all(
    tag: str = "default", *, backup: Backup = None, retain: bool = False, device: Device = None
) -> None:
    """From now on, every thread that is in no region is in this one, autograd's too."""
    ops.capture_all(tag_name(tag), backup_name(backup), bool(retain), device_of(device))


def stop_capture() -> None:
    """End `capture_all`. Tensors stay in their tag."""
    ops.stop_capture()


def outside() -> Scope:
    """Inside, new tensors join no tag, whatever region or `capture_all` is in force."""
    return RegionScope(ops._open_outside)


@contextmanager
def graph(
    cuda_graph: torch.cuda.CUDAGraph,
    *,
    tag: str = "cuda_graph",
    backup: Backup = None,
    **kwargs: Any,
) -> Iterator[None]:
    """`torch.cuda.graph(cuda_graph, **kwargs)`, with the graph's memory in `tag`."""
    pool = kwargs.get("pool") or (0, 0)
    capture = torch.cuda.graph(cuda_graph, **kwargs)
    with torch.cuda.stream(capture.capture_stream):
        if backup and ops._pool_discards(getattr(pool, "id", pool)):
            warn("this graph gets no backup, because the first graph of its pool has none")
        ops.graph_enter(tag_name(tag), backup_name(backup), getattr(pool, "id", pool))
    try:
        with capture:
            yield
    finally:
        ops.graph_exit()
