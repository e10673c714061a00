"""Letting a module's forward pass start while the module resumes.

The module has one hook for good, which only asks whether its tags are resident. While they are not,
the overlap is *armed*: every part of the module has that hook too, because callers such as
`generate` call parts directly. The first hook to run opens a *pass*, in which each op waits for the
tensors that it is given.
"""

import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from ._library import ops
from ._logs import forward_log
from ._tensors import plain_tensors
from ._waiting_state import WaitingState


class Overlap:
    """What `overlap` returns. The overlap lasts until you call `remove`."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = weakref.ref(module)
        self._lock = threading.RLock()
        self._tags: list[str] = []
        self._tensor_ids: set[int] = set()
        self._is_armed = False
        self._has_seen_a_pass = False
        self._passes: dict[int, torch.nn.Module] = {}
        """The part at which each thread has opened its pass."""
        self._state = WaitingState()
        self._pre_hooks: list[RemovableHandle] = []
        self._post_hooks: dict[int, RemovableHandle] = {}
        self._scan(module)
        if not self._tags:
            raise ValueError(
                "tms: none of the module's tensors is in a tag, so it has no resume to overlap. "
                "Build it in a region or adopt it first."
            )
        ops.set_order(plain_tensors(module))
        self._root_hook = module.register_forward_pre_hook(_Hook(self, "_before"), prepend=True)
        self._update()

    def remove(self) -> None:
        """Take the hooks off the module. A paused module stays paused."""
        with self._lock:
            self._root_hook.remove()
            self._set_tags([])
            self._update()

    def _scan(self, module: torch.nn.Module) -> None:
        tensors = plain_tensors(module)
        self._tensor_ids = set(map(id, tensors))
        self._set_tags([tag for tag in dict.fromkeys(map(ops.tag_of, tensors)) if tag is not None])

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
            self._is_armed = bool(ops._tags_to_wake(self._tags))
            if self._passes:
                return
            while self._post_hooks:
                self._post_hooks.popitem()[1].remove()
            self._hook_parts(self._is_armed)

    def _hook_parts(self, are_hooked: bool) -> None:
        while self._pre_hooks and not are_hooked:
            self._pre_hooks.pop().remove()
        if are_hooked and not self._pre_hooks and (module := self._module()) is not None:
            hook = _Hook(self, "_before")
            parts = (it for it in module.modules() if it is not module and not _is_scripted(it))
            self._pre_hooks = [it.register_forward_pre_hook(hook, prepend=True) for it in parts]

    def _before(self, part: torch.nn.Module) -> None:
        if torch.compiler.is_compiling():
            # A graph that is compiled while the module is resident has nothing of tms's in it.
            if self._is_armed:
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
        ops.overlap_enter(tags)
        with self._lock:
            self._passes[threading.get_ident()] = part
            self._has_seen_a_pass = True
            # Some modules compute in another way when they find hooks on their parts.
            self._hook_parts(False)
            if id(part) not in self._post_hooks:
                hook = part.register_forward_hook(_Hook(self, "_after"), always_call=True)
                self._post_hooks[id(part)] = hook
            parts = list((self._module() or part).modules())
            is_opaque = any(map(_is_opaque, parts)) or _is_in_compiled_code()
            if not is_opaque:
                self._state.install(parts)
        if is_opaque:
            self._end_pass()

    def _after(self, part: torch.nn.Module) -> None:
        if not torch.compiler.is_compiling() and self._passes.get(threading.get_ident()) is part:
            self._end_pass()

    def _end_pass(self) -> None:
        if self._passes.pop(threading.get_ident(), None) is None:
            return
        try:
            ops.overlap_exit()
        finally:
            with self._lock:
                # The hooks that end a pass stay for now, because torch may be iterating over them.
                self._is_armed = bool(ops._tags_to_wake(self._tags))
                if not self._passes:
                    self._state.uninstall()
                    self._hook_parts(self._is_armed)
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


def _is_scripted(part: torch.nn.Module) -> bool:
    return isinstance(part, torch.jit.ScriptModule)


def _is_opaque(part: torch.nn.Module) -> bool:
    """Compiled code and CUDA graphs read memory without an op."""
    return _is_scripted(part) or part._compiled_call_impl is not None or "forward" in vars(part)


def _is_in_compiled_code() -> bool:
    return torch._C._dynamo.eval_frame.get_eval_frame_callback() not in (None, False)


_by_tag: dict[str, weakref.WeakSet[Overlap]] = {}


def overlap(module: torch.nn.Module) -> Overlap:
    """Let the forward pass of `module` start while its tags resume, and wake them if paused.

    Each op waits for just the weights that it uses. A resume restores them in the order of the
    module's parts at first, and later in the order in which a forward pass has used them.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"tms: overlap takes a module, not {type(module).__name__}")
    if _is_scripted(module):
        raise TypeError("tms: a TorchScript module takes no hooks; wrap it in an nn.Sequential")
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, _Hook) and hook.overlap is not None:
            return hook.overlap
    return Overlap(module)


def tags_have_switched(tags: Iterable[str] | None) -> None:
    """Tells the overlaps of `tags`, or of all tags, that these may have been paused or resumed."""
    if _by_tag:
        for it in {it for tag in tags or list(_by_tag) for it in list(_by_tag.get(tag, ()))}:
            it._update()


def tensors_have_moved(tensors: list[torch.Tensor]) -> None:
    """Tells the overlaps of `tensors` that their modules may now lie in other tags."""
    ids = set(map(id, tensors))
    for it in {it for overlaps in list(_by_tag.values()) for it in list(overlaps)}:
        if not ids.isdisjoint(it._tensor_ids) and (module := it._module()) is not None:
            it._scan(module)
            ops.set_order(plain_tensors(module))
            it._has_seen_a_pass = False
