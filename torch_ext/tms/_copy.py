"""Reading tensors that may be paused."""

import numbers
import re
from collections.abc import Iterator

import torch
from torch.utils._pytree import tree_leaves

from ._library import ops
from ._logs import logged, warn
from ._regions import outside
from ._tensors import Named, Search, Tensors, by_name, parts_of, plain_tensors

# What torch.compile, activation checkpointing and FSDP add to the name of a module that they wrap.
WRAPPING = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


@logged
def copy_state(source: Tensors, target: Tensors) -> None:
    """Copy each parameter and buffer of `source` into the one of the same name in `target`.

    The source may be paused, and stays paused. Dtypes, strides and devices may differ. Buffers that
    `state_dict` omits are copied too. Work that is queued afterwards on the target's current stream
    sees the new values.

    Raises:
        ValueError: Names, shapes or states do not match. It lists them, and nothing is written.
    """
    sides = [by_name(_described(Search(host_counters=True)(side))) for side in (source, target)]
    if sides[0].keys() != sides[1].keys():
        sides = [_without_wrapping(side) for side in sides]
    ops.copy_state(*sides)
    if isinstance(source, torch.nn.Module) and (problem := other_state(source)):
        warn(f"{problem}, and copy_state does not copy that state")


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
    yield from (it for it in tree_leaves(context) if isinstance(it, numbers.Number))


def other_state(module: torch.nn.Module) -> str | None:
    """Torch's quantized layers, for one, keep their weights in neither parameters nor buffers."""
    for name, part in module.named_modules():
        kind = type(part)
        has_other_state = kind.get_extra_state is not torch.nn.Module.get_extra_state or (
            kind._save_to_state_dict is not torch.nn.Module._save_to_state_dict
            and not isinstance(part, torch.jit.ScriptModule)
            and not (part._parameters or part._buffers)
        )
        if has_other_state:
            return f'"{name}" ({kind.__name__}) has state that is neither a parameter nor a buffer'
    return None


def _without_wrapping(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    names = [WRAPPING.sub("", name) for name in tensors]
    # DistributedDataParallel puts this before every name.
    if all(name.startswith("module.") for name in names):
        names = [name.removeprefix("module.") for name in names]
    return by_name(zip(names, tensors.values(), strict=True))


@logged
def read_backup(tensor: torch.Tensor, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """A paused tensor's contents, copied from its backup into `out` or into a new CPU tensor.

    `out` may have any device, dtype and strides. On a GPU the copy is queued on the current stream.
    A wrapper subclass comes back as a wrapper of the same class.
    """
    for given in tensor, tensor if out is None else out:
        if not isinstance(given, torch.Tensor):
            raise TypeError(
                f"tms: read_backup takes a tensor, not {type(given).__name__}; "
                "copy_state takes whole models"
            )
    if tensor.is_meta or (out is not None and out.is_meta):
        raise ValueError("tms: read_backup cannot use a tensor on the meta device")
    if parts_of(tensor) or (out is not None and parts_of(out)):
        return _read_wrapper(tensor, out)
    if out is None:
        return ops.read_backup(tensor)  # type: ignore[no-any-return]
    ops.read_backup_into(tensor, out)
    return out


def _read_wrapper(tensor: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    """One paused part is enough, since a small part such as a scale may be in no tag."""
    tags = map(ops.tag_of, plain_tensors(tensor))
    if not any(tag is not None and ops.is_paused(tag) for tag in tags):
        raise RuntimeError(f"tms: cannot read a {type(tensor).__name__} that is not paused")
    if out is None:
        with outside():
            out = _empty_on_cpu(tensor)
    copy_state(tensor, out)
    return out


def _empty_on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    parts = {name: _empty_on_cpu(part) for name, part in parts_of(tensor).items()}
    if not parts:
        return torch.empty_like(tensor, device="cpu")
    layout = tensor.shape, tensor.stride()
    if hasattr(tensor, "__tensor_flatten__") and hasattr(tensor, "__tensor_unflatten__"):
        names, context = tensor.__tensor_flatten__()
        contents = {name: getattr(tensor, name) for name in names} | parts
        return type(tensor).__tensor_unflatten__(contents, context, *layout)  # type: ignore[no-any-return]
    wrapper = torch.Tensor._make_wrapper_subclass(type(tensor), *layout, dtype=tensor.dtype)
    vars(wrapper).update(vars(tensor) | parts)
    return wrapper
