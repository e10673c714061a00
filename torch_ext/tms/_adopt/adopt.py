"""Changing what a pause does to tensors that exist already."""

import torch

from .._access.replay import check_replays
from .._base.arguments import AUTO, Backup, backup_name, retain_choice, tag_name
from .._base.fsdp import copies_and_shards, shards_behind
from .._base.library import ops
from .._base.logs import logged, warn
from .._base.tensors import Named, Search, Tensors, plain_tensors, unwrapped
from .._copy.other_state import entries_of, held_tensors
from .._overlap.overlap import tensors_have_moved
from . import adopted, exports


@logged
def adopt(
    module_or_tensors: Tensors, tag: str, *, backup: Backup = AUTO, retain: bool | None = None
) -> None:
    """Move tensors that exist already into `tag`, with a module's gradients.

    Their addresses change, this once, so adopt before you capture CUDA graphs. Views and tied
    weights stay tied, and a storage stays in its tag when it is resized.

    What a module gets later, as from a cast, a LoRA or a backward pass, joins the tag at its next
    `pause` or `swap` from Python, and is never discarded. tms warns of what it cannot move: tensors
    in shared memory, and GPU tensors if a CUDA graph has been captured since. A `Residency` moves
    what a cast of a served model makes. Other threads may be using anything else that is new, so it
    warns of that. Adopt the module again then, and also an optimizer that has new state.

    A NumPy or DLPack array that shares a tensor's memory keeps the old memory and its contents,
    until the array is freed or the tag is paused. A tensor on which you have called `numpy()` is
    refused, since torch marks it as fixed.

    Args:
        backup: As for `region`. Omitting it never takes a backup away: tensors that are in `tag`
            stay as they are, and the others get the tag's backup, or else keep their own.
        retain: As for `region`.
    """
    tag, modules = tag_name(tag), list[torch.nn.Module]()
    search = Search(
        gradients=True,
        on_stateless=lambda: _warn_of_stateless_optimizer(tag),
        on_module=modules.append,
        other_state=_held_or_reported,
    )
    found = _plain_with_shards(search(module_or_tensors))
    tensors = [tensor for tensor in found if not tensor.is_meta]
    move(tensors, tag, modules, backup_name(backup), retain_choice(retain))
    adopted.follow(modules, tag)
    if found and not tensors:
        warn(f'nothing joined tag "{tag}", because the tensors are on the meta device')


def move(
    tensors: list[torch.Tensor],
    tag: str,
    modules: list[torch.nn.Module],
    backup: str | None = None,
    retain: bool | None = None,
) -> None:
    """Adopts plain tensors, which may belong to `modules`."""
    exported = exports.find(tensors, _held_by_torch(modules, tensors))
    storages = [export.storage for export in exported]
    keepers = [export.memory for export in exported]
    try:
        ops._adopt(tensors, tag, backup, retain, storages, keepers)
    finally:
        exports.keep(exported)
        tensors_have_moved(tensors)
    for device in {tensor.device for tensor in tensors}:
        check_replays(tag, device)


def move_strays(tensors: list[torch.Tensor], tag: str, adoptions: list[adopted.Adoption]) -> None:
    """Moves what `adopted.find_strays` has found for `tag`, or else warns."""
    try:
        move(tensors, tag, list(adopted.modules_of(adoptions)))
    except (ValueError, torch.OutOfMemoryError) as error:
        adopted.warn_of_unfreed(tag, tensors, str(error).removeprefix("tms: "))


def _plain_with_shards(named: Named) -> list[torch.Tensor]:
    """An FSDP2 module's `parameters()` may be only copies of its weights."""
    tensors = [tensor for _, tensor in named]
    return [part for _, part in unwrapped(Search()(tensors + shards_behind(tensors)))]


def _held_or_reported(prefix: str, part: torch.nn.Module) -> Named:
    """Torch's quantized layers keep their weights in C++ objects, whose memory cannot move."""
    if any(isinstance(value, torch.ScriptObject) for value in vars(part).values()):
        for name in entries_of(part).keys() - {"dtype"}:
            warn(f'"{prefix}.{name}" is inside an object of torch\'s, so a pause does not free it')
    return held_tensors(prefix, part)


def _held_by_torch(modules: list[torch.nn.Module], tensors: list[torch.Tensor]) -> set[int]:
    """The ids of gradients and of TorchScript's tensors, each of which has one holder in C++."""
    scripted = [part for part in modules if isinstance(part, torch.jit.ScriptModule)]
    owners = [*tensors, *(tensor for module in modules for tensor in module._parameters.values())]
    gradients = [tensor.grad for tensor in owners if tensor is not None and tensor.is_leaf]
    own = (
        tensor
        for part in scripted
        for tensor in (*part._parameters.values(), *part._buffers.values())
    )
    return {*map(id, gradients), *map(id, own)}


def _warn_of_stateless_optimizer(tag: str) -> None:
    warn(
        f'an optimizer has no state yet, so nothing of it joined tag "{tag}"; '
        "adopt it after its first step"
    )


def keep(module_or_tensors: Tensors) -> None:
    """Have pauses back these up in host RAM although their tag discards."""
    found = _plain_with_shards(Search(gradients=True)(module_or_tensors))
    tensors = [tensor for tensor in found if not tensor.is_meta]
    ops.keep(tensors)
    if tensors and not any(map(ops.tag_of, tensors)):
        warn("none of the tensors is in a tag, so there is nothing to keep")


def keep_unsharded_copies() -> None:
    """A forward pass in a region that discards leaves FSDP2's copies there, for the next to use."""
    if copies := [copy for copy, _ in copies_and_shards()]:
        parts = plain_tensors(copies)
        ops.keep([part for part in parts if not ops._paused_tag(part.untyped_storage())])
