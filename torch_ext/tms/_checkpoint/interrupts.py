"""Long work that Ctrl-C stops, and short work that it must not leave half done."""

import _thread
import contextlib
import threading
import time
import traceback
from collections.abc import Callable
from typing import TypeVar

import torch

from .._base.library import ops

T = TypeVar("T")

_POLLING_SECONDS = 0.001


def run_job(job: torch.ScriptObject) -> None:
    """Runs a job's steps, between which Python handles signals."""
    try:
        while ops._step(job):
            pass
    finally:
        ops._end(job)


def run_to_its_end(work: Callable[[threading.Event], T]) -> T:
    """Runs `work` on a new thread, where no signal's handler raises.

    On Ctrl-C it sets the event that `work` is given, and waits until `work` has ended. A `Future`
    or `Thread.start` would wait in Python code, where Ctrl-C can turn into an error about a lock.
    """
    is_interrupted, is_running = threading.Event(), threading.Lock()
    # The thread takes this to begin, or else the caller takes it, which keeps the thread from that.
    claim = threading.RLock()
    results, errors = list[T](), list[BaseException]()

    def run() -> None:
        if claim.acquire(blocking=False):
            try:
                results.append(work(is_interrupted))
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)  # They would keep its tensors.
                errors.append(error)
            is_running.release()

    try:
        is_running.acquire()
        _thread.start_new_thread(run, ())
        is_running.acquire()
    finally:
        # A second Ctrl-C must not end this wait either.
        while not (claim.acquire(blocking=False) or results or errors):
            with contextlib.suppress(KeyboardInterrupt):
                is_interrupted.set()
                time.sleep(_POLLING_SECONDS)
    if errors:
        raise errors.pop()
    return results.pop()


def raise_if(is_interrupted: threading.Event) -> None:
    if is_interrupted.is_set():
        raise KeyboardInterrupt


def wait_or_cancel(
    pending: torch.ScriptObject,
    is_interrupted: threading.Event,
    on_progress: Callable[[int], object] = lambda left: None,
) -> None:
    """Waits until a resume has ended. `on_progress` hears of the bytes that have yet to arrive."""
    while not ops.is_done(pending):
        if is_interrupted.wait(_POLLING_SECONDS):
            ops._cancel(pending)
            break
        if (left := ops._outstanding(pending)) >= 0:
            on_progress(left)
    ops.wait(pending)
