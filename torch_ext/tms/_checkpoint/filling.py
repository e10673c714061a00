"""Giving a checkpoint's tensors to a module, all or none."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from .._adopt import adopted
from .._base.fsdp import is_dtensor
from .._base.library import ops
from .._base.tensors import parts_of
from .._copy.copy import copy_state
from .._offload.raw_reads import is_offloaded
from .._overlap.overlap import tensors_have_moved
from .._regions.regions import outside, region
from .interrupts import raise_if, wait_or_cancel
from .matching import Matching, Target, targets_of
from .moving import Others

_BATCH_BYTES = 256 << 20
"""How much is copied between two checks for Ctrl-C."""


class Filling:
    """`match` and `overwrite` may fail, and then change nothing. `apply` does the rest."""

    def __init__(self, module: torch.nn.Module, tag: str, *, strict: bool, paused: bool) -> None:
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"tms: `into` takes a module, not {type(module).__name__}")
        self._module, self._tag, self._is_strict, self._is_paused = module, tag, strict, paused
        self._targets = targets_of(module)
        if any(is_offloaded(target.tensor) for target in self._targets):
            raise ValueError(
                "tms: cannot load into an offloaded module. Load into a new one, and offload that"
            )
        if any(is_dtensor(target.tensor) for target in self._targets):
            raise ValueError(
                "tms: cannot load into a sharded module. Load with paused=True and no `into`, and "
                "copy_state the result into the module"
            )
        saved = [target.tensor for target in self._targets if target.is_saved]
        candidates = [
            *filter(self._is_in_tag, saved),
            *(tensor for tensor in saved if tensor.is_cuda),
        ]
        self.device = candidates[0].device if candidates else None
        self._new: dict[Target, torch.Tensor] = {}
        """The new data of each target, which is in the tag."""

    def _is_in_tag(self, tensor: torch.Tensor) -> bool:
        return not tensor.is_meta and not parts_of(tensor) and ops.tag_of(tensor) == self._tag

    def match(
        self,
        tensors: dict[str, torch.Tensor],
        device: torch.device,
        is_interrupted: threading.Event,
    ) -> None:
        """Takes from `tensors` what the module needs, and frees the rest."""
        for target in self._targets:
            target.stays = self._is_in_tag(target.tensor) and target.tensor.device == device
        Matching(self._module, self._targets, tensors, self._is_strict, not self._is_paused).run()
        self._new = {
            target: tensors[target.source] for target in self._targets if target.source is not None
        }
        staying = set(_apart([target for target in self._new if target.stays]))
        for target in self._new:
            target.stays = target in staying
        tensors.clear()
        self._copy_the_rest(device, is_interrupted)

    @property
    def overwrites(self) -> bool:
        """Whether any tensor that keeps its address will have no memory when it gets its data."""
        staying = [target.tensor for target in self._new if target.stays]
        return bool(staying) and (self._is_paused or any(map(_is_away, staying)))

    def _copy_the_rest(self, device: torch.device, is_interrupted: threading.Event) -> None:
        """Copies what has another dtype, and what only the module has. Either may be paused."""
        batches: list[dict[str, tuple[torch.Tensor, torch.Tensor]]] = []
        room, overwrites = 0, self.overwrites
        with region(self._tag, device=device):
            for target in self._targets:
                source = self._new.get(target, target.tensor)
                if target.stays and (overwrites or source is target.tensor):
                    continue
                if source is target.tensor or source.dtype != target.dtype:
                    if room <= 0:
                        batches.append({})
                        room = _BATCH_BYTES
                    self._new[target] = torch.empty_like(source, dtype=target.dtype, device=device)
                    batches[-1][target.names[0]] = source, self._new[target]
                    room -= source.nbytes
        for batch in batches:
            raise_if(is_interrupted)
            sides = ({name: pair[side] for name, pair in batch.items()} for side in (0, 1))
            with _between_waits(tensor for pair in batch.values() for tensor in pair):
                copy_state(*sides)

    def overwrite(self, is_interrupted: threading.Event) -> None:
        """Gives the tensors that stay their data, in their backups if they are paused."""
        away = []
        for target in [target for target in self._new if target.stays]:
            source, tensor = self._new[target], target.tensor
            is_alike = source.dtype == tensor.dtype and tensor.is_contiguous()
            raise_if(is_interrupted)
            if not (is_alike and _is_away(tensor)):
                with outside():
                    self._new[target] = torch.empty_like(tensor, device="cpu")
                copy_state(source, self._new[target])
                if _is_away(tensor):
                    ops._move_loaded([self._new[target]], self._tag, tensor.device, Others.STORED)
            away += [target] * _is_away(tensor)
        sources = [self._new[target] for target in away]
        tensors = [target.tensor for target in away]
        pending = ops._overwrite_async(self._tag, sources, tensors, not self._is_paused)
        wait_or_cancel(pending, is_interrupted)
        torch.autograd.graph.increment_version(tensors)
        for target in away:
            del self._new[target]

    def apply(self) -> dict[str, torch.Tensor]:
        """Returns the module's tensors under the checkpoint's names."""
        staying = {target.tensor: data for target, data in self._new.items() if target.stays}
        ops.keep(list(staying))
        with _between_waits(staying):
            for tensor, data in staying.items():
                with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                    tensor.copy_(data)
        moving = {target: data for target, data in self._new.items() if not target.stays}
        old = [target.tensor for target in moving]
        for target, data in moving.items():
            target.tensor = _successor(target.tensor, data)
            for table, key in target.places:
                table[key] = target.tensor
        tensors_have_moved(old)
        self._new.clear()
        adopted.follow(list(self._module.modules()), self._tag)
        return {
            target.source: target.tensor for target in self._targets if target.source is not None
        }

    def close(self) -> None:
        """Frees the new tensors, which a traceback would otherwise keep."""
        self._new = {}


def _is_away(tensor: torch.Tensor) -> bool:
    """Whether a pause has taken the tensor's memory, which under a mapped backup it does not."""
    return tensor.numel() > 0 and bool(ops._is_sealed(tensor.untyped_storage()))


def _apart(targets: list[Target]) -> Iterator[Target]:
    """Leaves out each target that overlaps an earlier one, since each may get other values."""
    ends: dict[int, int] = {}
    for target in sorted(
        targets, key=lambda target: target.tensor.storage_offset() * target.tensor.itemsize
    ):
        tensor, storage = target.tensor, target.tensor.untyped_storage()._cdata
        start = int(tensor.storage_offset()) * tensor.itemsize
        if start >= ends.get(storage, 0):
            ends[storage] = start + tensor.nbytes
            yield target


@contextmanager
def _between_waits(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Waits for the tensors' GPUs, because the program's streams are not those of this thread."""
    gpus = {tensor.device for tensor in tensors if tensor.is_cuda}
    for gpu in gpus:
        torch.cuda.synchronize(gpu)
    yield
    for gpu in gpus:
        torch.cuda.synchronize(gpu)


def _successor(old: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """`old` with new data, so that an optimizer still knows it. A meta tensor is replaced."""
    if not old.is_meta:
        old.grad, old.data = None, data
        return old
    new = torch.Tensor._make_subclass(type(old), data, old.requires_grad)
    vars(new).update(vars(old))
    return new
