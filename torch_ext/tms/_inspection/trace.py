"""Recording an allocation trace."""

import os

from .._base.library import ops
from .._base.scope import Calls, Scope


def trace(path: str | os.PathLike[str]) -> Scope:
    """Inside, every thread's allocations, frees, pauses and resumes go to `path`.

    Each event is written as it happens, so a crash leaves the trace whole up to that point. `tms
    report` draws the file, and `tms replay` runs it against the heap.
    """
    return Calls(lambda: ops.start_trace(os.fsencode(path)), ops.stop_trace)
