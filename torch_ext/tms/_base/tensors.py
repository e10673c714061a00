"""Finding the tensors in modules, optimizers, pipelines, containers and wrapper subclasses."""

import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import torch

from .._access.methods import storage_of
from .fsdp import hidden_shards
from .library import ops, unseen

Tensors: TypeAlias = Any
"""A tensor, a module, an optimizer or a pipeline, or any nesting of lists and dicts of them."""

Named: TypeAlias = Iterator[tuple[str, torch.Tensor]]

SETTINGS = type(None), numbers.Number, str, bytes, torch.dtype, torch.device


def joined(prefix: str, name: object) -> str:
    return f"{prefix}.{name}" if prefix else str(name)


@dataclass(frozen=True)
class Search:
    """Finds tensors and their dotted names. Wrappers are returned whole.

    A module stands for its parameters and buffers, also the buffers that `state_dict` omits. Under
    FSDP2 its parameters are the shards, even while it shows unsharded copies. An optimizer stands
    for its state.
    """

    gradients: bool = False
    """What training adds to a module's parameters: gradients, and FSDP2's unsharded copies."""
    attributes: bool = False
    """Tensors that a module holds as plain attributes."""
    host_counters: bool = False
    """The step counts that an optimizer keeps on the CPU for parameters that are on a GPU."""
    on_stateless: Callable[[], None] = field(default=lambda: None)
    """Called for an optimizer that has not made its state yet."""
    on_module: Callable[[torch.nn.Module], None] = field(default=lambda module: None)
    """Called for each module, before its parts."""
    on_holder: Callable[[str, object], None] = field(default=lambda name, holder: None)
    """Called for each module, optimizer and pipeline that is no part of another."""
    other_state: Callable[[str, torch.nn.Module], Iterable[tuple[str, Any]]] = field(
        default=lambda name, module: ()
    )
    """Gives what else a module stands for, under names that begin with the module's."""
    on_other_value: Callable[[str, object], None] = field(default=lambda name, value: None)
    """Called for each value of a dict that holds no tensor, such as a number or an array."""

    def __call__(self, source: Tensors, name: str = "", in_mapping: bool = False) -> Named:
        if isinstance(source, torch.Tensor):
            yield name or "tensor", source
        elif isinstance(source, torch.nn.Module):
            yield from self._module(source, name)
        elif isinstance(source, torch.optim.Optimizer):
            yield from self._optimizer(source, name)
        elif isinstance(source, Mapping):
            for key, value in source.items():
                yield from self(value, joined(name, key), in_mapping=True)
        elif (in_mapping and _is_plain_data(source)) or (name and source is None):
            self.on_other_value(name, source)
        elif isinstance(source, Iterable) and not isinstance(source, str | bytes):
            for index, item in enumerate(source):
                is_named = isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str)
                key, value = item if is_named else (index, item)
                yield from self(value, joined(name, key), in_mapping)
        elif (models := _models_of_pipeline(source)) is not None:
            self.on_holder(name, source)
            yield from replace(self, on_holder=lambda name, model: None)(models, name)
        else:
            raise TypeError(
                "tms: expected a module, an optimizer, a pipeline or tensors, "
                f"not {type(source).__name__}" + (f' at "{name}"' if name else "")
            )

    def _module(self, module: torch.nn.Module, prefix: str) -> Named:
        self.on_holder(prefix, module)
        shards = hidden_shards()
        for name, part in _parts(module, prefix, ()):
            self.on_module(part)
            parameters: list[tuple[str, torch.Tensor]]
            parameters = list(part.named_parameters(name, recurse=False, remove_duplicate=False))
            if shards:
                copies = [(f"{key}.unsharded", own) for key, own in parameters if id(own) in shards]
                parameters = [(key, shards.get(id(own), own)) for key, own in parameters]
                parameters += copies if self.gradients else []
            yield from parameters
            yield from part.named_buffers(name, recurse=False, remove_duplicate=False)
            yield from self.other_state(name, part)
            if self.gradients:
                yield from (
                    (f"{key}.grad", weight.grad)
                    for key, weight in parameters
                    if weight.grad is not None
                )
            if self.attributes:
                yield from (
                    (joined(name, key), tensor) for key, tensor in _attributes(part).items()
                )

    def _optimizer(self, optimizer: torch.optim.Optimizer, prefix: str) -> Named:
        self.on_holder(prefix, optimizer)
        if not optimizer.state:
            self.on_stateless()
        for index, parameter in enumerate(parameters_of(optimizer)):
            state = optimizer.state.get(parameter, {})
            for name, tensor in self(state, joined(prefix, f"state.{index}")):
                if self.host_counters or tensor.dim() > 0 or tensor.device == parameter.device:
                    yield name, tensor


