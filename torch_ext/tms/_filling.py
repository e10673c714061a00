"""Giving a checkpoint's tensors to a module, all or none."""

import re
from collections.abc import Iterator

import torch

from ._library import ops
from ._overlap import tensors_have_moved
from ._regions import region
from ._tensors import Search, parts_of

_MOST_PROBLEMS_LISTED = 100


def _state(module: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module, str, torch.Tensor]]:
    """Each parameter and buffer under each of its names, with its owner and its name there."""
    owners: list[torch.nn.Module] = []
    for name, tensor in Search(on_module=owners.append)(module):
        yield name, owners[-1], name.rpartition(".")[2], tensor


def saved_state(module: torch.nn.Module) -> list[tuple[torch.Tensor, list[str]]]:
    """The tensors that a checkpoint of `module` has, each with all the names that it is tied under."""
    found: dict[int, tuple[torch.Tensor, list[str]]] = {}
    for name, owner, key, tensor in _state(module):
        if key not in owner._non_persistent_buffers_set:
            found.setdefault(id(tensor), (tensor, []))[1].append(name)
    return list(found.values())


class Filling:
    """`match` checks a checkpoint against the module, and `apply` then changes the module."""

    def __init__(self, module: torch.nn.Module) -> None:
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"tms: `into` takes a module, not {type(module).__name__}")
        self._module, self._saved = module, saved_state(module)
        saved = {id(tensor) for tensor, _ in self._saved}
        self._unsaved = {name: it for name, _, _, it in _state(module) if id(it) not in saved}
        self._sources: dict[int, str] = {}
        """The checkpoint's name for each saved tensor, by the tensor's id."""
        self.gpu = next((it.device for it, _ in self._saved if it.is_cuda), None)

    def match(self, tensors: dict[str, torch.Tensor], tag: str, *, paused: bool) -> None:
        """Leaves in `tensors` only what the module takes, in the module's dtypes."""
        names = self._names_in_module(tensors)
        if problems := list(self._problems(tensors, names, paused=paused)):
            more = len(problems) - _MOST_PROBLEMS_LISTED
            listed = problems[:_MOST_PROBLEMS_LISTED] + [f"and {more} more"] * (more > 0)
            raise ValueError(
                "\n  ".join(["tms: nothing was loaded, because these do not match:", *listed])
            )
        for name in tensors.keys() - self._sources.values():
            del tensors[name]
        for target, _ in self._saved:
            name = self._sources[id(target)]
            if tensors[name].dtype != target.dtype:
                tensors[name] = _converted(tensors[name], target.dtype, tag)

    def _names_in_module(self, tensors: dict[str, torch.Tensor]) -> dict[str, str]:
        """Transformers saves some models without the prefix that their base has under a head."""
        prefix = f"{getattr(self._module, 'base_model_prefix', '')}."
        own = {name for _, names in self._saved for name in names}
        lacks_prefix = own.isdisjoint(tensors) and any(prefix + name in own for name in tensors)
        return {(prefix + name if lacks_prefix else name): name for name in tensors}

    def _problems(
        self, tensors: dict[str, torch.Tensor], names: dict[str, str], *, paused: bool
    ) -> Iterator[str]:
        for target, tied in self._saved:
            if not (present := [names.pop(name) for name in tied if name in names]):
                yield f"{tied[0]}: missing from the checkpoint"
                continue
            name = self._sources[id(target)] = present[0]
            shape, dtype = list(tensors[name].shape), tensors[name].dtype
            if parts_of(target):
                yield f"{name}: the module has a {type(target).__name__}, not a plain tensor"
            elif shape != list(target.shape):
                yield f"{name}: the checkpoint has shape {shape} and the module {list(target.shape)}"
            elif dtype != target.dtype and (paused or not torch.can_cast(dtype, target.dtype)):
                remedy = "; a paused load cannot convert it" * paused
                yield f"{name}: the checkpoint has {dtype} and the module {target.dtype}{remedy}"
        # Transformers lists the names that only older versions of a model had.
        obsolete = getattr(self._module, "_keys_to_ignore_on_load_unexpected", None) or ()
        for name, stored in names.items():
            if name not in self._unsaved and not any(re.search(it, name) for it in obsolete):
                yield f"{stored}: unexpected, since the module has no such tensor"
        for name, buffer in self._unsaved.items():
            if buffer.is_meta:
                yield (
                    f"{name}: this buffer is in no checkpoint, and would stay on the meta device; "
                    "build the module under accelerate.init_empty_weights(), which keeps buffers real"
                )

    def apply(self, tensors: dict[str, torch.Tensor], tag: str) -> None:
        new = {key: tensors[name] for key, name in self._sources.items()}
        if new:
            device = next(iter(new.values())).device
            copies = {id(it): it.to(device, copy=True) for it in self._unsaved.values()}
            ops.adopt(list(copies.values()), tag)
            new |= copies
        state = list(_state(self._module))
        successors = {id(it): it for *_, it in state}
        successors |= {key: _successor(successors[key], data) for key, data in new.items()}
        for _, owner, key, old in state:
            held = owner._parameters if key in owner._parameters else owner._buffers
            held[key] = successors[id(old)]  # type: ignore[assignment]
        tensors_have_moved([it for *_, it in state])
        # A second tensor over the same memory would keep that memory if the module gave it up.
        tensors.update({name: successors[key] for key, name in self._sources.items()})


def _converted(source: torch.Tensor, dtype: torch.dtype, tag: str) -> torch.Tensor:
    backup = "host" if source.is_cuda else "disk"
    with region(tag, backup=backup, retain=True, device=source.device):  # type: ignore[arg-type]
        target = torch.empty_like(source, dtype=dtype)
    ops.copy_state({"": source}, {"": target})
    return target


def _successor(old: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """`old` with new data, so that an optimizer still knows it. A meta tensor has to be replaced."""
    if not old.is_meta:
        old.grad, old.data = None, data
        return old
    new = torch.Tensor._make_subclass(type(old), data, old.requires_grad)
    vars(new).update(vars(old))
    return new
