"""Copying the state of one model, which may be paused, into another."""

import numbers
import re
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from .._access.backup_reads import reading_backups
from .._base.library import ops
from .._base.logs import logged, warn
from .._base.tensors import Named, Search, Tensors, by_name, joined, parts_of
from .._regions.regions import outside
from .other_state import EXTRA_STATE, held_tensors, other_state_of, overrides

# What torch.compile, activation checkpointing and FSDP add to the name of a module that they wrap.
WRAPPING = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


@logged
def copy_state(source: Tensors, target: Tensors) -> None:
    """Copy the state of `source` into the tensors of the same names in `target`.

    The source may be paused, resident or partly each, and stays so. Buffers that `state_dict` omits
    are copied too, so pass modules and not their state dicts. So are a quantizer's scales and extra
    state. State that cannot be written in place, such as a block size, has to be the same on both
    sides, and a dict's value that is no tensor gets a warning if it differs.

    Names are matched without the prefixes of `torch.compile`, DDP, FSDP and activation
    checkpointing, and one name is enough for tied weights. Dtypes, strides and devices are
    converted as by `copy_`, but nothing is broadcast and floats never become integers. A wrapper
    subclass is copied part by part, into one of the same class.

    For a target on a GPU, the packed backup crosses the link and is unpacked in the order of the
    current stream. That takes 160 MiB of staging during the call, and up to 256 MiB more if dtypes
    or strides differ.

    Raises:
        ValueError: Names, shapes or states do not match, a source was discarded or a target is
            paused. It lists them, and nothing is written.
    """
    given, own = _State.of(source), _State.of(target)
    if given.tensors.keys() != own.tensors.keys():
        given, own = given.without_wrapping(), own.without_wrapping()
    unmatched = sorted(given.extra_states.keys() ^ own.extra_states.keys())
    if refused := unmatched + _differing(given.fixed, own.fixed):
        raise ValueError(
            f"tms: nothing was copied, because the two sides differ in {_listed(refused)}, which "
            "cannot be written in place. To copy only tensors, pass them in a dict"
        )
    extra_states = {name: _extra_state_of(part) for name, part in given.extra_states.items()}
    ops.copy_state(given.tensors, own.tensors)
    for name, state in extra_states.items():
        own.extra_states[name].set_extra_state(state)
    if skipped := _differing(given.values, own.values):
        warn(f"copy_state copies only tensors, and so has not copied {_listed(skipped)}")


@dataclass
class _State:
    """What one side of a copy has, by name."""

    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    extra_states: dict[str, torch.nn.Module] = field(default_factory=dict)
    """The modules that have `set_extra_state`."""
    fixed: dict[str, Any] = field(default_factory=dict)
    """The state of modules that cannot be written in place, such as a quantizer's block size."""
    values: dict[str, Any] = field(default_factory=dict)
    """The values of dicts that are not tensors."""

    @classmethod
    def of(cls, side: Tensors) -> "_State":
        state = cls()
        search = Search(
            host_counters=True, other_state=state._sort, on_other_value=state.values.__setitem__
        )
        state.tensors = by_name(_described(search(side)))
        return state

    def _sort(self, prefix: str, part: torch.nn.Module) -> Named:
        """Yields the tensors of a module's other state, and notes the rest of that state."""
        if not (entries := other_state_of(part)):
            return
        if overrides(part, "set_extra_state"):
            self.extra_states[joined(prefix, EXTRA_STATE)] = part
            entries.pop(EXTRA_STATE, None)
        writable = {id(tensor) for _, tensor in held_tensors(prefix, part)}
        for name, value in entries.items():
            if id(value) in writable:
                yield joined(prefix, name), value
            else:
                self.fixed[joined(prefix, name)] = value

    def without_wrapping(self) -> "_State":
        # DistributedDataParallel puts this before every name.
        is_parallel = all(WRAPPING.sub("", name).startswith("module.") for name in self.tensors)

        def renamed(table: dict[str, Any]) -> dict[str, Any]:
            names = (WRAPPING.sub("", name).removeprefix("module." * is_parallel) for name in table)
            return by_name(zip(names, table.values(), strict=True))

        return _State(*map(renamed, vars(self).values()))


def _differing(given: dict[str, Any], own: dict[str, Any]) -> list[str]:
    return [name for name, value in given.items() if not _are_equal(value, own.get(name))]


def _listed(names: list[str]) -> str:
    return ", ".join(f'"{name}"' for name in names[:5]) + " and others" * (len(names) > 5)


def _extra_state_of(part: torch.nn.Module) -> Any:
    """A copy, because `set_extra_state` may keep what it is given."""

    def copy(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return deepcopy(leaf)
        copy_state(leaf, new := torch.empty_like(leaf))
        return new

    with reading_backups(device=None):
        state = part.get_extra_state()
    with outside():
        return tree_map(copy, state)


def _are_equal(first: Any, second: Any) -> bool:
    def same(one: Any, other: Any) -> bool:
        if torch.is_tensor(one) and torch.is_tensor(other):
            return one.dtype == other.dtype and torch.equal(one.cpu(), other.cpu())
        if hasattr(one, "tolist") and hasattr(other, "tolist"):
            return bool(one.tolist() == other.tolist())
        return type(one) is type(other) and bool(one == other)

    leaves = tree_leaves(first), tree_leaves(second)
    return len(leaves[0]) == len(leaves[1]) and all(map(same, *leaves))


def _described(tensors: Named) -> Named:
    """Unwraps wrappers, under names that match only those of a wrapper of the same kind."""
    for name, tensor in tensors:
        if parts := parts_of(tensor):
            traits = type(tensor).__name__, list(tensor.shape), *_settings_of(tensor)
            kind = " ".join(map(str, traits))
            yield from _described((f"{name} ({kind}).{key}", part) for key, part in parts.items())
        else:
            yield name, tensor


def _settings_of(tensor: torch.Tensor) -> Iterator[object]:
    """What gives a wrapper's parts their meaning, such as a scale that is a Python number."""
    yield from getattr(tensor, "placements", ())
    context = tensor.__tensor_flatten__()[1] if hasattr(tensor, "__tensor_flatten__") else None
    yield from (leaf for leaf in tree_leaves(context) if isinstance(leaf, numbers.Number))
