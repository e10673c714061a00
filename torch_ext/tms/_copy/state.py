"""What each side of a copy has, by name."""

import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from .._access.methods import storage_of
from .._base.fsdp import is_dtensor, with_shards
from .._base.tensors import Named, Search, Tensors, by_name, joined, parts_of
from .other_state import EXTRA_STATE, held_tensors, other_state_of, overrides
from .shards import Shard

# What torch.compile, activation checkpointing and FSDP add to the name of a module that they wrap.
WRAPPING = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


@dataclass
class State:
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    extra_states: dict[str, Any] = field(default_factory=dict)
    """The modules that have `set_extra_state`, or what a state dict has for them."""
    fixed: dict[str, Any] = field(default_factory=dict)
    """The state of modules that cannot be written in place, such as a quantizer's block size."""
    values: dict[str, Any] = field(default_factory=dict)
    """The values of dicts that are not tensors."""
    unsaved: set[int] = field(default_factory=set)
    """The ids of the buffers that `state_dict` omits."""
    weights_of: dict[int, set[int]] = field(default_factory=dict)
    """For the id of other state, such as a quantizer's scales, those of its module's parameters."""
    shards: dict[int, list[Shard]] = field(default_factory=dict)
    """For the id of a placeholder, the shards that other processes have of the tensor."""
    holders: list[list[tuple[str, Any]]] = field(default_factory=list)
    """For each module, optimizer or pipeline that was given, itself and then its parts."""
    check: Callable[[], None] | None = None
    """A copy calls this before it writes. It raises if a shared state is out of date."""

    @classmethod
    def of(cls, side: Tensors, *, keeps_extra_state_whole: bool = False) -> "State":
        if isinstance(side, State):
            return side if keeps_extra_state_whole else side._with_extra_state_opened()
        state = cls()
        if keeps_extra_state_whole and isinstance(side, Mapping):
            state.extra_states = {key: side[key] for key in side if str(key).endswith(EXTRA_STATE)}
            side = {key: side[key] for key in side if key not in state.extra_states}
        search = Search(
            host_counters=True,
            on_holder=lambda *named: state.holders.append([named]),
            other_state=state._sort,
            on_other_value=state.values.__setitem__,
        )
        state.tensors = by_name(search(side))
        # With only whole tensors, the caller could not know that every rank must make the call.
        if any(map(is_dtensor, state.tensors.values())):
            state.tensors = with_shards(state.tensors)
        return state

    def _with_extra_state_opened(self) -> "State":
        extra = State.of(self.extra_states)
        tensors, values = self.tensors | extra.tensors, self.values | extra.values
        return replace(self, tensors=tensors, extra_states={}, values=values)

    def _sort(self, prefix: str, part: torch.nn.Module) -> Named:
        """Yields the tensors of a module's other state, and notes the rest of that state."""
        self.holders[-1].append((prefix, part))
        self.unsaved |= unsaved_buffers(part)
        if not (entries := other_state_of(part)):
            return
        if overrides(part, "set_extra_state"):
            self.extra_states[joined(prefix, EXTRA_STATE)] = part
            entries.pop(EXTRA_STATE, None)
        writable = {id(tensor) for _, tensor in held_tensors(prefix, part)}
        for name, value in entries.items():
            if id(value) in writable:
                self.weights_of[id(value)] = set(map(id, part._parameters.values()))
                yield joined(prefix, name), value
            else:
                self.fixed[joined(prefix, name)] = value

    def without_wrapping(self) -> "State":
        # DistributedDataParallel puts this before every name.
        is_parallel = all(WRAPPING.sub("", name).startswith("module.") for name in self.tensors)

        def renamed(table: dict[str, Any]) -> dict[str, Any]:
            names = (WRAPPING.sub("", name).removeprefix("module." * is_parallel) for name in table)
            return by_name(zip(names, table.values(), strict=True))

        tensors, extra, fixed, values = map(
            renamed, (self.tensors, self.extra_states, self.fixed, self.values)
        )
        return replace(self, tensors=tensors, extra_states=extra, fixed=fixed, values=values)

    def not_in(self, other: "State") -> dict[str, torch.Tensor]:
        """The tensors that `other` has under none of their names."""
        rest = {name: own for name, own in self.tensors.items() if name not in other.tensors}
        common = self.tensors.keys() & other.tensors.keys() if rest else ()
        views = {view_of(self.tensors[name]) for name in common}
        return {name: tensor for name, tensor in rest.items() if view_of(tensor) not in views}


def unsaved_buffers(part: torch.nn.Module) -> set[int]:
    """The ids of the module's own buffers that `state_dict` omits."""
    return {id(part._buffers.get(name)) for name in part._non_persistent_buffers_set}


def with_common_names(given: State, own: State) -> tuple[State, State]:
    """Drops the prefixes of wrappers, unless more names match with them."""
    if given.tensors.keys() == own.tensors.keys():
        return given, own
    choices = (given.without_wrapping(), own.without_wrapping()), (given, own)
    return max(choices, key=lambda pair: len(pair[0].tensors.keys() & pair[1].tensors.keys()))


def view_of(tensor: torch.Tensor) -> Hashable:
    """It is the same for tied tensors, which in a state dict are different objects."""
    if parts := parts_of(tensor):
        return tuple(map(view_of, parts.values()))
    if tensor.is_nested or (storage := storage_of(tensor)) is None:
        return id(tensor)
    return storage._cdata, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
