"""Limits, and the callbacks that hear of allocations and shortages."""

import atexit
import contextvars
import ctypes
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

import torch

from .._base.arguments import Size, size, tag_name
from .._base.library import ops
from .._base.logs import logged, logger
from .regions import outside

T = TypeVar("T")


@logged
def set_limit(tag: str, nbytes: Size | None) -> None:
    """An allocation that would take the tag's live bytes over `nbytes` runs out of memory.

    `None` lifts the limit. tms warns if the tag is not known yet. Torch's
    `set_per_process_memory_fraction` applies to tms and torch together.
    """
    ops.set_limit(tag_name(tag), None if nbytes is None else size(nbytes))


@dataclass(frozen=True)
class Shortage:
    """What there was no room for."""

    tag: str | None
    device: torch.device
    bytes: int


@dataclass(frozen=True)
class MemoryEvent:
    """A block that was allocated or freed."""

    kind: Literal["allocate", "free"]
    tag: str | None
    device: torch.device
    address: int
    bytes: int


class Subscription:
    """Keeps a callback registered until `close`, or the end of a `with` block."""

    def __init__(self, close: Callable[[], None]) -> None:
        self._close = [close]
        self._process = os.getpid()
        # Nothing may call into Python once it has begun to shut down.
        atexit.register(self.close)

    def close(self) -> None:
        """Doing so twice is harmless."""
        atexit.unregister(self.close)
        if self._close and self._process == os.getpid():
            self._close.pop()()

    def __enter__(self) -> "Subscription":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _call(callback: Callable[[T], object], argument: T) -> bool:
    try:
        return bool(callback(argument))
    except BaseException:
        logger.warning("a callback raised", exc_info=True)
        return False


class _Callbacks(Generic[T]):
    """`switch` is told when the first is added and when the last has gone."""

    def __init__(self, switch: Callable[[bool], None]) -> None:
        self.all: list[Callable[[T], object]] = []
        self.lock = threading.RLock()
        self._switch = switch
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        if self.all:
            self._switch(False)
        self.all, self.lock = [], threading.RLock()

    def add(self, callback: Callable[[T], object]) -> None:
        if not callable(callback):
            raise TypeError(f"tms: a callback must be callable, not {type(callback).__name__}")
        with self.lock:
            self.all = [*self.all, callback]
            if len(self.all) == 1:
                self._switch(True)

    def remove(self, callback: Callable[[T], object]) -> None:
        with self.lock:
            index = self.all.index(callback)
            self.all = self.all[:index] + self.all[index + 1 :]
            if not self.all:
                self._switch(False)


def _rescue(tag: int, tag_size: int, index: int, nbytes: int) -> bool:
    device = torch.device("cpu") if index < 0 else torch.device("cuda", index)
    shortage = Shortage(ctypes.string_at(tag, tag_size).decode() or None, device, nbytes)
    return any(_call(callback, shortage) for callback in _rescuers.all)


_RESCUE = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_size_t
)(_rescue)
_rescuers = _Callbacks[Shortage](
    lambda on: ops._set_rescuer(ctypes.cast(_RESCUE, ctypes.c_void_p).value if on else 0)
)
_observers = _Callbacks[MemoryEvent](ops._collect_events)


def on_out_of_memory(callback: Callable[[Shortage], bool]) -> Subscription:
    """Call `callback` with a `Shortage` when memory runs out although all caches were emptied.

    It may free something or pause another tag, and return true for another attempt, up to 64 in
    all. What it raises is logged. It is called for allocations, in a tag or not, and for `resume`
    and `swap`, but not for `resume_async`, a `Residency` or a graph's own memory.
    """
    _rescuers.add(callback)
    return Subscription(lambda: _rescuers.remove(callback))


_is_delivering = contextvars.ContextVar("is_delivering", default=False)


def _deliver() -> None:
    if _is_delivering.get():
        return
    with _observers.lock, outside():
        token = _is_delivering.set(True)
        for is_allocation, tag, *rest in ops._take_events():
            event = MemoryEvent("allocate" if is_allocation else "free", tag or None, *rest)
            for observer in _observers.all:
                _call(observer, event)
        _is_delivering.reset(token)


def observe(observer: Callable[[MemoryEvent], object]) -> Subscription:
    """Call `observer` with a `MemoryEvent` for each block that is allocated or freed, in order.

    Events arrive on a thread of their own a few milliseconds later, and all have arrived when the
    subscription is closed. What it raises is logged. A graph's own memory is not reported.
    """
    _deliver()
    _observers.add(observer)
    closed = threading.Event()

    def run() -> None:
        while not closed.wait(0.005):
            _deliver()

    def close() -> None:
        closed.set()
        _deliver()
        _observers.remove(observer)
        # Inside an observer we hold the lock that the thread may be waiting for.
        if not _is_delivering.get():
            thread.join()

    thread = threading.Thread(target=run, name="tms observer", daemon=True)
    thread.start()
    return Subscription(close)
