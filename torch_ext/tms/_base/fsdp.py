"""The shards behind the parameters that an FSDP2 module shows.

After a forward pass, FSDP2 leaves unsharded copies of the root's parameters in their places. The
shards still are the weights. Only a call that writes to them drops the copies: the next pass then
gathers them again, and would hang if one rank alone had dropped its copies to look at its model.
"""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .._access.methods import storage_id


def is_dtensor(tensor: torch.Tensor) -> bool:
    package = sys.modules.get("torch.distributed.tensor")
    return isinstance(tensor, getattr(package, "DTensor", ()))


def _groups_with_copies() -> Iterator[Any]:
    """Of the whole process, because a part's parameters may belong to a module above it."""
    registry = sys.modules.get("torch.distributed._composable_state")
    states = getattr(registry, "_module_state_mapping", None)
    for reference in states.keyrefs() if states else ():
        if hasattr(type(module := reference()), "_get_fsdp_state"):
            state = module._get_fsdp_state()
            # Older versions of torch have at most one group for a module.
            has_several = hasattr(state, "_fsdp_param_groups")
            for group in state._fsdp_param_groups if has_several else [state._fsdp_param_group]:
                if group and (not group.is_sharded or group._all_gather_result is not None):
                    yield group


def copies_and_shards() -> list[tuple[torch.Tensor, torch.Tensor]]:
    return [
        (copy, parameter.sharded_param)
        for group in _groups_with_copies()
        for parameter in group.fsdp_params
        for name in ("_unsharded_param", "_sharded_post_forward_param")
        if (copy := getattr(parameter, name, None)) is not None
    ]


def hidden_shards() -> dict[int, torch.Tensor]:
    """Each shard that a copy has replaced in its module, by the id of that copy."""
    return {id(copy): shard for copy, shard in copies_and_shards()}


def shards_behind(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The shards of those `tensors` that are copies."""
    shards = hidden_shards()
    return [shards[key] for key in map(id, tensors) if key in shards] if shards else []


def with_shards(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Replaces each copy with its shard, since `named_parameters` gives what a module shows."""
    if not (shards := hidden_shards()):
        return tensors
    return {name: shards.get(id(tensor), tensor) for name, tensor in tensors.items()}


def drop_stale_copies(written: Iterable[torch.Tensor]) -> None:
    """Reshards the modules whose shards are among the `written` tensors, as a load does."""
    groups = list(_groups_with_copies())
    storages = set(map(_local_storage_id, filter(is_dtensor, written))) if groups else set()
    for group in groups:
        if any(
            _local_storage_id(parameter.sharded_param) in storages
            for parameter in group.fsdp_params
        ):
            group.wait_for_unshard()  # A prefetch that no pass has taken yet is stale too.
            group._to_sharded()


def _local_storage_id(shard: Any) -> int:
    """A state dict has other tensors over the same storages."""
    return storage_id(shard._local_tensor)
