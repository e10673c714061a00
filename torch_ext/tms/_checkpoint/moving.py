"""Moving the tensors that another loader has made into a tag."""

import enum

import torch

from .._adopt.adopt import move
from .._base.library import ops
from .._base.tensors import follow_parts, plain_tensors
from .._overlap.overlap import tensors_have_moved


class Others(enum.IntEnum):
    """What becomes of a tensor that no file has, as in `load.h`."""

    STAY = 0
    COPIED = 1
    STORED = 2


def move_loaded(
    tensors: list[torch.Tensor],
    modules: list[torch.nn.Module],
    tag: str,
    device: torch.device | None,
    others: Others,
) -> None:
    """Moves those of `tensors` that are in no tag. With no device, each stays on its own."""
    plain = [tensor for tensor in plain_tensors(tensors) if ops.tag_of(tensor) is None]
    in_place = [
        tensor for tensor in plain if device is None or (tensor.is_cuda and tensor.device == device)
    ]
    if device is not None:
        staying = set(map(id, in_place))
        ops._move_loaded(
            [tensor for tensor in plain if id(tensor) not in staying], tag, device, others
        )
    if others != Others.STAY:
        move(in_place, tag, modules)
    for tensor in tensors:
        follow_parts(tensor)
    tensors_have_moved(plain)
