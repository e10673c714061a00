"""Choosing the tag that new tensors join."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ._arguments import AUTO, Backup, Device, backup_name, device_of, retain_choice, tag_name
from ._library import ops
from ._logs import logged, warn
from ._region_scope import RegionScope
from ._replay import check_replays
from ._scope import Scope

__all__ = ["Backup", "capture_all", "graph", "outside", "region", "stop_capture"]


def region(
    tag: str = "default",
    *,
    backup: Backup = AUTO,
    retain: bool | None = None,
    device: Device = None,
    threads: bool = False,
) -> Scope:
    """Inside, new tensors join `tag`. The innermost region for a device wins.

    A region applies to the thread that enters it. If a coroutine or a generator enters it, it does
    not apply to the code that runs while that coroutine or generator is suspended.

    Args:
        backup: What a pause does with the contents. `"auto"` stores them in RAM for a GPU while the
            host has room, and otherwise on disk. `"host"` and `"disk"` choose the place, `"mapped"`
            keeps them usable in host RAM, and `None` discards them. Omitting it keeps the choice
            that has been made for the tag.
        retain: Whether to keep the backup after a resume, so that the next pause copies only what
            changed. By default it is kept while the host has ample room.
        device: By default every CUDA device if there is one, else the CPU.
        threads: Threads that are started inside the region are in it too, until it ends.
    """
    arguments = tag_name(tag), backup_name(backup), retain_choice(retain), device_of(device)

    def open_region() -> int:
        number: int = ops._open_region(*arguments)
        check_replays(tag, arguments[-1])
        return number

    return RegionScope(open_region, tag, threads)


@logged
def capture_all(
    tag: str = "default",
    *,
    backup: Backup = AUTO,
    retain: bool | None = None,
    device: Device = None,
) -> None:
    """From now on, every thread that is in no region is in this one, autograd's too."""
    ops.capture_all(tag_name(tag), backup_name(backup), retain_choice(retain), device_of(device))
    check_replays(tag, device_of(device))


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
    backup: Backup = AUTO,
    retain: bool | None = None,
    **kwargs: Any,
) -> Iterator[None]:
    """`torch.cuda.graph(cuda_graph, **kwargs)`, with the graph's memory in `tag`."""
    pool = kwargs.get("pool") or (0, 0)
    pool = getattr(pool, "id", pool)
    capture = torch.cuda.graph(cuda_graph, **kwargs)
    with torch.cuda.stream(capture.capture_stream):
        if backup and backup is not AUTO and ops._pool_discards(pool):
            warn("this graph gets no backup, because the first graph of its pool has none")
        ops.graph_enter(tag_name(tag), backup_name(backup), pool, retain_choice(retain))
    try:
        check_replays(tag, torch.device("cuda"))
        with capture:
            yield
    finally:
        ops.graph_exit()
