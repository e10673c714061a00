"""State that is neither a parameter nor a buffer, such as bitsandbytes' scales.

A module has such state if it adds entries of its own to `state_dict`.
"""

import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ._backup_reads import reading_backups
from ._opaque import FIELDS_OF_EVERY_MODULE, is_scripted
from ._tensors import SETTINGS, Named, joined, parts_of

EXTRA_STATE = "_extra_state"

_DEEPEST = 4
_NOT_DATA = torch.nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType

_Leaves = Iterator[tuple[str, Any]]
"""Tensors and settings, with their dotted names."""


def overrides(part: torch.nn.Module, method: str) -> bool:
    is_own = getattr(type(part), method) is not getattr(torch.nn.Module, method)
    return is_own and not is_scripted(part)


def _has_other_state(part: torch.nn.Module) -> bool:
    return overrides(part, "get_extra_state") or overrides(part, "_save_to_state_dict")


def entries_of(part: torch.nn.Module) -> dict[str, Any]:
    """What the module adds to `state_dict`, besides its parameters, buffers and parts."""
    if not _has_other_state(part):
        return {}
    with reading_backups():
        part._save_to_state_dict(entries := dict[str, Any](), "", True)
    own = part._parameters.keys() | part._buffers.keys()
    return {name: value for name, value in entries.items() if name not in own}


def carried_by(parameter: torch.Tensor | None) -> dict[str, Any]:
    """The tensors and settings in the objects that a parameter carries, such as a `quant_state`."""
    if parameter is None or parts_of(parameter):
        return {}
    objects = {key: it for key, it in vars(parameter).items() if not torch.is_tensor(it)}
    return dict(_leaves("", objects, _DEEPEST))


def held_tensors(prefix: str, part: torch.nn.Module) -> Named:
    """The tensors in which a module with other state may keep that state."""
    if _has_other_state(part):
        holders = {
            name: vars(it)
            for name, it in part._parameters.items()
            if it is not None and not parts_of(it)
        }
        holders |= {key: it for key, it in vars(part).items() if key not in FIELDS_OF_EVERY_MODULE}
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
