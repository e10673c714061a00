"""Give tensor memory back, and take it again at the same addresses.

model = tms.from_pretrained(AutoModelForCausalLM, "distilbert/distilgpt2")
tms.pause()  # The model's memory is free.
tms.resume()  # The model is back where it was.
"""

from . import _ipc, _launch, distributed  # noqa: F401
from ._adopt import adopt, keep
from ._callbacks import MemoryEvent, Shortage, Subscription, observe, on_out_of_memory, set_limit
from ._checkpoint import from_pretrained, load, save
from ._copy import copy_state
from ._coverage import Coverage, coverage, tag_of
from ._guard import guard
from ._library import cmake_prefix_path, library_path
from ._offload import Offload, offload
from ._overlap import Overlap, overlap
from ._pin import Pin, pin
from ._queries import device_stats, is_paused, reset_peak_stats, stats, tags
from ._raw import pluggable_allocator
from ._read_backup import read_backup
from ._regions import Backup, capture_all, graph, outside, region, stop_capture
from ._residency import AsyncLease, Lease, Residency
from ._summary import summary
from ._switching import (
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
from ._trace import trace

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
    "stats",
    "stop_capture",
    "summary",
    "swap",
    "swap_async",
    "tag_of",
    "tags",
    "trace",
]
