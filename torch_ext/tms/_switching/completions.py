"""Calls back when one of the core's waits is over, so that an event loop never blocks."""

import asyncio
import contextlib
import itertools
import os
import threading
from collections.abc import Callable

from .._base.library import ops
from .._base.logs import logger
from .._regions.regions import outside

Subscribe = Callable[[int], None]
"""Asks the core to post a token when a wait is over."""


class _Dispatcher:
    """One thread serves any number of waits, and ends when there are none."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._tokens = itertools.count()
        self._callbacks: dict[int, Callable[[], None]] = {}

    def call_when_over(self, subscribe: Subscribe, callback: Callable[[], None]) -> None:
        with outside(), self._lock:
            subscribe(token := next(self._tokens))
            if not self._callbacks:
                threading.Thread(target=self._run, name="tms completions", daemon=True).start()
            self._callbacks[token] = callback

    def _run(self) -> None:
        has_waits = True
        while has_waits:
            tokens = ops._take_completions()
            with self._lock:
                due = [self._callbacks.pop(token) for token in tokens if token in self._callbacks]
                has_waits = bool(self._callbacks)
            while due:
                try:
                    due.pop(0)()
                except Exception:
                    # Where warnings are errors, forwarding the log can raise. Other waits go on.
                    logger.warning("a completion raised", exc_info=True)


call_when_over = _Dispatcher().call_when_over


async def until_over(subscribe: Subscribe, timeout: float | None = None) -> None:
    """Returns when the wait is over, or after `timeout` seconds."""
    loop, is_over = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        # The loop may have been closed meanwhile.
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(is_over.set)

    call_when_over(subscribe, wake)
    with contextlib.ExitStack() as stack:
        if timeout is not None:
            stack.callback(loop.call_later(timeout, is_over.set).cancel)
        await is_over.wait()
