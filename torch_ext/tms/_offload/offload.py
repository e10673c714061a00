"""Running a module in less memory than its weights take."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Literal

import torch

from .._access.replay import check_replays
from .._base.arguments import Device, Size, device_of, size, tag_name
from .._base.library import ops
from .._base.logs import logged
from .._base.patches import Patch
from .._base.tensors import Tensors, follow_parts, plain_tensors
from .._overlap.overlap import tensors_have_moved
from . import changes
from .compiled import eager_generation_of, support_compiling
from .members import Contents, Members, owner_of
from .raw_reads import support_raw_reads


@Patch
def _patches(undo: ExitStack) -> None:
    support_raw_reads(undo)
    support_compiling(undo)
    changes.follow_changes(undo)


class Offload:
    """What `offload` returns. The offload lasts until you call `remove` or delete the module."""

    def __init__(self, members: Members) -> None:
        self._members, self._handle = members, members.handle

    @property
    def tag(self) -> str:
        """The tag for `pause`, `swap` and `Residency`. A pause copies nothing.

        Its live bytes are the memory on the device. A `Residency` never moves its backup to disk.
        """
        return self._members.tag

    def stats(self) -> dict[str, int]:
        """How the weights are split, and what loading them has taken.

        - `budget_bytes`, `device_bytes`: the budget, and the part of it that is in use.
        - `resident_bytes`, `packed_bytes`, `streamed_bytes`: the weights in each place, at their
          full size.
        - `ordinary_bytes`: the memory for the small tensors, and for those that each step writes.
        - `ring_bytes`, `staging_bytes`: the memory that weights pass through.
        - `loads`, `misses`: the times that a weight was brought into the ring, and those among them
          that were not foreseen.
        - `cache_bytes`: the memory that keeps recently used rows of experts and embeddings.
        - `row_hits`, `row_misses`: the experts, and the 2 MiB pieces of embeddings, that ops have
          found on the device and that they have not. A long prompt loads all experts instead.
        - `bytes_copied`: the bytes that have come from the backup.
        """
        return dict(ops.offload_stats(self._handle))

    @logged
    def resize(self, budget_bytes: Size | None) -> None:
        """Change the budget between two steps. If it raises, the old budget holds."""
        ops.offload_resize(self._handle, None if budget_bytes is None else size(budget_bytes))

    @logged
    def remove(self) -> None:
        """Make the module whole again, on the offload's device, in its tag and at new addresses.

        Raises:
            torch.OutOfMemoryError: The module does not fit. It stays offloaded.
        """
        ops.offload_remove(self._handle)
        modules = self._members.end()
        tensors_have_moved(
            plain_tensors(weight for part in modules for weight in part.parameters(False))
        )


@logged
def offload(
    module: Tensors,
    budget_bytes: Size | None = None,
    *,
    tag: str | None = None,
    device: Device = None,
    backup: Literal["auto", "host", "disk"] | None = "auto",
) -> Offload:
    """Run a module or a pipeline in `budget_bytes` of `device`, with the same results as before.

    The tensors may be on any device, and may be paused. These stay resident: tensors under 128 KiB,
    gradients, floating-point buffers and attributes, and the parameters that are trained. Every
    weight can be written to or replaced, and one that the module gets later joins the offload.
    For a module that is offloaded already, this changes the budget and returns a handle.

    While a CUDA graph of the model exists, `resize`, `remove` and any change of a weight raise, and
    ops outside the graph load each weight only when they need it. Replays must not run beside each
    other or beside other ops on the model, because they share the ring. Weights that stream from
    disk cannot be captured.

    Args:
        budget_bytes: By default the offload takes the memory that is free, gives way when anything
            else in the process runs out, and takes memory back when there is room again. It cannot
            give way while a CUDA graph of the model exists.

            A budget covers the weights, the ring and all staging, also during this call, but
            not activations or the few MiB that the driver takes for streams. It is at least 2 MiB
            on the CPU and 12 MiB on a GPU. It must hold the resident tensors and all the weights
            that one op takes, which shows only when that op runs: `nn.LSTM` takes all its layers,
            and `parameters_to_vector` everything. A write takes another 2 or 12 MiB beside them.
        tag: By default the tag that the weights are in, or else a new one. A tag holds one offload.
        device: By default the module's GPU, or else the current GPU if there is one, or else the
            CPU. The module moves there, and need not fit.
        backup: Where the weights stream from. By default that is host RAM for a GPU. It is the disk
            for the CPU, if the tag's backups go there, or if the host has too little RAM.

    Raises:
        ValueError: The budget is too small. The message gives the least that would do.
    """
    contents = Contents(module)
    for name, tensor in contents.named:
        if tensor.is_meta:
            raise ValueError(f'tms: cannot offload "{name}", which is on the meta device')
    weights, writable = plain_tensors(contents.weights), plain_tensors(contents.writable)
    owner = owner_of(module) if tag is None and backup == "auto" else None
    places = (None, owner.device, torch.device(owner.device.type)) if owner else ()
    if owner and device_of(device) in places and owner.has_just(weights):
        (existing := Offload(owner)).resize(budget_bytes)
        return existing
    handle = ops.offload(
        weights,
        None if budget_bytes is None else size(budget_bytes),
        writable,
        None if tag is None else tag_name(tag),
        device_of(device),
        None if backup is None else str(backup),
    )
    for tensor in contents.weights + contents.writable:
        follow_parts(tensor)
    pipelines = [] if isinstance(module, torch.nn.Module | torch.Tensor | Iterable) else [module]
    kinds = set(map(type, contents.modules))
    patches = [_patches, changes.registrations, *map(changes.components_of, map(type, pipelines))]
    patches += [eager_generation_of(kind) for kind in kinds if hasattr(kind, "get_compiled_call")]
    members = Members(handle, weights[0].device, patches)
    members.follow([*contents.modules, *pipelines], weights + writable)
    tensors_have_moved(weights + writable)
    check_replays(members.tag, members.device)
    return Offload(members)
