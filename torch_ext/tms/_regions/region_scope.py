"""Entering and leaving regions, for a thread, a task or a generator."""

import contextlib
import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar, Token
from dataclasses import dataclass, field

import torch
from torch._subclasses import FakeTensor

from .._base.library import ops, unseen
from .._base.logs import forward_log
from .._base.patches import Patch, on_registration, wrap
from .._base.scope import Scope
from .missed_weights import Weights
from .owners import Owner, owner_of


@dataclass(eq=False)
class _Entry:
    """A region that is open."""

    id: int
    tag: str | None
    has_threads: bool
    owner: Owner
    frame_id: int
    thread: int = field(default_factory=threading.get_ident)
    token: Token[bool] | None = None
    weights: Weights | None = None


# By id. This also keeps each owner alive for as long as the allocator may look at it.
_open: dict[int, _Entry] = {}


class RegionScope(Scope):
    """What `region` and `outside` return. `open_region` opens one in the core and gives its id."""

    def __init__(
        self, open_region: Callable[[], int], tag: str | None = None, threads: bool = False
    ) -> None:
        self._open_region, self._tag, self._threads = open_region, tag, threads
        self._entries: list[_Entry] = []

    def __enter__(self) -> None:
        frame = sys._getframe(1)
        owner = owner_of(frame)
        entry = _Entry(self._open_region(), self._tag, self._threads, owner, id(frame))
        _open[entry.id] = entry
        try:
            if self._tag is not None:
                _parameters.use(entry.id)
            if self._threads:
                _new_threads.use(entry.id)
            if isinstance(owner, ContextVar):
                entry.token = owner.set(True)
            if owner is not None:
                ops._bind_region(entry.id, entry.token is None, id(owner))
            forward_log()
        except BaseException:
            _close(entry)
            raise
        self._entries.append(entry)

    def __exit__(self, kind: object, *exception: object) -> None:
        here, frame_id = threading.get_ident(), id(sys._getframe(1))
        entries = self._entries[::-1]
        if not entries:
            return ops.region_exit()  # type: ignore[no-any-return]
        # An entry from the same frame is the best match, and one from the same thread the next.
        matches = [entry for entry in entries if entry.frame_id == frame_id]
        entry = (matches + [entry for entry in entries if entry.thread == here] + entries)[0]
        self._entries.remove(entry)
        _close(entry)
        if kind is None:
            _require_same_thread(entry)
            if entry.weights is not None:
                entry.weights.check_at_exit(entry.has_threads)


def _close(entry: _Entry) -> None:
    ops._close_region(entry.id)
    del _open[entry.id]
    _parameters.release(entry.id)
    _new_threads.release(entry.id)
    if entry.token is not None:
        # The variable cannot be reset from another task.
        with contextlib.suppress(ValueError):
            entry.token.var.reset(entry.token)


def _require_same_thread(entry: _Entry) -> None:
    if entry.thread != threading.get_ident():
        raise RuntimeError(
            "tms: cannot exit a region that another thread has entered, because it did not apply "
            "on this thread. In a generator, leave the region before each yield, or use the "
            "region as the generator's decorator."
        )


def _current() -> list[_Entry]:
    """The regions that apply to the caller, innermost last."""
    entries = map(_open.get, unseen(ops.current_regions)) if _open else ()
    return [entry for entry in entries if entry is not None]


@on_registration
def _parameters(module: torch.nn.Module, name: str, value: object) -> None:
    if not isinstance(value, torch.nn.Parameter) or isinstance(value, FakeTensor):
        return
    for entry in list(_open.values()):
        if entry.weights is not None:
            entry.weights.discard(module, name)
    for entry in _current()[-1:]:
        if entry.tag is not None:
            entry.weights = entry.weights or Weights(entry.tag)
            entry.weights.add(module, name)


def _join(entries: list[_Entry]) -> None:
    ops.join_regions([entry.id for entry in entries])
    for entry in entries:
        # A pool's thread also runs the jobs of other tasks, each in a copy of that task's context.
        if isinstance(entry.owner, ContextVar):
            entry.owner.set(True)
            ops._bind_region(entry.id, False, id(entry.owner))


def _start_in_regions(start: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
    if entries := [entry for entry in _current() if entry.has_threads]:
        run = thread.run

        def join_and_run() -> None:
            vars(thread).pop("run", None)
            _join(entries)
            run()

        vars(thread)["run"] = join_and_run
    start(thread)


@Patch
def _new_threads(undo: contextlib.ExitStack) -> None:
    """Python has no hook that runs in the parent of a new thread, so this wraps `Thread.start`."""
    wrap(undo, threading.Thread, "start", _start_in_regions)
