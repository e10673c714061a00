"""Following adopted modules, whose tensors may be replaced after the call.

A cast, cuDNN's flattening of an RNN or a backward pass gives a module tensors that are in no tag.
These *strays* join the module's tag at its next pause.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from weakref import WeakKeyDictionary, WeakSet

import torch

from ._library import ops
from ._logs import warn
from ._methods import unseen
from ._table import size_text
from ._tensors import plain_tensors

_Lists = defaultdict[str, list[torch.Tensor]]

_PLAIN = torch.nn.Parameter, torch.Tensor
_WITHOUT_MEMORY = type(None), torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer
_IN_A_GRAPH = (
    "a CUDA graph that was captured since may depend on their addresses; "
    "adopt the module again before a capture"
)


@dataclass
class _Adoption:
    tag: str
    captures: int
    """How many graphs had been captured when the module last had no strays."""
    has_warned: bool = False


_adoptions: WeakKeyDictionary[torch.nn.Module, _Adoption] = WeakKeyDictionary()
_by_tag: defaultdict[str, WeakSet[torch.nn.Module]] = defaultdict(WeakSet)


def follow(parts: list[torch.nn.Module], tag: str) -> None:
    """`parts` has each module that was adopted into `tag`, ahead of its own parts."""
    inner = {id(child) for part in parts for child in part._modules.values()}
    for index, part in enumerate(parts):
        # A module that defines `__eq__` has no hash.
        if type(part).__hash__ is None:
            continue
        if old := _adoptions.pop(part, None):
            _by_tag[old.tag].discard(part)
        if index == 0 or id(part) not in inner:
            _adoptions[part] = _Adoption(tag, ops._captures())
            _by_tag[tag].add(part)


def forget(tag: str) -> None:
    for module in _by_tag.pop(tag, ()):
        del _adoptions[module]


def modules_of(tags: Iterable[str] | None) -> list[torch.nn.Module]:
    """The adopted modules of `tags`, or of all tags."""
    return list(_adoptions) if tags is None else [it for tag in tags for it in _by_tag.get(tag, ())]


def _tensors_of(root: torch.nn.Module, roots: set[int]) -> list[torch.Tensor]:
    """Each pause makes this walk, which is quicker than `Search` and stops at other `roots`."""
    found: list[torch.Tensor | None] = []
    parts, seen = [root], {id(None), *roots}
    for part in parts:
        attributes = part.__dict__
        found += attributes["_parameters"].values()
        found += attributes["_buffers"].values()
        for child in attributes["_modules"].values():
            if id(child) not in seen:
                seen.add(id(child))
                parts.append(child)
    wrapped = [it for it in found if type(it) not in _PLAIN and not isinstance(it, _WITHOUT_MEMORY)]
    return [it for it in found if type(it) in _PLAIN] + plain_tensors(wrapped)  # type: ignore[return-value]


def find_strays(modules: list[torch.nn.Module]) -> dict[str, list[torch.Tensor]]:
    """By tag, the strays that can move. It warns of the others, once for each module."""
    movable, roots, captures = _Lists(list), set(map(id, _adoptions)), ops._captures()
    for module in modules:
        adoption, stuck = _adoptions[module], _Lists(list)
        for tensor, obstacle in unseen(ops._find_strays, _tensors_of(module, roots)):
            if tensor.is_cuda and captures != adoption.captures:
                obstacle = obstacle or _IN_A_GRAPH
            (stuck[obstacle] if obstacle else movable[adoption.tag]).append(tensor)
        if not stuck:
            adoption.captures, adoption.has_warned = captures, False
        elif not adoption.has_warned:
            adoption.has_warned = True
            for obstacle, tensors in stuck.items():
                warn_of_unfreed(adoption.tag, tensors, obstacle)
    return movable


def warn_of_unfreed(tag: str, tensors: list[torch.Tensor], cause: str) -> None:
    size = size_text(sum(it.nbytes for it in {id(it): it for it in tensors}.values()))
    warn(f'pausing tag "{tag}" does not free {size} that its module now holds: {cause}')
