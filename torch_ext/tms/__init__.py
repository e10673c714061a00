"""Give tensor memory back, and take it again at the same addresses.

A tag is any non-empty string, and names memory that is paused and resumed together. A size is a
number of bytes, which may be written as `4e9`, `"4GB"` or `"4GiB"`.

Wherever a call takes tensors, it takes a tensor, a module, an optimizer, a pipeline, or any nesting
of lists and dicts of them. A module stands for its parameters, buffers and other state, and an
optimizer for the state that it makes at its first step. tms looks inside wrapper subclasses, such
as DTensor and quantized weights.

tms may be imported before or after CUDA has started. Every call that waits releases the GIL. Under
`torch.compile` each call breaks the graph, so that it runs once and in order.

A call that cannot do what you plainly want raises a `UserWarning` that begins with `tms:`. The
`tms` logger gets those too, switches at `INFO`, stitches at `DEBUG`, slower fallbacks and
background failures at `WARNING`, and internal errors at `ERROR`. The core keeps its newest 1,024
entries, and hands them over after each switch, at `stats` and at exit. Each pause, resume and swap
is also an NVTX range.
"""

from . import distributed
from ._adopt.adopt import adopt, keep
from ._base.library import cmake_prefix_path, library_path
from ._checkpoint import from_pretrained, load, save
from ._copy.copy import copy_state
from ._copy.read_backup import read_backup
from ._copy.share import share_state
from ._copy.shared_state import SharedState
from ._inspection.coverage import Coverage, coverage, tag_of
from ._inspection.queries import device_stats, is_paused, reset_peak_stats, stats, tags
from ._inspection.summary import summary
from ._inspection.trace import trace
from ._offload.offload import Offload, offload
from ._overlap.overlap import Overlap, overlap
from ._process import ipc as _ipc  # noqa: F401
from ._process.pin import Pin, pin
from ._process.raw import pluggable_allocator
from ._regions import launch  # noqa: F401
from ._regions.callbacks import (
    MemoryEvent,
    Shortage,
    Subscription,
    observe,
    on_out_of_memory,
    set_limit,
)
from ._regions.regions import Backup, capture_all, graph, outside, region, stop_capture
from ._residency.lease import AsyncLease, Lease
from ._residency.residency import Residency
from ._switching.guard import guard
from ._switching.switching import (
    Pending,
    Report,
    configure,
    empty_cache,
    pause,
    remove,
    resume,
    resume_async,
    swap,
    swap_async,
)

__all__ = [
    "AsyncLease",
    "Backup",
    "Coverage",
    "Lease",
    "MemoryEvent",
    "Offload",
    "Overlap",
    "Pending",
    "Pin",
    "Report",
    "Residency",
    "SharedState",
    "Shortage",
    "Subscription",
    "adopt",
    "capture_all",
    "cmake_prefix_path",
    "configure",
    "copy_state",
    "coverage",
    "device_stats",
    "distributed",
    "empty_cache",
    "from_pretrained",
    "graph",
    "guard",
    "is_paused",
    "keep",
    "library_path",
    "load",
    "observe",
    "offload",
    "on_out_of_memory",
    "outside",
    "overlap",
    "pause",
    "pin",
    "pluggable_allocator",
    "read_backup",
    "region",
    "remove",
    "reset_peak_stats",
    "resume",
    "resume_async",
    "save",
    "set_limit",
    "share_state",
    "stats",
    "stop_capture",
    "summary",
    "swap",
    "swap_async",
    "tag_of",
    "tags",
    "trace",
]
