"""Hearing of changes to a model, after which it may lie in other tags."""

import threading
import weakref
from typing import Any

import torch

from .._base.library import ops, unseen
from .._base.patches import on_registration
from .._base.tensors import Search, unwrapped


class Follower:
    """Follows a module or a pipeline, without keeping it alive."""

    def __init__(self, model: Any) -> None:
        self._model = weakref.ref(model)
        self._contents: set[int] = set()
        """The ids of the model's parts and tensors at the last search."""
        _registrations.use(user := object())
        self._stop_listening = weakref.finalize(self, _registrations.release, user)
        _followers[id(self)] = self

    def _search(self) -> tuple[list[torch.nn.Module], list[torch.Tensor]]:
        """The parts and the plain tensors that the model has now."""
        model, parts = self._model(), list[torch.nn.Module]()
        found = unwrapped(Search(on_module=parts.append)(() if model is None else model))
        tensors = [tensor for _, tensor in found if not tensor.is_meta]
        self._contents = {*map(id, parts), *map(id, tensors)}
        return parts, tensors

    def _stop_following(self) -> None:
        _followers.pop(id(self), None)
        self._stop_listening()

    def _will_change(self) -> None:
        """One of the model's parts is about to be given a part or a tensor."""
        raise NotImplementedError

    def _have_moved(self, ids: set[int]) -> None:
        """The tensors with these ids, which need not be the model's, have new addresses."""
        raise NotImplementedError


_followers: weakref.WeakValueDictionary[int, Follower] = weakref.WeakValueDictionary()


def followers() -> list[Follower]:
    # Iterating over the dictionary would fail if another thread added to it.
    found = (reference() for reference in _followers.valuerefs())
    return [follower for follower in found if follower is not None]


class _Calls(threading.local):
    """The served models whose calls are under way on this thread."""

    def __init__(self) -> None:
        self.followers: list[Follower] = []

    def include(self, part: torch.nn.Module) -> bool:
        return any(id(part) in follower._contents for follower in self.followers)


calls = _Calls()


def tags_of(tensors: list[torch.Tensor]) -> list[str]:
    """In the order of their first tensors."""
    tags = unseen(lambda: dict.fromkeys(map(ops.tag_of, tensors)))
    return [tag for tag in tags if tag is not None]


@on_registration
def _registrations(module: torch.nn.Module, name: str, value: object) -> None:
    for follower in followers():
        if id(module) in follower._contents:
            follower._will_change()
