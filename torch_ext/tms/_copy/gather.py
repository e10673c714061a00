"""Completing whole tensors of which each rank has written its own piece.

The pieces cross in the target's dtype, through one buffer of bounded size.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from .._regions.regions import outside
from .shards import Cut, own_piece
from .state import view_of

_BUFFER_BYTES = 64 << 20
_ALIGNMENT = 16

_Pieces = Sequence[torch.Tensor]
"""A view of a whole tensor for each rank of a group. The first is the largest."""


@dataclass(frozen=True)
class Whole:
    tensor: torch.Tensor
    cuts: list[Cut]
    device_type: str
    """That of the mesh, on which its groups communicate."""


class Gather:
    """It takes its memory when it is made, so that nothing fails once the ranks have begun."""

    def __init__(self, wholes: dict[str, Whole]) -> None:
        names = {view_of(whole.tensor): name for name, whole in sorted(wholes.items())}
        self._wholes = {name: wholes[name] for name in names.values()}
        devices = {whole.device_type for whole in wholes.values()}
        self._buffers = {device: _new_buffer(device) for device in devices}

    def __str__(self) -> str:
        """It differs between ranks whose collectives would not match."""
        layout = [
            (name, whole.tensor.shape, whole.tensor.dtype, [cut.dim for cut in whole.cuts])
            for name, whole in self._wholes.items()
        ]
        digest = hashlib.sha256(repr(layout).encode()).hexdigest()[:8]
        return f"into {len(layout)} tensors whose names, shapes and dtypes hash to {digest}"

    def run(self) -> None:
        """Undoes the cuts, from each tensor's last to its first."""
        rounds = defaultdict(list)
        for whole in self._wholes.values():
            for depth, cut in enumerate(whole.cuts):
                pieces = cut.pieces(own_piece(whole.tensor, whole.cuts[:depth]))
                rounds[depth, cut.group, whole.device_type].append(pieces)
        for depth, group, device in sorted(rounds, key=lambda key: -key[0]):
            with outside():
                _exchange(rounds[depth, group, device], group, self._buffers[device])


def _new_buffer(device: str) -> torch.Tensor:
    """The threads of a back end could not write to an inference tensor."""
    with outside(), torch.inference_mode(False):
        return torch.empty(_BUFFER_BYTES, dtype=torch.uint8, device=device)


def _exchange(tensors: Iterable[_Pieces], group: "dist.ProcessGroup", buffer: torch.Tensor) -> None:
    """The buffer has a row for what this rank sends, and one for what it gets from each rank."""
    size, rank = group.size(), group.rank()
    longest_row = len(buffer) // (size + 1) // _ALIGNMENT * _ALIGNMENT
    for batch, row in _batches(tensors, longest_row):
        sent, received = buffer[:row], buffer[row : row * (size + 1)]
        for start, pieces in batch:
            _slot(sent, start, pieces[rank]).copy_(pieces[rank])
        dist.all_gather_into_tensor(received, sent, group)
        for start, pieces in batch:
            with torch.inference_mode(pieces[0].is_inference()):
                for sender, piece in enumerate(pieces):
                    if sender != rank:
                        piece.copy_(_slot(received, sender * row + start, piece))


def _slot(buffer: torch.Tensor, start: int, piece: torch.Tensor) -> torch.Tensor:
    return buffer[start : start + piece.nbytes].view(piece.dtype).view(piece.shape)


def _batches(
    tensors: Iterable[_Pieces], longest_row: int
) -> Iterator[tuple[list[tuple[int, _Pieces]], int]]:
    """Fills rows with pieces. Yields the pieces of each with their starts, and the row's length."""
    batch: list[tuple[int, _Pieces]] = []
    row = 0
    for pieces in (part for tensor in tensors for part in _within(longest_row, tensor)):
        if row + pieces[0].nbytes > longest_row:
            yield batch, row
            batch, row = [], 0
        batch.append((row, pieces))
        row += -(-pieces[0].nbytes // _ALIGNMENT) * _ALIGNMENT
    if row:
        yield batch, row


def _within(nbytes: int, pieces: _Pieces) -> Iterator[_Pieces]:
    """Halves the pieces of all ranks alike, until none is larger than `nbytes`."""
    if pieces[0].nbytes <= nbytes:
        yield pieces
        return
    dim, length = next((dim, length) for dim, length in enumerate(pieces[0].shape) if length > 1)
    for half in zip(*(piece.tensor_split([length // 2], dim) for piece in pieces), strict=True):
        yield from _within(nbytes, half)
