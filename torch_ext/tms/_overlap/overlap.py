"""Letting a module's forward pass start while the module resumes.

The module keeps one hook until `remove`. While its tags are not resident, the overlap is *armed*:
every part of the module has that hook too, because callers such as `generate` call parts directly.
The first hook to run opens a *pass*, which leases the tags and wakes them.
"""

import sys
import threading
import traceback
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from .._base.library import ops, unseen
from .._base.logs import forward_log, warn
from .._base.tensors import plain_tensors
from .follower import Follower, calls, followers, tags_of
from .opaque import is_opaque, is_scripted, stored_tensors
from .waiting_state import WaitingState


@dataclass(eq=False)
class _Pass:
    part: torch.nn.Module
    frame: FrameType
    """The frame in which torch calls the part."""
    thread: int
    lease: torch.ScriptObject
    is_observed: bool = False
    """The library has a pass open too, which notes the order of use."""

    def is_running(self) -> bool:
        """A KeyboardInterrupt ends a forward pass without calling its hooks."""
        top = sys._current_frames().get(self.thread)
        return top is not None and any(
            frame is self.frame for frame, _ in traceback.walk_stack(top)
        )


_open_passes: weakref.WeakSet[_Pass] = weakref.WeakSet()


def release_abandoned_leases() -> None:
    """Ends the leases of passes that have been interrupted."""
    for opened in list(_open_passes):
        if not opened.is_running():
            unseen(ops._end, opened.lease)


def lease_for_pass(tags: list[str]) -> torch.ScriptObject:
    """Waits until the tags have their room. They may still be paused, or be resuming."""
    lease: torch.ScriptObject = unseen(ops._begin_pass, tags)
    try:
        while unseen(ops._step, lease):
            release_abandoned_leases()
    except BaseException:
        unseen(ops._end, lease)
        raise
    return lease


