"""The handle that `share_state` gives, and the state that a reader makes of it."""

import io
import math
import pickle
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from .._base.library import ops
from .owner_check import CheckRequest, checking
from .pairs import placeholder
from .shards import Box, Shard
from .state import State


class ExportedStorage(NamedTuple):
    ticket: str
    device: int
    """The owner's index of it, or -1 for the CPU."""
    offset: int
    nbytes: int


class View(NamedTuple):
    """What a pickle has in place of a plain tensor. An empty tensor has no storage."""

    storage: int | None
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    is_conj: bool
    is_neg: bool


class Placed(NamedTuple):
    """What a pickle has in place of a DTensor of which other ranks have pieces too."""

    mesh: list[int]
    shape: tuple[int, ...]
    box: Box
    local: torch.Tensor


@dataclass
class Export:
    """One rank's state."""

    storages: list[ExportedStorage]
    names: list[str]
    tensors: bytes
    """A pickle for each name, with a `View` in place of each plain tensor."""
    rest: State
    """All that is no tensor of the state's, by value."""
    unsaved: list[str]
    weights_of: dict[str, list[str]]
    check_request: CheckRequest | None

    def packed(self) -> bytes:
        return zlib.compress(pickle.dumps(self), level=1)


@dataclass(frozen=True)
class SharedState:
    """A handle to tensors of another process, which `copy_state` takes as its source."""

    _exports: list[bytes] = field(repr=False)
    """The first is that of the rank which has made the handle."""


@contextmanager
def opened(shared: SharedState) -> Iterator[State]:
    """The owners' tags are held meanwhile. The exit raises if an owner has changed a tensor."""
    exports: list[Export] = [pickle.loads(zlib.decompress(export)) for export in shared._exports]
    storages = [storage for export in exports for storage in export.storages]
    columns = [list(column) for column in zip(*storages, strict=True)] or [[]] * 4
    requests = filter(None, (export.check_request for export in exports))
    with ExitStack() as stack:
        try:
            remote, all_bytes = ops._open_remote_storages(*columns)
        except RuntimeError:
            with checking(requests) as check:  # It names a tensor that was replaced, and so freed.
                check()
            raise
        stack.callback(ops._close_remote_storages, remote, False)
        # The owners have their first fingerprints, and search while this process prepares the copy.
        exports[0].rest.check = stack.enter_context(checking(requests))
        unclaimed = iter(all_bytes)
        ranks = []
        for export in exports:
            unpickler = _Unpickler(export.tensors, [next(unclaimed) for _ in export.storages])
            ranks.append({name: unpickler.load() for name in export.names})
        yield _joined(exports[0], ranks)
        ops._close_remote_storages(remote, True)


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, storages: list[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._storages = storages
        self._tensors: dict[View, torch.Tensor] = {}

    def persistent_load(self, view: View) -> torch.Tensor:
        if view.storage is None:
            return torch.empty(view.shape, dtype=view.dtype, device="cpu")
        if view not in self._tensors:
            elements = self._storages[view.storage]
            if excess := len(elements) % view.dtype.itemsize:
                elements = elements[:-excess]
            tensor = elements.view(view.dtype).as_strided(view.shape, view.stride, view.offset)
            torch._C._set_conj(tensor, view.is_conj)
            torch._C._set_neg(tensor, view.is_neg)
            self._tensors[view] = tensor
        return self._tensors[view]


def _joined(first: Export, ranks: list[dict[str, Any]]) -> State:
    """The first rank's state, with the shards of all."""
    state = first.rest
    wholes: dict[int, torch.Tensor] = {}
    for name, entry in ranks[0].items():
        if not isinstance(entry, Placed):
            state.tensors[name] = entry
            continue
        # Tied weights have one entry.
        if id(entry) not in wholes:
            whole = wholes[id(entry)] = placeholder(entry.shape, entry.local.dtype)
            state.shards[id(whole)] = _shards_of(name, entry, [rank.get(name) for rank in ranks])
        state.tensors[name] = wholes[id(entry)]

    def ids(names: list[str]) -> set[int]:
        return {id(state.tensors[name]) for name in names}

    state.unsaved = ids(first.unsaved)
    state.weights_of = {id(state.tensors[name]): ids(of) for name, of in first.weights_of.items()}
    return state


def _shards_of(name: str, first: Placed, entries: list[Any]) -> list[Shard]:
    by_box = {
        entry.box: Shard(entry.box, entry.local)
        for entry in reversed(entries)
        if isinstance(entry, Placed) and (entry.mesh, entry.shape) == (first.mesh, first.shape)
    }
    if sum(shard.tensor.numel() for shard in by_box.values()) != math.prod(first.shape):
        raise ValueError(f'tms: nothing was copied, because not all ranks have shared "{name}"')
    return list(by_box.values())
