"""Which piece of a whole tensor each rank of a DTensor has."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .._base.tensors import parts_of

Box = tuple[range, ...]
"""The indices along each dimension that a piece of a whole tensor has."""


class Shard(NamedTuple):
    box: Box
    tensor: torch.Tensor

    def within(self, box: Box) -> "Shard":
        """The part of this shard that lies in `box`, which may be empty."""
        common = tuple(
            range(start := max(own.start, other.start), max(start, min(own.stop, other.stop)))
            for own, other in zip(self.box, box, strict=True)
        )
        slices = (
            slice(part.start - own.start, part.stop - own.start)
            for part, own in zip(common, self.box, strict=True)
        )
        return Shard(common, self.tensor[tuple(slices)])


@dataclass(frozen=True)
class Cut:
    """A tensor's division along `dim`, among the ranks of one dimension of a mesh."""

    group: "dist.ProcessGroup"
    dim: int

    def pieces(self, tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """A view for each rank. The last ones may be shorter, or empty."""
        ranks = self.group.size()
        length = math.ceil(tensor.shape[self.dim] / ranks)
        return tensor.tensor_split([length * rank for rank in range(1, ranks)], self.dim)


def cuts_of(name: str, dtensor: Any) -> list[Cut]:
    """The cuts that lead from the whole tensor to this rank's shard, in their order."""
    mesh, local = dtensor.device_mesh, dtensor._local_tensor

    def refusal(cause: str) -> ValueError:
        return ValueError(f'tms: nothing was copied, because the DTensor "{name}" {cause}')

    if mesh.get_coordinate() is None:
        raise refusal("is on a mesh that does not have this rank")
    if parts_of(local):
        raise refusal(f"is made of a {type(local).__name__}, and the other side is plain")
    cuts: list[Cut] = []
    for axis, placement in reversed(list(enumerate(dtensor.placements))):
        if mesh.size(axis) == 1 or placement.is_replicate():
            continue
        if not hasattr(placement, "dim"):
            raise refusal(f"has the placement {placement!r}; redistribute it first")
        cut = Cut(mesh.get_group(axis), placement.dim % dtensor.dim())
        stride = getattr(placement, "split_factor", 1)
        if stride == 1:
            cuts.insert(0, cut)
        # FSDP2 marks with a stride that it cuts what tensor parallelism has cut already.
        elif stride == math.prod(other.group.size() for other in cuts if other.dim == cut.dim):
            cuts.append(cut)
        else:
            raise refusal(f"has the placement {placement!r}; redistribute it first")
    return cuts


def box_of(shape: Sequence[int], cuts: list[Cut]) -> Box:
    """Where `own_piece` lies in the whole tensor."""
    box = [range(length) for length in shape]
    for cut in cuts:
        length = math.ceil(len(box[cut.dim]) / cut.group.size())
        box[cut.dim] = box[cut.dim][length * cut.group.rank() :][:length]
    return tuple(box)


def own_piece(whole: torch.Tensor, cuts: list[Cut]) -> torch.Tensor:
    for cut in cuts:
        whole = cut.pieces(whole)[cut.group.rank()]
    return whole
