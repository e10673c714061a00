"""Passes the core's log on to the `tms` logger, and reports misuse as a Python warning too."""

import atexit
import functools
import logging
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from .library import ops, unseen

P = ParamSpec("P")
T = TypeVar("T")

_NOT_THE_USER = "tms", "torch_memory_saver", "contextlib"

logger = logging.getLogger("tms")
logger.addHandler(logging.NullHandler())


def _warn_at_caller(message: str) -> None:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    # `warnings` does not count the frames of the import system.
    counted = (
        frame for frame in frames if not frame.f_code.co_filename.startswith("<frozen importlib")
    )
    packages = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame in counted)
    level = next((n for n, package in enumerate(packages, 1) if package not in _NOT_THE_USER), 1)
    warnings.warn(f"tms: {message}", stacklevel=level)


def warn(message: str) -> None:
    """Reports a call that cannot do what its caller wants."""
    logger.warning("%s", message)
    _warn_at_caller(message)


@atexit.register
def forward_log() -> None:
    entries = unseen(ops._take_log)
    for level, time, message, _ in entries:
        if logger.isEnabledFor(level):
            record = logger.makeRecord(logger.name, level, "core", 0, message, (), None)
            record.created, record.msecs = time, time % 1 * 1000
            logger.handle(record)
    for *_, message, is_misuse in entries:
        if is_misuse:
            _warn_at_caller(message)


def logged(function: Callable[P, T]) -> Callable[P, T]:
    """Forwards the core's log after each call of `function`."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        finally:
            forward_log()

    return call
