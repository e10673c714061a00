"""Changes to torch and the standard library, each of which lasts only while it has a user."""

import functools
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

# A user may go in a finalizer, which can run while this thread has the lock.
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire,
    after_in_parent=_lock.release,
    after_in_child=_lock._at_fork_reinit,  # type: ignore[attr-defined]
)


class Patch:
    """Decorates a function that makes changes, and puts their undoing on the stack that it gets."""

    def __init__(self, apply: Callable[[ExitStack], None]) -> None:
        self._apply, self._undo = apply, ExitStack()
        self._users: set[object] = set()

    def use(self, user: object) -> None:
        with _lock:
            is_first = not self._users
            self._users.add(user)
            if is_first:
                self._apply(self._undo)

    def release(self, user: object) -> None:
        with _lock:
            self._users.discard(user)
            if not self._users:
                self._undo.close()


def wrap(undo: ExitStack, owner: object, name: str, around: Callable[..., Any]) -> None:
    """Has a method or a function call `around`, with the original and then its own arguments."""
    original, is_inherited = getattr(owner, name), name not in vars(owner)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    @undo.callback
    def restore() -> None:
        # If another library has wrapped it since, its wrapper must stay.
        if vars(owner).get(name) is method:
            delattr(owner, name) if is_inherited else setattr(owner, name, original)

    setattr(owner, name, method)


@functools.cache
def wrapping(owner: object, name: str, around: Callable[..., Any]) -> Patch:
    """The one patch that wraps this method, for a class that is known only at run time."""
    return Patch(lambda undo: wrap(undo, owner, name, around))


RegistrationHook = Callable[[torch.nn.Module, str, Any], None]

_registration_hooks: list[RegistrationHook] = []


def _on_registration(module: torch.nn.Module, name: str, value: object) -> None:
    if not torch.compiler.is_compiling():
        for hook in _registration_hooks.copy():
            hook(module, name, value)


@Patch
def _registrations(undo: ExitStack) -> None:
    """Torch iterates over its hooks with no lock, so tms adds only one, at their end."""
    hooks = torch.nn.modules.module
    undo.enter_context(hooks.register_module_module_registration_hook(_on_registration))
    undo.enter_context(hooks.register_module_parameter_registration_hook(_on_registration))
    undo.enter_context(hooks.register_module_buffer_registration_hook(_on_registration))


def on_registration(hook: RegistrationHook) -> Patch:
    """While the result has a user, `hook` hears of each module, parameter or buffer that is set."""

    @Patch
    def listening(undo: ExitStack) -> None:
        _registration_hooks.append(hook)
        undo.callback(_registration_hooks.remove, hook)
        _registrations.use(hook)
        undo.callback(_registrations.release, hook)

    return listening
