"""Which tensors and modules belong to which offload, and how new ones join."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch

from .._access.methods import storage_id, storage_of
from .._adopt import exports
from .._base.library import ops, unseen
from .._base.logs import forward_log, warn
from .._base.patches import Patch
from .._base.table import size_text
from .._base.tensors import Search, Tensors, plain_tensors
from .._copy.other_state import held_tensors
from .raw_reads import is_offloaded

_owners: weakref.WeakKeyDictionary[object, "Members"] = weakref.WeakKeyDictionary()
"""By modules, pipelines and storages. A tensor with a weak reference could not be swapped."""


def owner_of(member: object) -> "Members | None":
    """The offload of a module, a pipeline or a tensor."""
    if isinstance(member, torch.Tensor):
        member = next(map(storage_of, plain_tensors(member)), None)
    return None if member is None or type(member).__hash__ is None else _owners.get(member)


class Contents:
    """The modules and tensors in `source`, with the tensors sorted by how they are likely used."""

    def __init__(self, source: Tensors, *, has_state: bool = False) -> None:
        self.modules: list[torch.nn.Module] = []
        search = Search(attributes=True, gradients=True, on_module=self.modules.append)
        self.named = list(search(source))
        tensors = [tensor for _, tensor in self.named]
        writable = _writable(tensors, has_state or bool(self.modules))
        # A quantizer's scales are read with their weights, and are as seldom written.
        known = set(map(id, tensors))
        held = (tensor for part in self.modules for _, tensor in held_tensors("", part))
        tensors += (tensor for tensor in held if id(tensor) not in known)
        self.weights = [tensor for tensor in tensors if id(tensor) not in writable]
        self.writable = [tensor for tensor in tensors if id(tensor) in writable]


def _writable(tensors: list[torch.Tensor], has_state: bool) -> set[int]:
    """The ids of the tensors that are likely to be written at every step.

    These are gradients, the trainable parameters beside frozen ones, and floating-point state such
    as a KV cache. Quantized layers keep their weights in buffers of other dtypes.
    """
    parameters = [tensor for tensor in tensors if isinstance(tensor, torch.nn.Parameter)]
    parameters = [weight for weight in parameters if not torch.nn.parameter.is_lazy(weight)]
    frozen = sum(weight.numel() for weight in parameters if not weight.requires_grad)
    trainable = [weight for weight in parameters if weight.requires_grad]
    is_tuned = frozen > sum(weight.numel() for weight in trainable)
    weights = {storage_id(weight) for weight in plain_tensors(parameters)}
    others = (
        tensor for tensor in tensors if has_state and not isinstance(tensor, torch.nn.Parameter)
    )
    state = (
        tensor
        for tensor in others
        if tensor.is_floating_point() and tensor.itemsize > 1 and storage_id(tensor) not in weights
    )
    return {*map(id, state), *map(id, trainable if is_tuned else ())}


class Members:
    """It keeps no member of its offload alive, and uses `patches` until the last weight dies."""

    def __init__(self, handle: torch.ScriptObject, device: torch.device, patches: list[Patch]):
        self.handle, self.device, self._patches = handle, device, patches
        self.tag = str(ops.offload_tag(handle))
        self._weights: dict[int, Any] = {}
        self._places: dict[int, tuple[weakref.ref[torch.nn.Module], str]] = {}
        """Each weight's module and name, by the id of its storage."""
        self._has_reported_a_move = self._has_reported_a_swap = False
        for patch in patches:
            patch.use(self)

    def follow(self, holders: Iterable[object], tensors: Iterable[torch.Tensor] = ()) -> None:
        """Takes note of modules and pipelines, and of tensors that are in the offload."""
        for holder in holders:
            _owners.setdefault(holder, self)
            if isinstance(holder, torch.nn.Module):
                for name, weight in holder._parameters.items():
                    if weight is not None and is_offloaded(weight):
                        self._places[id(weight.untyped_storage())] = weakref.ref(holder), name
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if _owners.setdefault(storage, self) is self and is_offloaded(tensor):
                key = id(storage)
                if key not in self._weights:
                    self._weights[key] = weakref.finalize(storage, self._forget, key)

    def add(self, weights: Tensors = (), writable: Tensors = (), *, are_new: bool = False) -> None:
        """Has those of the tensors join that are on the device, with a warning for any that cannot.

        `are_new` says that nothing but the caller knows of them. It raises if the budget is too
        small, and then nothing has changed.
        """
        wanted = [
            [tensor for tensor in self._on_device(weights) if not is_offloaded(tensor)],
            self._on_device(writable),
        ]
        stuck = [] if are_new else self._in_use_elsewhere([*wanted[0], *wanted[1]])
        excluded = {storage_id(tensor) for tensor, _ in stuck}
        wanted = [
            [tensor for tensor in own if storage_id(tensor) not in excluded] for own in wanted
        ]
        if any(wanted):
            stuck += unseen(ops._offload_add, self.handle, *wanted)
            excluded.update(storage_id(tensor) for tensor, _ in stuck)
            joined = (tensor for own in wanted for tensor in own)
            self.follow((), (tensor for tensor in joined if storage_id(tensor) not in excluded))
            forward_log()
        for cause in dict.fromkeys(cause for _, cause in stuck):
            size = size_text(sum(tensor.nbytes for tensor, own in stuck if own == cause))
            warn(f'{size} stay outside the budget of the offload in tag "{self.tag}": {cause}')

    def has_just(self, tensors: list[torch.Tensor]) -> bool:
        """Whether `tensors` have all the offloaded weights, and nothing from outside."""
        storages = {id(tensor.untyped_storage()) for tensor in tensors}
        return storages >= self._weights.keys() and all(owner_of(own) is self for own in tensors)

    def make_resident(self, weights: list[torch.Tensor]) -> None:
        self.add(writable=weights)
        for weight in weights:
            if finalizer := self._weights.get(id(weight.untyped_storage())):
                finalizer()
        if not self._weights:
            warn(f'the offload in tag "{self.tag}" has ended, because all its weights are trained')

    def note_replacement(self, old: torch.Tensor | None, new: torch.Tensor) -> None:
        if old is None or not is_offloaded(old):
            return
        place = self._places.pop(id(old.untyped_storage()), None)
        if place and (storage := storage_of(new)) is not None:
            self._places[id(storage)] = place
        if new.device != self.device and not self._has_reported_a_move:
            self._has_reported_a_move = True
            warn(
                f'weights that move off {self.device} leave the offload in tag "{self.tag}", and '
                "are whole. To free the device and keep the offload, pause the tag"
            )

    def end(self) -> list[torch.nn.Module]:
        """Forgets all the members, and returns the modules among them."""
        for finalizer in list(self._weights.values()):
            finalizer.detach()
        self._weights.clear()
        members = [member for member, owner in list(_owners.items()) if owner is self]
        for member in members:
            _owners.pop(member, None)
        for patch in self._patches:
            patch.release(self)
        return [member for member in members if isinstance(member, torch.nn.Module)]

    def _forget(self, key: int) -> None:
        self._weights.pop(key, None)
        if place := self._places.pop(key, None):
            self._report_swap(*place)
        if not self._weights:
            self.end()

    def _report_swap(self, holder: weakref.ref[torch.nn.Module], name: str) -> None:
        """Torch has no hook for some replacements, which show only when the old weight dies."""
        new = None if (module := holder()) is None else module._parameters.get(name)
        strangers = [
            tensor
            for tensor in self._on_device([new] if new is not None else [])
            if owner_of(tensor) is None
        ]
        if strangers and not self._has_reported_a_swap:
            self._has_reported_a_swap = True
            warn(
                f'the "{name}" of a {type(module).__name__} was replaced through `set_` or '
                f'`_parameters`, and is outside the budget of the offload in tag "{self.tag}", '
                "as are any others that are replaced so. Assign it to the module's attribute"
            )

    def _on_device(self, tensors: Tensors) -> list[torch.Tensor]:
        """Lazy, fake and sparse tensors have no memory that could join."""
        plain = plain_tensors(tensors)
        return [
            tensor
            for tensor in plain
            if not torch.nn.parameter.is_lazy(tensor)
            and (storage := storage_of(tensor)) is not None
            and storage.device == self.device
            and not (tensor.is_quantized or tensor.is_nested)
        ]

    def _in_use_elsewhere(self, tensors: list[torch.Tensor]) -> list[tuple[torch.Tensor, str]]:
        """The tensors whose addresses something else may depend on, each with the cause."""
        strangers = [tensor for tensor in tensors if owner_of(tensor) is None]
        exported = {export.storage for export in exports.find(strangers, set())}

        def cause(tensor: torch.Tensor) -> str:
            if (tag := unseen(ops.tag_of, tensor)) not in (None, self.tag):
                return f'they are in tag "{tag}"'
            if tensor.is_cuda and ops._captures():
                return (
                    "a CUDA graph may depend on their addresses; set them on the CPU, and move them"
                )
            return "an array may point at their memory" * (storage_id(tensor) in exported)

        return [(tensor, reason) for tensor in strangers if (reason := cause(tensor))]
