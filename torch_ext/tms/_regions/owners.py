"""Finds out whether the code that enters a region can be suspended inside it.

The core keeps regions by thread. But coroutines and generators take turns on one thread, and a
region that one of them has entered must not apply while another runs. Such a region is bound to an
owner, which the allocator checks before it uses the region.
"""

import asyncio
import contextlib
import inspect
import sys
from contextvars import ContextVar
from types import FrameType
from typing import TypeAlias

Owner: TypeAlias = ContextVar[bool] | FrameType | None
"""A variable that is set in the owning task, a generator's frame, or None for the thread."""

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_CONTEXT_MANAGERS = (
    contextlib._GeneratorContextManager.__enter__.__code__,
    contextlib._AsyncGeneratorContextManager.__aenter__.__code__,
)


def _is_in_event_loop() -> bool:
    return asyncio._get_running_loop() is not None


def _is_context_manager(frame: FrameType | None) -> bool:
    """Whether a generator is the body of a `contextmanager` or of a pytest fixture."""
    while frame is not None and frame.f_code.co_flags & _GENERATOR:
        frame = frame.f_back
    fixture = getattr(sys.modules.get("_pytest.fixtures"), "call_fixture_func", None)
    drivers = *_CONTEXT_MANAGERS, getattr(fixture, "__code__", None)
    return frame is not None and any(frame.f_code is code for code in drivers)


def _suspendable(frame: FrameType | None) -> FrameType | None:
    """The innermost frame that could be suspended with the region open and go on with it later.

    A function that returns with a region open leaves it to its caller, as a context manager does.
    The code of a module or a notebook's cell keeps it for the thread.
    """
    while frame is not None and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        flags = frame.f_code.co_flags
        if flags & inspect.CO_COROUTINE and _is_in_event_loop():
            return None
        if flags & (_GENERATOR | inspect.CO_COROUTINE) and not _is_context_manager(frame):
            return frame
        frame = frame.f_back
    return None


def _is_in_greenlet() -> bool:
    greenlet = sys.modules.get("greenlet")
    return greenlet is not None and greenlet.getcurrent().parent is not None


def owner_of(frame: FrameType) -> Owner:
    """The owner of a region that the code in `frame` is entering."""
    if owner := _suspendable(frame):
        return owner
    if _is_in_event_loop() or _is_in_greenlet():
        return ContextVar("tms.region")
    return None
