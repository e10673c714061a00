"""Running a module in less memory than its weights take."""

import weakref
from contextlib import ExitStack
from typing import Any, Literal

import torch

from .._access.replay import check_replays
from .._base.arguments import Device, device_of, size, tag_name
from .._base.library import ops
from .._base.logs import logged
from .._base.patches import Patch
from .._base.tensors import Search, Tensors, parts_of, plain_tensors
from .._overlap.overlap import tensors_have_moved
from .eager import break_graphs_at_weights, keep_eager, stop_keeping_eager
from .raw_reads import is_offloaded, support_raw_reads


@Patch
def _patches(undo: ExitStack) -> None:
    support_raw_reads(undo)
    break_graphs_at_weights(undo)


def _patch_for(weight: torch.Tensor) -> weakref.finalize:  # type: ignore[type-arg]
    """Keeps the patches until the weight's storage dies, or until the result is called."""
    _patches.use(user := object())
    return weakref.finalize(weight.untyped_storage(), _patches.release, user)


class Offload:
    """What `offload` returns. The offload lasts until you call `remove` or delete the module."""

    def __init__(
        self,
        handle: torch.ScriptObject,
        modules: list[torch.nn.Module],
        weights: list[torch.Tensor],
    ) -> None:
        self._finalizers = [_patch_for(weight) for weight in weights]
        self._handle, self._modules = handle, weakref.WeakSet(modules)
        self._hooks = [
            root._register_load_state_dict_pre_hook(_refuse_to_load, True) for root in modules[:1]
        ]

    @property
    def tag(self) -> str:
        """The tag for `pause`, `swap` and `Residency`. A pause copies nothing.

        Its live bytes are the memory on the device. A `Residency` never moves its backup to disk.
        """
        return str(ops.offload_tag(self._handle))

    def stats(self) -> dict[str, int]:
        """How the weights are split, and what loading them has taken.

        - `budget_bytes`, `device_bytes`: the budget, and the part of it that is in use.
        - `resident_bytes`, `packed_bytes`, `streamed_bytes`: the weights in each place, at their
          full size.
        - `ordinary_bytes`: the memory for the tensors that stay writable.
        - `ring_bytes`, `staging_bytes`: the memory that weights pass through.
        - `loads`, `misses`: the times that a weight was brought into the ring, and those among them
          that were not foreseen.
        - `bytes_copied`: the bytes that have come from the backup.
        """
        return dict(ops.offload_stats(self._handle))

    @logged
    def resize(self, budget_bytes: float) -> None:
        """Change the budget between two steps. If it raises, the old budget holds."""
        ops.offload_resize(self._handle, size(budget_bytes))

    @logged
    def remove(self) -> None:
        """Make the module whole again, on the offload's device, in its tag and at new addresses.

        Raises:
            torch.OutOfMemoryError: The module does not fit. It stays offloaded.
        """
        ops.offload_remove(self._handle)
        while self._finalizers:
            self._finalizers.pop()()
        modules = list(self._modules)
        self._modules.clear()
        stop_keeping_eager(modules)
        while self._hooks:
            self._hooks.pop().remove()
        tensors_have_moved(
            plain_tensors(weight for part in modules for weight in part.parameters(False))
        )


