"""Recording an allocation trace."""

import os

from ._library import ops
from ._scope import Calls, Scope


def trace(path: str | os.PathLike[str]) -> Scope:
    """Inside, every thread's allocations, frees, pauses and resumes go to `path`.

    `tms report` draws the file, and `tms replay` runs it against the heap.
    """
    return Calls(lambda: ops.start_trace(os.fsencode(path)), ops.stop_trace)
