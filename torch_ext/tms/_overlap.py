"""Letting a module's forward pass start while the module resumes.

The module keeps one hook until `remove`, which checks whether its tags are resident. While they are
not, the overlap is *armed*: every part of the module has that hook too, because callers such as
`generate` call parts directly. The first hook to run opens a *pass*, in which each op waits for the
tensors that it is given.
"""

import functools
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from ._library import ops
from ._logs import forward_log, warn
from ._opaque import is_opaque, is_scripted, stored_tensors
from ._tensors import plain_tensors
from ._waiting_state import WaitingState


class Overlap:
    """What `overlap` returns. The overlap lasts until you call `remove`."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = weakref.ref(module)
        self._lock = threading.RLock()
        self._tags: list[str] = []
        self._contents: set[int] = set()
        """The ids of the module's parts and tensors at the last scan."""
        self._is_armed = False
        self._has_seen_a_pass = False
        self._passes: dict[int, torch.nn.Module] = {}
        """The part at which each thread has opened its pass."""
        self._resume = ops.wake([])
        """The resume that the last pass has joined."""
        self._state = WaitingState(self._before_read)
        self._pre_hooks: list[RemovableHandle] = []
        self._post_hooks: dict[int, RemovableHandle] = {}
        self._root_hook = module.register_forward_pre_hook(_Hook(self, "_before"), prepend=True)

    def remove(self) -> None:
        """Take the hooks off the module. A paused module stays paused."""
        with self._lock:
            _all.discard(self)
            _changed.discard(self)
            self._root_hook.remove()
            self._set_tags([])
            self._update()

    def _parts(self) -> list[torch.nn.Module]:
        module = self._module()
        return [] if module is None else list(module.modules())

    def _scan(self) -> None:
        """Finds the module's tags. If it has new tags, its order of use is learnt anew."""
        _changed.discard(self)
        parts = self._parts()
        tensors = plain_tensors(parts[:1])
        self._contents = {*map(id, parts), *map(id, tensors)}
        tags = [tag for tag in dict.fromkeys(map(ops.tag_of, tensors)) if tag is not None]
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
        # A KeyboardInterrupt ends a forward pass without calling its hooks.
        self._end_pass()
        with self._lock:
            while self._post_hooks and not self._passes:
                self._post_hooks.popitem()[1].remove()
            self._arm_if_needed()

    def _arm_if_needed(self) -> None:
        self._is_armed = bool(ops._tags_to_wake(self._tags))
        if not self._passes:
            self._hook_parts(self._is_armed)
            # Another thread may have entered a part while the part had no hook.
            if not self._is_armed or ops.is_done(self._resume):
                self._state.uninstall()

    def _hook_parts(self, are_hooked: bool) -> None:
        while self._pre_hooks and not are_hooked:
            self._pre_hooks.pop().remove()
        if are_hooked and not self._pre_hooks:
            hook, parts = _Hook(self, "_before"), self._parts()[1:]
            self._pre_hooks = [
                it.register_forward_pre_hook(hook, prepend=True)
                for it in parts
                if not is_scripted(it)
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
        if self._passes:
            self._end_pass()
        tags = ops._tags_to_wake(self._tags)
        if not tags and (self._is_armed or self._post_hooks):
            self._update()
        if tags or not self._has_seen_a_pass:
            self._begin_pass(part, tags)

    def _wait_for_all(self) -> None:
        try:
            ops.wait(ops.wake(ops._tags_to_wake(self._tags)))
        finally:
            forward_log()
        self._update()

    def _begin_pass(self, part: torch.nn.Module, tags: list[str]) -> None:
        # The resume starts first, so that the rest of this method runs while the copies do.
        resume, parts = ops.wake(tags), self._parts()
        self._has_seen_a_pass = True
        if is_opaque(parts):
            return self._wait_for_all()
        ops.overlap_enter(tags)
        with self._lock:
            self._passes[threading.get_ident()], self._resume = part, resume
            self._state.install(parts)
            # Some modules compute in another way when they find hooks on their parts.
            self._hook_parts(False)
            if id(part) not in self._post_hooks:
                hook = part.register_forward_hook(_Hook(self, "_after"), always_call=True)
                self._post_hooks[id(part)] = hook
        ops._before_use(plain_tensors(stored_tensors(parts)))

    def _before_read(self, tensors: list[torch.Tensor]) -> None:
        if threading.get_ident() in self._passes:
            ops._before_use(tensors)
        elif self._passes or not ops.is_done(self._resume):
            # This thread has no pass, so its ops do not wait.
            ops.wait(self._resume)

    def _after(self, part: torch.nn.Module) -> None:
        if not torch.compiler.is_compiling() and self._passes.get(threading.get_ident()) is part:
            self._end_pass()

    def _end_pass(self) -> None:
        """The post-hooks stay until `_update`, because torch may be iterating over them."""
        if threading.get_ident() not in self._passes:
            return
        try:
            ops.overlap_exit()
        finally:
            with self._lock:
                del self._passes[threading.get_ident()]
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
    """Let the forward pass of `module` start while its tags resume, and wake them if paused.

    Each op waits for just the weights that it uses. A second call returns the same handle.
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
    parameters = {str(index): it for index, it in enumerate(plain_tensors(module.parameters()))}
    if ops.coverage(parameters)[2]:
        warn("the module has parameters with no backup, so a pass that wakes it will read garbage")
    _watch_registrations()
    hooks = (it for it in module._forward_pre_hooks.values() if isinstance(it, _Hook))
    handle = next((it.overlap for it in hooks if it.overlap is not None), None) or Overlap(module)
    _all.add(handle)
    handle._scan()
    return handle


@functools.cache
def _watch_registrations() -> None:
    def note(module: torch.nn.Module, name: str, value: object) -> None:
        if not torch.compiler.is_compiling():
            _changed.update(it for it in list(_all) if id(module) in it._contents)

    hooks = torch.nn.modules.module
    hooks.register_module_module_registration_hook(note)
    hooks.register_module_parameter_registration_hook(note)
    hooks.register_module_buffer_registration_hook(note)


def has_overlap(tags: Iterable[str]) -> bool:
    return any(_by_tag.get(tag) for tag in tags)


def tags_have_switched(tags: Iterable[str] | None) -> None:
    """Tells the overlaps of `tags`, or of all tags, that these may have been paused or resumed."""
    if _all:
        for it in list(_changed):
            it._scan()
        for it in {it for tag in tags for it in list(_by_tag.get(tag, ()))} if tags else list(_all):
            it._update()


def tensors_have_moved(tensors: list[torch.Tensor]) -> None:
    """Tells the overlaps of `tensors` that their modules may now lie at other addresses."""
    ids = set(map(id, tensors))
    for it in list(_all):
        if it in _changed or not ids.isdisjoint(it._contents):
            it._scan()
            it._has_seen_a_pass = False
