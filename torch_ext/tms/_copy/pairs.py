"""Turning the tensors of both sides into plain ones, which the native library copies by name."""

import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .._base.fsdp import is_dtensor
from .._base.library import ops
from .._base.tensors import Named, by_name, parts_of
from .gather import Whole
from .shards import Shard, box_of, cuts_of, own_piece


def is_gathered(source: torch.Tensor, target: torch.Tensor) -> bool:
    return is_dtensor(source) and not parts_of(target)


class Pairs:
    """Where one side is a DTensor and the other whole, the pair is this rank's piece of each."""

    def __init__(
        self,
        sources: dict[str, torch.Tensor],
        targets: dict[str, torch.Tensor],
        shards: dict[int, list[Shard]],
    ) -> None:
        self.wholes: dict[str, Whole] = {}
        """The targets that also need the pieces of other ranks."""
        sources, targets = dict(sources), dict(targets)
        for name in sorted(sources.keys() & targets.keys()):
            source, target = sources[name], targets[name]
            if id(source) in shards and (wanted := _shard_of(name, target, source.shape)):
                del sources[name], targets[name]
                for shard in shards[id(source)]:
                    box, piece = shard.within(wanted.box)
                    if piece.numel():
                        key = f"{name}[{', '.join(f'{part.start}:{part.stop}' for part in box)}]"
                        sources[key], targets[key] = piece, wanted.within(box).tensor
            elif is_gathered(source, target):
                sources[name], targets[name] = self._pieces(name, source, target, gathers=True)
            elif is_gathered(target, source):
                targets[name], sources[name] = self._pieces(name, target, source, gathers=False)
        self._sources = by_name(_described(iter(sources.items())))
        self._targets = by_name(_described(iter(targets.items())))

    def _pieces(
        self, name: str, dtensor: Any, whole: torch.Tensor, *, gathers: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if dtensor.shape != whole.shape:
            # It is listed with all else that does not match.
            return placeholder(dtensor.shape, dtensor.dtype), whole
        cuts, whole = cuts_of(name, dtensor), whole.detach()
        if cuts and gathers:
            self.wholes[name] = Whole(whole, cuts, dtensor.device_mesh.device_type)
        return dtensor._local_tensor, own_piece(whole, cuts)

    def copy(self) -> None:
        ops.copy_state(self._sources, self._targets)

    def check(self) -> None:
        """Raises what `copy` would for a mismatch, and writes nothing."""
        # A rank whose own piece is empty has to be able to write the pieces of the others.
        idle = (name for name in self.wholes if self._targets[name].numel() == 0)
        targets = {name: self.wholes[name].tensor for name in idle}
        sources = {name: placeholder(whole.shape, whole.dtype) for name, whole in targets.items()}
        ops._check_copy(self._sources | sources, self._targets | targets)


def placeholder(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A plain tensor that takes next to no memory."""
    return torch.empty((), dtype=dtype, device="cpu").expand(shape)


def _shard_of(name: str, target: Any, shape: torch.Size) -> Shard | None:
    """What this process has of `target`, if shards of a plain tensor of `shape` can fill it."""
    if target.shape != shape:
        return None
    if is_dtensor(target):
        return Shard(box_of(shape, cuts_of(name, target)), target._local_tensor.detach())
    return None if parts_of(target) else Shard(box_of(shape, []), target.detach())


def _described(tensors: Named) -> Named:
    """Unwraps wrappers, under names that match only those of a wrapper of the same kind."""
    for name, tensor in tensors:
        if parts := parts_of(tensor):
            traits = type(tensor).__name__, list(tensor.shape), *_settings_of(tensor)
            kind = " ".join(map(str, traits))
            yield from _described((f"{name} ({kind}).{key}", part) for key, part in parts.items())
        else:
            yield name, tensor


def _settings_of(tensor: torch.Tensor) -> Iterator[object]:
    """What gives a wrapper's parts their meaning, such as a scale that is a Python number."""
    yield from getattr(tensor, "placements", ())
    context = tensor.__tensor_flatten__()[1] if hasattr(tensor, "__tensor_flatten__") else None
    yield from (leaf for leaf in tree_leaves(context) if isinstance(leaf, numbers.Number))
