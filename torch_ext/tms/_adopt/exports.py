"""Keeping the old memory of an adopted tensor for as long as an array may point at it.

A DLPack export leaves no mark on a tensor, and neither does `numpy()` on a tensor that `torch.load`
made. But each holds a reference, so a storage is suspected if it has one that nothing explains.
"""

import gc
import weakref
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch

from .._access.methods import storage_of
from .._base.library import ops, unseen


def all_tensors(*, young: bool = False) -> list[torch.Tensor]:
    """The tensors with storages that Python knows of. Finding all takes about 0.1 seconds."""
    values = gc.get_objects(0) + gc.get_objects(1) if young else gc.get_objects()
    tensors = (value for value in values if issubclass(type(value), torch.Tensor))
    return [tensor for tensor in tensors if storage_of(tensor) is not None]


def _holders(tensor: Any) -> int:
    """The references to a tensor in C++, of which its Python object holds one."""
    return int(tensor._use_count())


def _users(storage: int) -> int:
    """The tensors over a storage, whose Python object holds one more reference."""
    return int(torch._C._storage_Use_Count(storage)) - 1


def _by_storage(tensors: list[torch.Tensor]) -> dict[int, list[torch.Tensor]]:
    groups = defaultdict(list)
    for tensor in {id(tensor): tensor for tensor in tensors}.values():
        groups[tensor.untyped_storage()._cdata].append(tensor)
    return groups


def _has_unknown_users(tensors: list[torch.Tensor]) -> bool:
    return any(_users(storage) > len(group) for storage, group in _by_storage(tensors).items())


def _exported(storage: int, tensors: list[torch.Tensor], held: set[int]) -> list[torch.Tensor]:
    """Those of a storage's `tensors` that C++ holds for no known reason. `held` is one reason."""
    # Each view holds its base, and so does each tensor that only C++ has, if it is a view.
    spare = _users(storage) - len(tensors) + sum(tensor._is_view() for tensor in tensors)
    extra = {tensor: _holders(tensor) - 1 - (id(tensor) in held) for tensor in tensors}
    # Autograd and DDP hold a parameter any number of times.
    extra = {
        tensor: count
        for tensor, count in extra.items()
        if count and not unseen(ops._is_in_autograd, tensor)
    }
    return (
        [tensor for tensor, count in extra.items() if count > 0]
        if sum(extra.values()) > spare
        else []
    )


def _under_numpy(tensors: list[torch.Tensor], given: set[int]) -> list[torch.Tensor]:
    """`numpy()` makes an alias that only its array holds, and the collector does not see arrays."""
    aliases = [
        tensor
        for tensor in tensors
        if tensor.is_cpu and id(tensor) not in given and not tensor.untyped_storage().resizable()
    ]
    ours = {id(aliases), id(tensors)}
    holders = (
        [value for value in gc.get_referrers(*aliases) if id(value) not in ours] if aliases else []
    )
    held = {id(value) for holder in holders for value in gc.get_referents(holder)}
    return [alias for alias in aliases if id(alias) not in held and _holders(alias) == 1]


@dataclass(eq=False)
class Export:
    """The old memory of one storage, which is kept while any of its suspects is."""

    storage: int
    memory: torch.ScriptObject
    suspects: list[tuple[weakref.ref[torch.Tensor], int]]
    """Each tensor that may be exported, and its use count while it is."""

    def is_over(self) -> bool:
        tensors = ((reference(), count) for reference, count in self.suspects)
        return all(tensor is None or _holders(tensor) < count for tensor, count in tensors)


_exports: set[Export] = set()


def find(tensors: list[torch.Tensor], held: set[int]) -> list[Export]:
    """The exports among `tensors`. `held` has the ids of those with one known holder in C++."""
    with torch._C.DisableTorchFunction():
        own = [tensor for tensor in tensors if torch._C._has_storage(tensor)]
        groups = _by_storage(own)
        given = {id(tensor) for tensor in tensors}
        others: list[torch.Tensor] = []
        # The other tensors over a new storage are usually new too.
        for young in True, False:
            if _has_unknown_users([*own, *others]):
                others = [
                    tensor
                    for tensor in all_tensors(young=young)
                    if tensor.untyped_storage()._cdata in groups
                ]
        suspects = _under_numpy(others, given)
        for storage, group in _by_storage([*own, *others]).items():
            suspects += _exported(storage, group, held)
        return [
            Export(
                storage,
                ops._old_memory(),
                [(weakref.ref(tensor, lambda _: release()), _holders(tensor)) for tensor in group],
            )
            for storage, group in _by_storage(suspects).items()
        ]


def keep(exports: list[Export]) -> None:
    _exports.update(exports)


def release() -> None:
    """Frees the old memory that no array can point at any more."""
    _exports.difference_update([export for export in list(_exports) if export.is_over()])
