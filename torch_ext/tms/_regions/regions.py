"""Choosing the tag that new tensors join."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .._access.replay import check_replays
from .._base.arguments import AUTO, Backup, Device, backup_name, device_of, retain_choice, tag_name
from .._base.library import ops
from .._base.logs import logged, warn
from .._base.scope import Scope
from .region_scope import RegionScope

__all__ = ["Backup", "capture_all", "graph", "outside", "region", "stop_capture"]


def region(
    tag: str = "default",
    *,
    backup: Backup = AUTO,
    retain: bool | None = None,
    device: Device = None,
    threads: bool = False,
) -> Scope:
    """A context manager or decorator, inside which new tensors join `tag`.

    The innermost region for a device wins. It applies to the thread that enters it. In an asyncio
    task it applies to that task and the tasks that it starts. In a generator it applies to the
    body, and not to the caller between two steps; if the steps run on different threads, use it as
    the generator's decorator. A `contextmanager` that enters it does so for its caller.

    Autograd runs a CUDA backward pass on threads of its own, so its gradients join no region.
    `capture_all` covers those. Tensors that are made under `torch.cuda.graph`, `reduce-overhead` or
    `use_mem_pool` stay in their pool. If a model that was built in a region has weights outside the
    tag, tms warns once.

    Args:
        backup: Where a pause puts the contents. `"auto"` is host RAM for a GPU while the host has
            room, and otherwise the disk. `"host"` frees nothing for CPU tensors, so tms warns.
            `"disk"` is a private file, written with direct I/O through about 50 MiB of RAM.
            `"mapped"` is host RAM at the tensor's own address, where it stays usable at the speed
            of the link. `None` discards the contents. Omitting it keeps the tag's last backup, or
            `None` if the tag has never had one. The tensors of one tag may have different backups.
            Memory that repeats one value takes no space in a backup.
        retain: Whether the backup stays after a resume, so that the next pause copies only what has
            changed. A retained host backup is also pinned, which makes both directions faster. By
            default it stays while the host has ample room.
        device: By default every CUDA device if there is one, and otherwise the CPU. Finding that
            out starts the CUDA driver, which `"cpu"` never does.
        threads: Python threads that are started inside the region are in it too, until it ends.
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
    """From now on, every thread that is in no region is in this one, autograd's too.

    It takes the arguments of `region`.
    """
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
    """`torch.cuda.graph(cuda_graph, **kwargs)`, with the graph's own memory in `tag`.

    That memory holds the temporaries and outputs of the capture. Graphs that share a `pool` share a
    tag and a backup, and the first of them must be captured here. Any graph may use tensors of any
    tag, and its `replay` raises while one of those tags is paused.
    """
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
