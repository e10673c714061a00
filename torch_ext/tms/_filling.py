"""Giving a checkpoint's tensors to a module, all or none."""

import re
from collections import defaultdict
from collections.abc import Iterator

import torch

from ._copy import WRAPPING, copy_state
from ._overlap import tensors_have_moved
from ._raw_reads import is_offloaded
from ._regions import region
from ._tensors import Search, parts_of

_MOST_LISTED_OF_A_KIND = 40
_BUILD_IT_OTHERWISE = "build the module under accelerate.init_empty_weights(), which keeps it real"


def _state(module: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module, str, torch.Tensor]]:
    """Each parameter and buffer under each of its names, with its owner and its name there."""
    owners: list[torch.nn.Module] = []
    for name, tensor in Search(on_module=owners.append)(module):
        yield WRAPPING.sub("", name), owners[-1], name.rpartition(".")[2], tensor


def saved_state(module: torch.nn.Module) -> list[tuple[torch.Tensor, list[str]]]:
    """The tensors that a checkpoint of `module` has, each with all of its tied names."""
    found: dict[int, tuple[torch.Tensor, list[str]]] = {}
    for name, owner, key, tensor in _state(module):
        if key not in owner._non_persistent_buffers_set:
            found.setdefault(id(tensor), (tensor, []))[1].append(name)
    return list(found.values())


class Filling:
    """`match` checks a checkpoint against the module, and `apply` then changes the module."""

    def __init__(self, module: torch.nn.Module, *, strict: bool, paused: bool) -> None:
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"tms: `into` takes a module, not {type(module).__name__}")
        self._module, self._saved = module, saved_state(module)
        self._is_strict, self._is_paused = strict, paused
        self.old = {name: it for name, _, _, it in _state(module)}
        """The module's tensors before the load."""
        if any(map(is_offloaded, self.old.values())):
            raise ValueError(
                "tms: cannot load into an offloaded module. Load into a new one, and offload that"
            )
        self._sources: dict[int, str] = {}
        """The checkpoint's name for each tensor that it fills, by the tensor's id."""
        self._new: dict[int, torch.Tensor] = {}
        self.gpu = next((it.device for it, _ in self._saved if it.is_cuda), None)

    def match(self, tensors: dict[str, torch.Tensor], tag: str) -> None:
        """Takes from `tensors` what the module needs, and frees the rest."""
        problems = defaultdict(list)
        for kind, problem in self._problems(tensors):
            problems[kind].append(problem)
        lines = []
        for same in problems.values():
            more = len(same) - _MOST_LISTED_OF_A_KIND
            lines += same[:_MOST_LISTED_OF_A_KIND] + [f"and {more} more like that"] * (more > 0)
        if lines:
            raise ValueError(
                "\n  ".join(["tms: nothing was loaded, because these do not match:", *lines])
            )
        device = next(iter(tensors.values())).device
        self._new = {key: tensors[name] for key, name in self._sources.items()}
        tensors.clear()
        self._copy_the_rest(tag, device)

    def _copy_the_rest(self, tag: str, device: torch.device) -> None:
        """Copies what has another dtype, and what only the module has. Either may be paused."""
        sources, targets = {}, {}
        with region(tag, device=device):
            for key, (name, old) in {id(it): (name, it) for name, it in self.old.items()}.items():
                source = self._new.get(key, old)
                if source is old or source.dtype != old.dtype:
                    copy = torch.empty_like(source, dtype=old.dtype, device=device)
                    sources[name], targets[name], self._new[key] = source, copy, copy
        if sources:
            copy_state(sources, targets)

    def _names_in_module(self, tensors: dict[str, torch.Tensor]) -> dict[str, str]:
        """Transformers puts a prefix before the names of a base model that is under a head."""
        prefix = f"{getattr(self._module, 'base_model_prefix', '')}."
        choices = [
            {name: name for name in tensors},
            {prefix + name: name for name in tensors},
            {name.removeprefix(prefix): name for name in tensors},
        ]
        return max(choices, key=lambda names: len(names.keys() & self.old.keys()))

    def _problems(self, tensors: dict[str, torch.Tensor]) -> Iterator[tuple[str, str]]:
        """Each mismatch, with its kind."""
        names = self._names_in_module(tensors)
        for target, tied in self._saved:
            if present := [names.pop(name) for name in tied if name in names]:
                self._sources[id(target)] = present[0]
                for name in present:
                    if problem := self._misfit(tensors[name], target):
                        yield "misfit", f"{name}: {problem}"
            elif self._is_strict or target.is_meta:
                yield "missing", f"{tied[0]}: missing from the checkpoint"
        if not self._sources:
            yield "none", "the checkpoint has none of the module's tensors"
        # Transformers lists the names that only older versions of a model had.
        obsolete = getattr(self._module, "_keys_to_ignore_on_load_unexpected", None) or ()
        for name, stored in names.items() if self._is_strict else ():
            if name not in self.old and not any(re.search(it, name) for it in obsolete):
                yield "unexpected", f"{stored}: unexpected; strict=False would leave it out"
        saved = {id(tensor) for tensor, _ in self._saved}
        for name, tensor in Search(attributes=True)(self._module):
            if tensor.is_meta and id(tensor) not in saved:
                problem = "this buffer is in no checkpoint, and would stay on the meta device"
                yield "meta", f"{name}: {problem}; {_BUILD_IT_OTHERWISE}"

    def _misfit(self, source: torch.Tensor, target: torch.Tensor) -> str | None:
        if parts_of(target):
            return f"the module has a {type(target).__name__}, not a plain tensor"
        if source.shape != target.shape:
            return (
                f"the checkpoint has shape {list(source.shape)} and the module {list(target.shape)}"
            )
        can_convert = not self._is_paused and torch.can_cast(source.dtype, target.dtype)
        if source.dtype != target.dtype and not can_convert:
            remedy = "; a paused load cannot convert it" * self._is_paused
            return f"the checkpoint has {source.dtype} and the module {target.dtype}{remedy}"
        return None

    def apply(self) -> dict[str, torch.Tensor]:
        """Returns the module's tensors under the checkpoint's names."""
        state = list(_state(self._module))
        old = {id(it): it for *_, it in state}
        successors = {key: _successor(old[key], data) for key, data in self._new.items()}
        for _, owner, key, tensor in state:
            held = owner._parameters if key in owner._parameters else owner._buffers
            held[key] = successors[id(tensor)]  # type: ignore[assignment]
        tensors_have_moved(list(old.values()))
        return {name: successors[key] for key, name in self._sources.items()}

    def abandon(self) -> None:
        """Frees the new tensors, which a traceback would otherwise keep."""
        self._new.clear()


def _successor(old: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """`old` with new data, so that an optimizer still knows it. A meta tensor is replaced."""
    if not old.is_meta:
        old.grad, old.data = None, data
        return old
    new = torch.Tensor._make_subclass(type(old), data, old.requires_grad)
    vars(new).update(vars(old))
    return new
