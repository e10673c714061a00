"""Long work that Ctrl-C stops, and short work that it must not leave half done."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from .._library import ops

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
    with ThreadPoolExecutor(1, "tms") as pool:
        try:
            return pool.submit(work, is_interrupted).result()
        finally:
            is_interrupted.set()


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