class Overlap(Follower):
    """What `overlap` returns. The overlap lasts until you call `remove`."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__(module)
        self._lock = threading.RLock()
        self._tags: list[str] = []
        self._is_armed = False
        self._has_seen_a_pass = False
        self._passes: dict[int, _Pass] = {}
        """By thread."""
        self._resume = ops.wake([])
        """The resume that the last pass has joined."""
        self._state = WaitingState(lambda tensors: unseen(ops._before_use, tensors))
        self._pre_hooks: list[RemovableHandle] = []
        self._post_hooks: dict[int, RemovableHandle] = {}
        self._root_hook = module.register_forward_pre_hook(_Hook(self, "_before"), prepend=True)

    def remove(self) -> None:
        """Take the hooks off the module. A paused module stays paused."""
        with self._lock:
            _all.discard(self)
            _changed.discard(self)
            self._root_hook.remove()
            self._stop_following()
            self._set_tags([])
            self._update()

    def _parts(self) -> list[torch.nn.Module]:
        module = self._model()
        return [] if module is None else list(module.modules())

    def _will_change(self) -> None:
        _changed.add(self)

    def _have_moved(self, ids: set[int]) -> None:
        if self in _changed or not ids.isdisjoint(self._contents):
            self._scan()
            self._has_seen_a_pass = False

    def _scan(self) -> None:
        """Finds the module's tags. If it has new tags, its order of use is learnt anew."""
        _changed.discard(self)
        _, tensors = self._search()
        tags = tags_of(tensors)
        if not set(tags) <= set(self._tags):
            ops.set_order(tensors)
            self._has_seen_a_pass = False
        self._set_tags(tags)
        with self._lock:
            self._hook_parts(False)
            self._update()

    def _set_tags(self, tags: list[str]) -> None:
        for tag in set(self._tags) - set(tags):
            _by_tag[tag].discard(self)
        for tag in tags:
            _by_tag.setdefault(tag, weakref.WeakSet()).add(self)
        self._tags = tags

    def _update(self) -> None:
        """Arms or disarms the overlap, as the state of its tags requires."""
        self._end_abandoned_pass()
        with self._lock:
            self._remove_post_hooks()
            self._arm_if_needed()

    def _remove_post_hooks(self) -> None:
        while self._post_hooks and not self._passes:
            self._post_hooks.popitem()[1].remove()

    def _arm_if_needed(self) -> None:
        self._is_armed = bool(unseen(ops._tags_to_wake, self._tags))
        if not self._passes:
            self._hook_parts(self._is_armed)
            # Another thread may have entered a part while the part had no hook.
            if not self._is_armed or unseen(ops.is_done, self._resume):
                self._state.uninstall()

    def _hook_parts(self, are_hooked: bool) -> None:
        while self._pre_hooks and not are_hooked:
            self._pre_hooks.pop().remove()
        if are_hooked and not self._pre_hooks:
            hook, parts = _Hook(self, "_before"), self._parts()[1:]
            self._pre_hooks = [
                part.register_forward_pre_hook(hook, prepend=True)
                for part in parts
                if not is_scripted(part)
            ]

    def _before(self, part: torch.nn.Module) -> None:
        if torch.compiler.is_compiling():
            # A graph that is compiled while the module is resident has nothing of tms's in it.
            if self._is_armed:
                torch._dynamo.graph_break(
                    "tms: the module is paused; resume it to compile it whole"
                )
                torch.compiler.disable(self._wait_for_all)()
            return
        self._end_abandoned_pass()
        # Another model that shares this part wakes it, and has no use for the rest of this module.
        if part is not self._model() and calls.include(part):
            return
        if threading.get_ident() not in self._passes:
            self._begin_pass(part, sys._getframe(2))

    def _wait_for_all(self) -> None:
        lease = lease_for_pass(self._tags)
        try:
            unseen(ops.wait, unseen(ops.wake, unseen(ops._tags_to_wake, self._tags)))
        finally:
            unseen(ops._end, lease)
            forward_log()
        self._update()

    def _begin_pass(self, part: torch.nn.Module, frame: FrameType) -> None:
        opened = _Pass(part, frame, threading.get_ident(), lease_for_pass(self._tags))
        _open_passes.add(opened)
        with self._lock:
            self._passes[opened.thread] = opened
            # Some modules compute in another way when they find hooks on their parts.
            self._hook_parts(False)
            if id(part) not in self._post_hooks:
                hook = part.register_forward_hook(
                    _Hook(self, "_after"), prepend=True, always_call=True
                )
                self._post_hooks[id(part)] = hook
        tags = unseen(ops._tags_to_wake, self._tags)
        if not tags and self._has_seen_a_pass:
            return
        # The resume starts first, so that the rest of this method runs while the copies do.
        resume, parts = unseen(ops.wake, tags), self._parts()
        self._has_seen_a_pass = True
        if is_opaque(parts):
            unseen(ops.wait, resume)
            return
        unseen(ops._enter_leased_overlap, tags)
        opened.is_observed = True
        with self._lock:
            self._resume = resume
            self._state.install(parts)
        unseen(ops._before_use, plain_tensors(stored_tensors(parts)))

    def _after(self, part: torch.nn.Module) -> None:
        if torch.compiler.is_compiling():
            return
        opened = self._passes.get(threading.get_ident())
        # A recursive call of the same part has another frame. After an error, torch calls this hook
        # from the frame above the one in which it called the part.
        if opened and sys._getframe(2) in (opened.frame, opened.frame.f_back):
            self._end_pass(opened)
            # After an error, torch is iterating over the hooks.
            if sys.exc_info()[0] is None:
                with self._lock:
                    self._remove_post_hooks()

    def _end_abandoned_pass(self) -> None:
        if (opened := self._passes.get(threading.get_ident())) and not opened.is_running():
            self._end_pass(opened)

    def _end_pass(self, opened: _Pass) -> None:
        try:
            if opened.is_observed:
                unseen(ops.overlap_exit)
        finally:
            unseen(ops._end, opened.lease)
            with self._lock:
                del self._passes[opened.thread]
                self._arm_if_needed()
            forward_log()


