"""Long work that Ctrl-C stops, and short work that it must not leave half done."""

import contextlib
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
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

    On Ctrl-C it sets the event that `work` is given, and waits until `work` has ended.
    """
    is_interrupted = threading.Event()
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work(is_interrupted))
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)  # They would keep its tensors.
                future.set_exception(error)

    try:
        threading.Thread(target=run, name="tms").start()
        return future.result()
    finally:
        # A second Ctrl-C must not end this wait either.
        while not future.done():
            with contextlib.suppress(KeyboardInterrupt):
                is_interrupted.set()
                if not future.cancel():
                    future.exception()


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