@logged
def offload(
    module: Tensors,
    budget_bytes: float,
    *,
    tag: str | None = None,
    device: Device = None,
    backup: Literal["auto", "host", "disk"] | None = "auto",
) -> Offload:
    """Run a module or a pipeline in `budget_bytes` of `device`, with the same results as before.

    The tensors may be on any device, and may be paused. The weights become read-only, whatever the
    budget, and `load_state_dict` and `copy_state` raise before they write anything. These stay
    resident and writable: tensors under 128 KiB, gradients, floating-point buffers and attributes,
    and the trainable parameters if most of the model is frozen.

    While a CUDA graph of the model exists, `resize` and `remove` raise, and ops outside the graph
    load each weight only when they need it. Replays must not run beside each other or beside other
    ops on the model, because they share the ring. Weights that stream from disk cannot be captured.

    Args:
        budget_bytes: It covers the weights, the ring and all staging, also during this call, but
            not activations or the few MiB that the driver takes for streams. It is at least 2 MiB
            on the CPU and 12 MiB on a GPU. It must hold the writable tensors and all the weights
            that one op takes, which shows only when that op runs: `nn.LSTM` takes all its layers,
            and `parameters_to_vector` everything.
        tag: By default the tag that the weights are in, or else a new one. A tag holds one offload.
        device: By default the module's GPU, or else the current GPU if there is one, or else the
            CPU. The module moves there, and need not fit.
        backup: Where the weights stream from. By default that is host RAM for a GPU. It is the disk
            for the CPU, if the tag's backups go there, or if the host has too little RAM.

    Raises:
        ValueError: The budget is too small. The message gives the least that would do.
    """
    modules: list[torch.nn.Module] = []
    found = list(Search(attributes=True, gradients=True, on_module=modules.append)(module))
    for name, tensor in found:
        if tensor.is_meta:
            raise ValueError(f'tms: cannot offload "{name}", which is on the meta device')
    tensors = [tensor for _, tensor in found]
    target = device_of(device)
    _require_wrappers_on(target, found)
    writable = _writable(modules, tensors)
    handle = ops.offload(
        plain_tensors(tensor for tensor in tensors if id(tensor) not in writable),
        size(budget_bytes),
        plain_tensors(tensor for tensor in tensors if id(tensor) in writable),
        None if tag is None else tag_name(tag),
        target,
        None if backup is None else str(backup),
    )
    plain = plain_tensors(tensors)
    result = Offload(handle, modules, list(filter(is_offloaded, plain)))
    tensors_have_moved(plain)
    keep_eager(modules)
    check_replays(result.tag, plain[0].device)
    return result


def _writable(modules: list[torch.nn.Module], tensors: list[torch.Tensor]) -> set[int]:
    """The ids of the tensors that are likely to be written.

    These are gradients, the trainable parameters beside frozen ones, and floating-point state such
    as a KV cache. Quantized layers keep their weights in buffers of other dtypes.
    """
    parameters = [tensor for tensor in tensors if isinstance(tensor, torch.nn.Parameter)]
    frozen = sum(weight.numel() for weight in parameters if not weight.requires_grad)
    trainable = [weight for weight in parameters if weight.requires_grad]
    is_tuned = frozen > sum(weight.numel() for weight in trainable)
    weights = {_storage_id(weight) for weight in plain_tensors(parameters)}
    others = (
        tensor for tensor in tensors if modules and not isinstance(tensor, torch.nn.Parameter)
    )
    state = (
        tensor
        for tensor in others
        if tensor.is_floating_point() and tensor.itemsize > 1 and _storage_id(tensor) not in weights
    )
    return {*map(id, state), *map(id, trainable if is_tuned else ())}


def _storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else 0


def _require_wrappers_on(
    device: torch.device | None, found: list[tuple[str, torch.Tensor]]
) -> None:
    """A wrapper subclass keeps its own note of its device, which would not follow its parts."""
    kind = ops._one_device(device).type
    for name, tensor in found:
        if tensor.device.type != kind and parts_of(tensor):
            raise ValueError(
                f'tms: "{name}" is a {type(tensor).__name__} on {tensor.device}, and offload '
                f"cannot move such a wrapper. Move it to {kind} first, or pass its own device."
            )


def _refuse_to_load(
    module: torch.nn.Module, state: dict[str, Any], prefix: str, options: dict[str, Any], *_: Any
) -> None:
    """Without this hook, `load_state_dict` would write the small tensors before it raised."""
    if options.get("assign_to_params_buffers"):
        return
    for name, tensor in Search()(module, prefix.removesuffix(".")):
        if name in state and any(map(is_offloaded, plain_tensors(tensor))):
            raise RuntimeError(
                f'tms: nothing was loaded, because "{name}" is offloaded and so is read-only; '
                "remove the offload first"
            )
