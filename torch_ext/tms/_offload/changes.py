"""Keeping a model within its offload through the calls that replace, add or train its weights.

A new tensor joins just before it takes its place. So the model is never whole, and a tensor that
does not fit the budget raises while the old one is still there.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from itertools import filterfalse
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._base.library import ops, unseen
from .._base.logs import logged
from .._base.patches import Patch, on_registration, wrap, wrapping
from .._base.tensors import parameters_of, plain_tensors
from .._overlap.overlap import tensors_have_moved
from .members import Contents, Members, owner_of
from .raw_reads import is_offloaded

_Convert = Callable[[torch.Tensor], torch.Tensor]


def _is_weight(tensor: torch.Tensor) -> bool:
    """Whether a module's tensor, or the one that replaces it, should be offloaded."""
    if owner_of(tensor) is not None:
        return any(map(is_offloaded, plain_tensors(tensor)))
    return bool(Contents(tensor, has_state=True).weights)


def _replace(owner: Members, old: torch.Tensor, new: torch.Tensor, *, are_new: bool) -> None:
    owner.note_replacement(old, new)
    owner.add(*((new, ()) if _is_weight(old) else ((), new)), are_new=are_new)


def _register(holder: object, name: str, value: object) -> None:
    """A buffer stays out, because a forward pass may set one at every step."""
    if not isinstance(value, torch.nn.Module | torch.nn.Parameter) or not (
        owner := owner_of(holder)
    ):
        return
    if isinstance(value, torch.Tensor):
        owner.note_replacement(vars(holder)["_parameters"].get(name, value), value)
    contents = Contents(value)
    owner.add(contents.weights, filterfalse(is_offloaded, plain_tensors(contents.writable)))
    owner.follow(contents.modules)


def _set_on_parameter(
    original: Callable[..., None], parameter: torch.nn.Parameter, name: str, value: object
) -> None:
    is_data = name == "data" and isinstance(value, torch.Tensor)
    if is_data and not torch.compiler.is_compiling() and (owner := owner_of(parameter)):
        assert isinstance(value, torch.Tensor)
        if owner_of(value) is None:
            _replace(owner, parameter, value, are_new=False)
    original(parameter, name, value)


def _set_on_pipeline(
    original: Callable[..., None], pipeline: object, name: str, value: object
) -> None:
    if isinstance(value, torch.nn.Module):
        _register(pipeline, name, value)
    original(pipeline, name, value)


class _Conversion:
    """What `Module.to` and its kind do to each tensor, followed by the result's joining."""

    def __init__(self, owner: Members, convert: _Convert) -> None:
        self._owner, self._convert = owner, convert

    def __call__(self, old: torch.Tensor) -> torch.Tensor:
        new = self._convert(old)
        if new is not old:
            _replace(self._owner, old, new, are_new=True)
        return new

    def make_room(self, tensors: list[torch.Tensor]) -> None:
        """Raises if the results would not fit. A function that is not torch's own is not tried."""
        if getattr(self._convert, "__module__", None) != torch.nn.Module.__module__:
            return
        probe = functools.cache(
            lambda dtype, device: self._convert(torch.empty(0, dtype=dtype, device=device))
        )
        weights, writable = list[int](), list[int]()
        for old in tensors:
            if old.is_meta or old.is_quantized or torch.nn.parameter.is_lazy(old):
                continue
            new = probe(old.dtype, old.device)
            is_changed = (new.dtype, new.device) != (old.dtype, old.device)
            if is_changed and new.device == self._owner.device and plain_tensors(old)[0] is old:
                (weights if _is_weight(old) else writable).append(old.numel() * new.itemsize)
        unseen(ops._offload_make_room, self._owner.handle, weights, writable)


def _apply(
    original: Callable[..., Any], module: torch.nn.Module, fn: _Convert, recurse: bool = True
) -> Any:
    is_inner = isinstance(fn, _Conversion) or torch.compiler.is_compiling()
    if is_inner or not (owner := owner_of(module)):
        return original(module, fn, recurse)
    conversion = _Conversion(owner, fn)
    conversion.make_room([*module.parameters(recurse), *module.buffers(recurse)])
    return original(module, conversion, recurse)


@logged
def _load_state_dict(
    original: Callable[..., Any],
    module: torch.nn.Module,
    state_dict: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Torch would otherwise change the small tensors, and then fail at the first weight."""
    own = *module.named_parameters(remove_duplicate=False), *module.named_buffers()
    given = state_dict if isinstance(state_dict, Mapping) else {}
    replaced = defaultdict[Members, dict[str, torch.Tensor]](dict)
    for name, tensor in own:
        owner = owner_of(tensor) if torch.is_tensor(given.get(name)) else None
        if owner and given[name].shape == tensor.shape:
            replaced[owner][name] = tensor
    for owner, tensors in replaced.items():
        if kwargs.get("assign", any(args[1:])):
            weights = [given[name] for name in tensors if _is_weight(tensors[name])]
            owner.add(weights, [given[name] for name in tensors if not _is_weight(tensors[name])])
        else:
            unseen(ops._require_writable, plain_tensors(tensors))
    return original(module, state_dict, *args, **kwargs)


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Gives ordinary memory to the weights that are trained, which would be stored at each step."""
    if torch.compiler.is_compiling():
        return
    trained = defaultdict[Members, list[torch.Tensor]](list)
    for weight in parameters_of(optimizer):
        if weight.grad is not None and is_offloaded(weight) and (owner := owner_of(weight)):
            trained[owner].append(weight)
    for owner, weights in trained.items():
        owner.make_resident(weights)
        tensors_have_moved(weights)


def follow_changes(undo: ExitStack) -> None:
    wrap(undo, torch.nn.Parameter, "__setattr__", _set_on_parameter)
    wrap(undo, torch.nn.Module, "_apply", _apply)
    wrap(undo, torch.nn.Module, "load_state_dict", _load_state_dict)
    undo.enter_context(register_optimizer_step_pre_hook(_before_step))


registrations = on_registration(_register)


def components_of(kind: type) -> Patch:
    """While the result has a user, tms hears of each model that is set on such a pipeline."""
    return wrapping(kind, "__setattr__", _set_on_pipeline)
