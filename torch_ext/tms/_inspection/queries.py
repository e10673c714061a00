"""Questions about tags and devices."""

import torch

from .._base.arguments import Device, Tags, device_of, tag_name, tag_names
from .._base.library import ops
from .._base.logs import logged


def tags() -> list[str]:
    """Every tag that has been named and not removed, in order."""
    return list(ops.tags())


def is_paused(tag: str) -> bool:
    """Whether `tag`, or a part of it, has been paused and not resumed."""
    return bool(ops.is_paused(tag_name(tag)))


@logged
def stats(tag: str | None = None) -> dict[str, int]:
    """The figures of `tag`, or of all tms's memory. It never waits for a switch.

    - `live_bytes`: the tensors that exist, each rounded up to 512 bytes, or 128 on the CPU.
    - `paused_bytes`, `checkpoint_bytes`: the parts of those that are paused, and whose backup is a
      checkpoint's file.
    - `resident_bytes`: physical memory on the tensors' device, in use or not.
    - `host_bytes`, `disk_bytes`: the RAM and the disk space that backups hold.
    - `peak_live_bytes`, `peak_resident_bytes`: the highest values since `reset_peak_stats`.
    - `efficiency_percent`: how much of the resident memory is in tensors.
    - `pauses`: the times that a resident tag was paused, and so discarded what has no backup.
    - `allocations`, `frees`: the numbers of blocks.
    - `stitches`, `stitch_microseconds`: the stitches that were made, and the time that took.
    - `stream_waits`: how often a stream waited in order to take another's idle memory.
    - `driver_calls`: the memory calls that allocating and freeing have made. A step that repeats an
      earlier one makes none.

    Torch's own `memory_allocated`, `memory_reserved`, `memory_stats`, `memory_snapshot` and
    profiler include tms's memory. Allocated and reserved fall at a pause, except that tensors in a
    graph's pool still count as allocated. `_record_memory_history` has no stacks for tags.
    """
    return dict(ops.stats(None if tag is None else tag_name(tag)))


def reset_peak_stats(tag: Tags | None = None) -> None:
    """Start the peaks of a tag or a list of tags anew. By default it resets all peaks."""
    for name in [None] if tag is None else tag_names(tag):
        ops.reset_peak_stats(name)


def device_stats(device: Device = None) -> dict[str, int]:
    """A CUDA device's `total_bytes`: `free_bytes`, `tms_bytes`, `torch_bytes` and `other_bytes`.

    The last is the memory of contexts, libraries and other processes.
    """
    return dict(ops.device_stats(device_of(device) or torch.device("cuda")))
