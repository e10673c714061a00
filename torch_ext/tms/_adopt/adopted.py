"""Following adopted modules, whose tensors may be replaced after the call.

A cast, cuDNN's flattening of an RNN or a backward pass gives a module tensors that are in no tag.
These *strays* join the module's tag at its next pause.
"""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import itemgetter, methodcaller
from typing import Any

import torch

from .._base.fsdp import shards_behind
from .._base.library import ops, unseen
from .._base.logs import warn
from .._base.table import size_text
from .._base.tensors import plain_tensors
from .._copy.other_state import has_other_state, held_tensors

_Lists = defaultdict[str, list[torch.Tensor]]

_PLAIN = {torch.nn.Parameter, torch.Tensor}
_WITHOUT_MEMORY = torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer
_IN_A_GRAPH = (
    "a CUDA graph that was captured since may depend on their addresses; "
    "adopt the module again before a capture"
)


@dataclass(eq=False)
class Adoption:
    tag: str
    root: weakref.ref[torch.nn.Module]
    parts: list[weakref.ref[torch.nn.Module]]
    """They are followed in their turn if they outlive the root, as under a wrapper they do."""
    captures: int
    """How many graphs had been captured when the module last had no strays."""
    has_other_state: bool
    has_warned: bool = False


_by_tag: dict[str, dict[int, Adoption]] = {}
"""The adoptions of each tag, by the ids of their roots."""

_tags: dict[int, str] = {}
"""The tag of each root, by its id."""


def follow(parts: list[torch.nn.Module], tag: str, captures: int | None = None) -> None:
    """`parts` has each module that was adopted into `tag`, ahead of its own parts."""
    inner = {id(child) for part in parts for child in part._modules.values()}
    for part in parts:
        if old := _by_tag.get(_tags.pop(id(part), ""), {}).pop(id(part), None):
            _hand_down(old)
    for root in (part for part in parts if part is parts[0] or id(part) not in inner):
        own = own_parts(root)
        first, *others = map(weakref.ref, own)
        since = ops._captures() if captures is None else captures
        adoption = Adoption(tag, first, others, since, any(map(has_other_state, own)))
        _by_tag.setdefault(tag, {})[id(root)] = adoption
        _tags[id(root)] = tag


def _hand_down(adoption: Adoption) -> None:
    if adoption.root() is None:
        parts = (part() for part in adoption.parts)
        heirs = [part for part in parts if part is not None and id(part) not in _tags]
        follow(heirs, adoption.tag, adoption.captures)


def forget(tag: str) -> None:
    for root in _by_tag.pop(tag, ()):
        del _tags[root]


def adoptions_of(tags: Iterable[str] | None) -> list[Adoption]:
    """The adoptions of `tags`, or of all tags."""
    found: list[Adoption] = []
    for own in list(_by_tag.values()) if tags is None else (_by_tag.get(tag, {}) for tag in tags):
        for root in [root for root, adoption in list(own.items()) if adoption.root() is None]:
            _tags.pop(root, None)
            if dead := own.pop(root, None):
                _hand_down(dead)
        found += own.values()
    return found


def modules_of(adoptions: list[Adoption]) -> Iterator[torch.nn.Module]:
    roots = (adoption.root() for adoption in adoptions)
    return (part for root in roots if root is not None for part in root.modules())


def _values(attributes: list[dict[str, Any]], name: str) -> Iterator[Any]:
    tables = filter(None, map(itemgetter(name), attributes))
    return itertools.chain.from_iterable(map(methodcaller("values"), tables))


def _levels(root: torch.nn.Module, roots: Iterable[int]) -> Iterator[list[torch.nn.Module]]:
    """The parts of `root` by depth, down to any other `roots`. Each pause makes this walk."""
    level, seen = [root], {id(None), id(root), *roots}
    while level:
        yield level
        children = list(_values(list(map(vars, level)), "_modules"))
        ids = list(map(id, children))
        is_all_new = seen.isdisjoint(ids)
        level = children if is_all_new else [part for part in children if id(part) not in seen]
        seen.update(ids)


def own_parts(root: torch.nn.Module | None) -> list[torch.nn.Module]:
    """`root`, unless it has gone, and its parts that have not been adopted by themselves."""
    return [] if root is None else list(itertools.chain.from_iterable(_levels(root, _tags)))


def _strays_of(adoption: Adoption) -> list[tuple[torch.Tensor, str]]:
    """Each stray, with what keeps it from moving."""
    parts = own_parts(adoption.root())
    attributes = list(map(vars, parts))
    found = [*_values(attributes, "_parameters"), *_values(attributes, "_buffers")]
    found = [tensor for tensor in found if tensor is not None]
    found += shards_behind(found)
    if adoption.has_other_state or not set(map(type, found)) <= _PLAIN:
        others = (tensor for tensor in found if type(tensor) not in _PLAIN)
        wrapped = [tensor for tensor in others if not isinstance(tensor, _WITHOUT_MEMORY)]
        wrapped += [tensor for part in parts for _, tensor in held_tensors("", part)]
        wrapped += [tensor.grad for tensor in wrapped if tensor.is_leaf and tensor.grad is not None]
        found = [tensor for tensor in found if type(tensor) in _PLAIN] + plain_tensors(wrapped)
    return unseen(ops._find_strays, found)  # type: ignore[no-any-return]


def find_strays(adoptions: list[Adoption], obstacle: str = "") -> dict[str, list[torch.Tensor]]:
    """By tag, the strays that can move, which none can if there is an `obstacle`.

    It warns of the others, once for each module.
    """
    movable, captures = _Lists(list), unseen(ops._captures)
    for adoption in adoptions:
        stuck, in_a_graph = _Lists(list), _IN_A_GRAPH * (captures != adoption.captures)
        for tensor, own in _strays_of(adoption):
            cause = own or obstacle or in_a_graph * tensor.is_cuda
            (stuck[cause] if cause else movable[adoption.tag]).append(tensor)
        if not stuck:
            adoption.captures, adoption.has_warned = captures, False
        elif not adoption.has_warned:
            adoption.has_warned = True
            for cause, tensors in stuck.items():
                warn_of_unfreed(adoption.tag, tensors, cause)
    return movable


def warn_of_unfreed(tag: str, tensors: list[torch.Tensor], cause: str) -> None:
    size = size_text(
        sum(tensor.nbytes for tensor in {id(tensor): tensor for tensor in tensors}.values())
    )
    warn(f'pausing tag "{tag}" does not free {size} that its module now holds: {cause}')