class _Hook:
    """Calls a method of an overlap. A copy of it, in a copy of the module, does nothing."""

    def __init__(self, overlap: Overlap | None = None, method: str = "") -> None:
        self.overlap = overlap
        self.call = getattr(overlap, method, None)

    def __call__(self, part: torch.nn.Module, *arguments: Any) -> None:
        if self.call is not None:
            self.call(part)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Hook, ()


_all: weakref.WeakSet[Overlap] = weakref.WeakSet()
_by_tag: dict[str, weakref.WeakSet[Overlap]] = {}
_changed: weakref.WeakSet[Overlap] = weakref.WeakSet()
"""The overlaps whose modules have been given a part or a tensor since their last scan."""


def overlap(module: torch.nn.Module) -> Overlap:
    """Let a pass of `module` wake it, and start as soon as its first weights have arrived.

    Call it once the module is in a tag. A second call returns the same handle. It belongs to that
    one object, so call it again on a deep copy, on what `merge_and_unload` returns, and on each
    model of a pipeline.

    The pass wakes the tags of the module's parameters and buffers, or joins a resume that is under
    way, and raises what `resume` would. Resume any other tag that it uses yourself. It holds a
    lease, so a tag that a `Residency` manages first waits for its room, and the pass raises if the
    thread's own leases leave none. Each op waits for just its own tensors. Later resumes follow the
    order in which the last pass used them, and until then that of `parameters()`. When the pass
    returns, the current stream has been made to wait for the rest.

    - Only a call of the module or of one of its parts wakes it. `.to()`, a backward pass, a graph's
      replay and a pre-hook with `prepend=True` raise as usual. After a pause through
      `torch.ops.tms`, only a call of the whole, uncompiled module wakes it.
    - A module with a compiled, scripted or replaced `forward` waits for the whole resume. While it
      is paused tms's hook breaks the graph, so with `fullgraph=True` resume it first.
    - A pass of `torch.compile(module)`, and a direct call of a part of a resident module, hold no
      lease. Call `overlap` on the compiled module, or take a lease yourself.
    - An extension's kernel that is no op waits if it gets its weight from an attribute of the
      module. With an alias that is kept elsewhere, it may raise.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"tms: overlap takes a module, not {type(module).__name__}")
    if is_scripted(module):
        raise TypeError("tms: a TorchScript module takes no hooks; wrap it in an nn.Sequential")
    if not any(map(ops.tag_of, plain_tensors(module))):
        raise ValueError(
            "tms: none of the module's tensors is in a tag, so it has no resume to overlap. "
            "Build it in a region or adopt it first."
        )
    parameters = {
        str(index): weight for index, weight in enumerate(plain_tensors(module.parameters()))
    }
    if ops.coverage(parameters)[2]:
        warn("the module has parameters with no backup, so a pass that wakes it will read garbage")
    handle = overlap_of(module) or Overlap(module)
    _all.add(handle)
    handle._scan()
    return handle


def overlap_of(module: torch.nn.Module) -> Overlap | None:
    hooks = (hook for hook in list(module._forward_pre_hooks.values()) if isinstance(hook, _Hook))
    return next((hook.overlap for hook in hooks if hook.overlap is not None), None)


def tags_have_switched(tags: Iterable[str] | None) -> None:
    """Tells the overlaps of `tags`, or of all tags, that these may have been paused or resumed."""
    if _all:
        for handle in list(_changed):
            handle._scan()
        for handle in (
            {handle for tag in tags for handle in list(_by_tag.get(tag, ()))}
            if tags
            else list(_all)
        ):
            handle._update()


def tensors_have_moved(tensors: list[torch.Tensor]) -> None:
    """Tells the followers of `tensors` that their models may now lie at other addresses."""
    ids = set(map(id, tensors))
    for follower in followers():
        follower._have_moved(ids)
