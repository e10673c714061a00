"""Which models a residency serves, and what it does for each of their calls."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from .._adopt import adopted
from .._adopt.adopt import move_strays
from .._base.library import ops, unseen
from .._base.logs import forward_log
from .._overlap.follower import Follower, calls, followers, tags_of
from .._overlap.overlap import lease_for_pass, overlap_of, tags_have_switched
from . import subclass
from .subclass import never_compiled, served_of


class _ThreadState(threading.local):
    def __init__(self) -> None:
        # The compiler would take a default in the class for the value on every thread.
        self.is_in_call = False
        """A call on this thread has leased all the model's tags."""


class Served(Follower):
    """One module or pipeline in one residency."""

    def __init__(self, model: Any, residency: torch.ScriptObject, tags: list[str]) -> None:
        super().__init__(model)
        self.residency = residency
        self.thread = _ThreadState()
        self.is_part = True
        """It is served only because a model that contains it has been added."""
        self._tags = tags
        self._threads = [self.thread]
        """Its own state, and that of each served model inside it."""
        self._is_stale = True

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of the model is not served."""
        return type(None), ()

    def _will_change(self) -> None:
        self._is_stale = True

    def _have_moved(self, ids: set[int]) -> None:
        if not ids.isdisjoint(self._contents):
            self._is_stale = True

    def tags(self) -> list[str]:
        """The model's tags. The residency is told of any that are new."""
        if self._is_stale:
            parts, tensors = self._search()
            tags = tags_of(tensors)
            for tag in set(tags) - set(self._tags):
                unseen(ops.residency_add, self.residency, tag)
            inside = filter(None, map(served_of, parts))
            self._tags, self._threads = tags, [self.thread, *(part.thread for part in inside)]
            self._is_stale = False
            warn_of_strays(tags)
        return self._tags

    def lease(self, *, waits: bool = True) -> torch.ScriptObject:
        """A lease that lasts until it is ended or dropped. If it `waits`, the model is resident."""
        lease = lease_for_pass(tags := self.tags())
        try:
            if arriving := unseen(ops._tags_to_wake, tags):
                warn_of_strays(arriving)
                if waits:
                    unseen(ops.wait, unseen(ops.wake, arriving))
                tags_have_switched(arriving)
                forward_log()
        except BaseException:
            unseen(ops._end, lease)
            raise
        return lease

    @never_compiled
    def begin_call(self, method: str) -> Callable[[], None]:
        """Returns what ends the call."""
        model = self._model()
        # An overlap's hook makes each op of the pass wait for just its own weights.
        is_pass = method == "__call__" and isinstance(model, torch.nn.Module)
        lease = self.lease(waits=not (is_pass and overlap_of(model)))  # type: ignore[arg-type]
        entered = [thread for thread in self._threads if not thread.is_in_call]

        @never_compiled
        def end_call() -> None:
            calls.followers.remove(self)
            for thread in entered:
                thread.is_in_call = False
            try:
                if method == subclass.CAST:
                    self._adopt_strays()
            finally:
                unseen(ops._end, lease)

        for thread in entered:
            thread.is_in_call = True
        calls.followers.append(self)
        return end_call

    def _adopt_strays(self) -> None:
        """No other call can be using the tensors that a cast has just made."""
        adoptions = adopted.adoptions_of(self._tags)
        for tag, tensors in adopted.find_strays(adoptions).items():
            move_strays(tensors, tag, adoptions)

    def stop(self) -> None:
        self._stop_following()
        if (model := self._model()) is not None:
            subclass.uninstall(model)


def _served_by(residency: torch.ScriptObject) -> list[Served]:
    return [
        follower
        for follower in followers()
        if isinstance(follower, Served) and follower.residency is residency
    ]


def serve(models: list[Any], residency: torch.ScriptObject, tags: list[str]) -> None:
    """Serves the first of `models`, and the others as its parts. `tags` are managed already."""
    for model in models:
        if (old := served_of(model)) is not None and old.residency is not residency:
            for tag in withdraw(model, old.residency):
                withdraw_all(old.residency, tag)
                ops.residency_remove(old.residency, tag)
        if (served := served_of(model)) is None:
            subclass.install(model, served := Served(model, residency, tags))
        # A part stays with its old residency while a model there needs it.
        if served.residency is residency:
            served.is_part &= model is not models[0]
            served._tags, served._is_stale = tags, True


def tags_of_others(model: Any, residency: torch.ScriptObject) -> set[str]:
    """The tags that the residency's other models need."""
    own = served_of(model)
    others = (other for other in _served_by(residency) if not other.is_part and other is not own)
    return {tag for other in others for tag in other.tags()}


def withdraw(model: Any, residency: torch.ScriptObject) -> list[str]:
    """Stops serving `model` and its parts, and returns the tags that no other model needs."""
    if (own := served_of(model)) is None or own.residency is not residency:
        return []
    own.is_part, (parts, tensors) = True, own._search()
    others = [served._search() for served in _served_by(residency) if not served.is_part]
    kept = {id(part) for their_parts, _ in others for part in their_parts}
    for part in model, *parts:
        if id(part) not in kept and (served := served_of(part)) and served.residency is residency:
            served.stop()
    needed = {tag for _, their_tensors in others for tag in tags_of(their_tensors)}
    return [tag for tag in tags_of(tensors) if tag not in needed]


def withdraw_all(residency: torch.ScriptObject, tag: str | None = None) -> None:
    """Stops serving the models that have tensors in `tag`, or all models."""
    for served in _served_by(residency):
        if tag is None or tag in served.tags():
            served.stop()


def warn_of_strays(tags: list[str]) -> None:
    cause = "a Residency cannot move tensors that may be in use; adopt the module again"
    adopted.find_strays(adopted.adoptions_of(tags), cause)
