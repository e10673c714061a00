"""Finds out whether the code that enters a region can be suspended inside it.

The core keeps regions by thread. But coroutines and generators take turns on one thread, and a
region that one of them has entered must not apply while another runs. Such a region is bound to an
owner, which the allocator checks before it uses the region.
"""

import asyncio
import inspect
import sys
from contextvars import ContextVar
from types import FrameType
from typing import TypeAlias

Owner: TypeAlias = ContextVar[bool] | FrameType | None
"""A variable that is set in the owning task, a generator's frame, or None for the thread."""

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
# These functions enter a context for their caller. The last one runs pytest's fixtures.
_ENTERING = "__enter__", "__aenter__", "enter_context", "enter_async_context", "call_fixture_func"


def _is_in_event_loop() -> bool:
    return asyncio._get_running_loop() is not None


def _is_entering_for_caller(frame: FrameType | None) -> bool:
    """A generator counts if it is the body of a context manager."""
    while frame is not None and frame.f_code.co_flags & _GENERATOR:
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name in _ENTERING


def _is_in_greenlet() -> bool:
    greenlet = sys.modules.get("greenlet")
    return greenlet is not None and greenlet.getcurrent().parent is not None


def owner_of(frame: FrameType) -> Owner:
    """The owner of a region that the code in `frame` is entering."""
    while frame.f_back is not None and _is_entering_for_caller(frame):
        frame = frame.f_back
    is_coroutine = frame.f_code.co_flags & inspect.CO_COROUTINE
    if frame.f_code.co_flags & _GENERATOR or (is_coroutine and not _is_in_event_loop()):
        return frame
    if _is_in_event_loop() or _is_in_greenlet():
        return ContextVar("tms.region")
    return None