def parameters_of(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    return (weight for group in optimizer.param_groups for weight in group["params"])


def _is_plain_data(value: object) -> bool:
    return isinstance(value, SETTINGS) or hasattr(value, "__array__")


def _parts(
    module: torch.nn.Module, name: str, ancestors: tuple[int, ...]
) -> Iterator[tuple[str, torch.nn.Module]]:
    """A part that is shared comes under each of its names, but one that leads back up does not."""
    yield name, module
    ancestors = *ancestors, id(module)
    for key, child in list(module._modules.items()):
        if child is not None and id(child) not in ancestors:
            yield from _parts(child, joined(name, key), ancestors)


def is_pipeline(value: object) -> bool:
    return any(base.__name__.endswith("Pipeline") for base in type(value).__mro__)


def _models_of_pipeline(source: Any) -> Tensors:
    """A diffusers pipeline has named components, and a transformers pipeline has one model."""
    if not is_pipeline(source):
        return None
    if isinstance(components := getattr(source, "components", None), Mapping):
        return {
            name: component
            for name, component in components.items()
            if isinstance(component, torch.nn.Module)
        }
    return getattr(source, "model", None)


def _attributes(holder: object) -> dict[str, torch.Tensor]:
    return {name: value for name, value in vars(holder).items() if isinstance(value, torch.Tensor)}


def parts_of(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """The tensors that a wrapper subclass such as DTensor is made of. A plain tensor has none."""
    if hasattr(tensor, "__tensor_flatten__"):
        parts = {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
        return {name: part for name, part in parts.items() if isinstance(part, torch.Tensor)}
    if type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return {}
    with torch._C.DisableTorchFunctionSubclass():
        parts = _attributes(tensor)
        return parts if parts and not _has_memory(tensor) else {}


def rebuilt(wrapper: torch.Tensor, parts: dict[str, torch.Tensor]) -> torch.Tensor:
    """A wrapper like `wrapper`, over other parts and on their device."""
    layout = wrapper.shape, wrapper.stride()
    if hasattr(wrapper, "__tensor_flatten__") and hasattr(wrapper, "__tensor_unflatten__"):
        names, context = wrapper.__tensor_flatten__()
        contents = {name: getattr(wrapper, name) for name in names} | parts
        return type(wrapper).__tensor_unflatten__(contents, context, *layout)  # type: ignore[no-any-return]
    options = {"dtype": wrapper.dtype, "device": next(iter(parts.values())).device}
    new = torch.Tensor._make_wrapper_subclass(type(wrapper), *layout, **options)  # type: ignore[arg-type]
    vars(new).update(vars(wrapper) | parts)
    return new


def follow_parts(wrapper: torch.Tensor) -> None:
    """A wrapper subclass keeps its own note of its device, and only a new wrapper has a new one."""
    parts = parts_of(wrapper)
    for part in parts.values():
        follow_parts(part)
    if parts and all(part.device != wrapper.device for part in parts.values()):
        new = rebuilt(wrapper, parts).requires_grad_(wrapper.requires_grad)
        vars(new).update(vars(wrapper) | vars(new))
        torch.utils.swap_tensors(wrapper, new)


def _has_memory(tensor: torch.Tensor) -> bool:
    return (storage := storage_of(tensor)) is not None and unseen(ops._has_memory, storage)


def unwrapped(tensors: Iterable[tuple[str, torch.Tensor]]) -> Named:
    """Replaces each wrapper with the plain tensors inside it."""
    for name, tensor in tensors:
        if parts := parts_of(tensor):
            yield from unwrapped((joined(name, key), part) for key, part in parts.items())
        else:
            yield name, tensor


def plain_tensors(source: Tensors, *, gradients: bool = False) -> list[torch.Tensor]:
    """The plain tensors in `source`, except those on the meta device."""
    return [tensor for _, tensor in unwrapped(Search(gradients)(source)) if not tensor.is_meta]


def by_name(tensors: Named) -> dict[str, torch.Tensor]:
    found: dict[str, torch.Tensor] = {}
    for name, tensor in tensors:
        if found.setdefault(name, tensor) is not tensor:
            raise ValueError(f'tms: two different tensors have the name "{name}"')
    return found
