"""Turning torch's expandable segments off, which is a setting of the whole process."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tms._base.library import ops

_lock = threading.Lock()
_users = 0
_were_on = False


def _turn(is_on: bool) -> None:
    # Torch resets each setting that a call leaves out.
    others = re.sub(r"expandable_segments\s*:\s*\w+\s*,?", "", ops._allocator_settings()[0])
    settings = f"{others.strip(' ,')},expandable_segments:{is_on}".lstrip(",")
    torch._C._accelerator_setAllocatorSettings(settings)


@contextmanager
def without_expandable_segments() -> Iterator[None]:
    """Torch can share an expandable segment only with a process that may trace this one."""
    global _users, _were_on
    with _lock:
        if _users == 0 and (_were_on := ops._allocator_settings()[1]):
            _turn(False)
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if _users == 0 and _were_on:
                _turn(True)
