"""Exposing code that relies on discarded contents."""

from .._base.library import ops
from .._base.scope import Calls, Scope


def guard() -> Scope:
    """Inside, at a pause or at its resume, discarded bytes come back as 0xFF.

    That is NaN in the floating-point types, and so exposes code that relies on discarded contents.
    `TMS_GUARD=1` does the same for the whole program.
    """
    return Calls(ops.guard_enter, ops.guard_exit)
