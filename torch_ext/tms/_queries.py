"""Questions about tags and devices."""

import torch

from ._arguments import Device, Tags, device_of, tag_name, tag_names
from ._library import ops
from ._logs import logged


def tags() -> list[str]:
    """Every tag that has been named and not removed, in order."""
    return list(ops.tags())


def is_paused(tag: str) -> bool:
    """Whether `tag` was last paused rather than resumed."""
    return bool(ops.is_paused(tag_name(tag)))


@logged
def stats(tag: str | None = None) -> dict[str, int]:
    """Where the bytes of `tag`, or all of tms's, are, and what allocating them has taken.

    Returns:
        `live_bytes` in tensors that exist; `paused_bytes`, the part of those that is paused;
        `resident_bytes` of physical memory on their device; `host_bytes` and `disk_bytes` held by
        backups; and the peaks and counts that docs/observing.md lists.
    """
    return dict(ops.stats(None if tag is None else tag_name(tag)))


def reset_peak_stats(tag: Tags | None = None) -> None:
    """Start the peaks of a tag or a list of tags anew. By default it resets all peaks."""
    for name in [None] if tag is None else tag_names(tag):
        ops.reset_peak_stats(name)


def device_stats(device: Device = None) -> dict[str, int]:
    """A CUDA device's `total_bytes`: `free_bytes`, `tms_bytes`, `torch_bytes` and `other_bytes`."""
    return dict(ops.device_stats(device_of(device) or torch.device("cuda")))
