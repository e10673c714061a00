"""State that is neither a parameter nor a buffer, such as bitsandbytes' scales.

A module has such state if it adds entries of its own to `state_dict`.
"""

import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .._access.backup_reads import reading_backups
from .._base.tensors import SETTINGS, Named, joined, parts_of
from .._overlap.opaque import FIELDS_OF_EVERY_MODULE, is_scripted

EXTRA_STATE = "_extra_state"

_DEEPEST = 4
_NOT_DATA = torch.nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType

_Leaves = Iterator[tuple[str, Any]]
"""Tensors and settings, with their dotted names."""


def overrides(part: torch.nn.Module, method: str) -> bool:
    is_own = getattr(type(part), method) is not getattr(torch.nn.Module, method)
    return is_own and not is_scripted(part)


def has_other_state(part: torch.nn.Module) -> bool:
    methods = "get_extra_state", "_save_to_state_dict"
    return any(overrides(part, method) for method in methods) or _has_hook(part)


def _has_hook(part: torch.nn.Module) -> bool:
    """Torch's own wrappers use private hooks, which only rename or gather."""
    hooks = () if is_scripted(part) else part._state_dict_hooks.values()
    return any(getattr(hook, "_from_public_api", False) for hook in hooks)


def entries_of(part: torch.nn.Module) -> dict[str, Any]:
    """What the module adds to `state_dict`, besides its parameters, buffers and parts."""
    if not has_other_state(part):
        return {}
    entries: dict[str, Any] = {}
    with reading_backups():
        if _has_hook(part):
            entries = part.state_dict(keep_vars=True)
        else:
            part._save_to_state_dict(entries, "", True)
    own = part._parameters.keys() | part._buffers.keys()
    known = {*map(id, part.parameters()), *map(id, part.buffers())}
    return {
        name: value
        for name, value in entries.items()
        if name not in own
        and name.partition(".")[0] not in part._modules
        and id(value) not in known
    }


def other_state_of(part: torch.nn.Module) -> dict[str, Any]:
    """The module's entries, or the `quant_state` and the like from which it would make them."""
    carried: dict[str, Any] = {}
    for name, parameter in part._parameters.items() if has_other_state(part) else ():
        if parameter is not None and not parts_of(parameter):
            objects = {
                key: value for key, value in vars(parameter).items() if not torch.is_tensor(value)
            }
            carried |= _leaves(name, objects, _DEEPEST)
    return carried if any(map(torch.is_tensor, carried.values())) else entries_of(part)


def held_tensors(prefix: str, part: torch.nn.Module) -> Named:
    """The tensors in which a module with other state may keep that state."""
    if has_other_state(part):
        holders = {
            name: vars(weight)
            for name, weight in part._parameters.items()
            if weight is not None and not parts_of(weight)
        }
        holders |= {
            key: value for key, value in vars(part).items() if key not in FIELDS_OF_EVERY_MODULE
        }
        leaves = _leaves(prefix, holders, _DEEPEST + 1)
        yield from ((name, leaf) for name, leaf in leaves if torch.is_tensor(leaf))


def _leaves(name: str, value: object, depth: int) -> _Leaves:
    if isinstance(value, torch.Tensor):
        if value.layout == torch.strided and not value.is_meta and not value.is_quantized:
            yield name, value
    elif isinstance(value, SETTINGS):
        yield name, value
    elif depth > 0 and not isinstance(value, _NOT_DATA):
        if isinstance(value, list | tuple):
            value = dict(enumerate(value))
        items = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        for key, item in items.items():
            yield from _leaves(joined(name, key), item, depth - 1)
