"""Saving models and tensors that may be paused or offloaded."""

import os
from pathlib import Path
from typing import Any, NoReturn

import torch

from .._access.backup_reads import reading_backups
from .._base.fsdp import is_dtensor
from .._base.library import ops
from .._base.logs import logged
from .._base.tensors import Named, Search, Tensors, by_name, joined, parts_of
from .._copy.other_state import entries_of
from .._copy.state import WRAPPING
from . import folders, libraries
from .interrupts import run_job
from .load import PathLike
from .save_pretrained import save_pretrained

_FILE_SUFFIXES = ".safetensors", ".packed", ".bin", ".pt", ".pth", ".ckpt"


@logged
def save(tensors: Tensors, path: PathLike, *, packed: bool = False) -> None:
    """Save a model or tensors, resident, paused or offloaded.

    A model or a pipeline of transformers, diffusers or PEFT gets the folder that its
    `save_pretrained` writes, with one file of weights for each model. Fused experts stay fused,
    which transformers reads as well, and of a PEFT model only the adapter is written. Anything else
    gets `model.safetensors` in a folder.

    Of a module, a single file gets all that `state_dict` has, and tied weights under their first
    name. A value that is not a tensor is an error. So is a 4-bit layer that bitsandbytes has
    repacked for the CPU, whose `state_dict` is wrong. To save an FSDP2 model, `copy_state` it into
    a whole one.

    A save replaces a checkpoint of the same name with all its shards, and keeps a `README.md`. It
    refuses a folder with another checkpoint that a loader could prefer, such as
    `pytorch_model.bin`, a variant, an adapter or the packed form. The data passes through 64 MiB of
    RAM, or twice that when it is packed, and paused tensors take no GPU memory.

    Args:
        path: A file or a folder. A new name is a folder if it ends with a slash, or if the model
            has a library and the name has no checkpoint's extension.
        packed: Write tms's lossless packed format, which only `load` reads. In a folder, such a
            file has `.packed` after its name.
    """
    target, has_library = Path(path).expanduser(), libraries.library_of(tensors) is not None
    is_file = target.exists() or target.suffix.lower() in _FILE_SUFFIXES or not has_library
    if is_file and not target.is_dir() and not os.fspath(path).endswith("/"):
        target.parent.stat()  # A missing folder is a FileNotFoundError.
        folders.require_no_index(target)
        return _write(_named(tensors), target, packed, {})

    if has_library and not libraries.gathers_its_shards(tensors):
        _refuse_shards(tensors)
    with folders.replacing(target) as staging:

        def write(named: dict[str, Any], file: Path, metadata: dict[str, str]) -> None:
            file = file.with_name(file.name + ".packed" * bool(packed))
            folders.require_no_rival(target / file.relative_to(staging))
            _write(named, file, packed, metadata)

        if has_library:
            save_pretrained(
                tensors, staging, lambda named, *rest: write(_without_wrapping(named), *rest)
            )
        else:
            write(_named(tensors), staging / "model.safetensors", {})
        if (staging / "model_index.json").exists():
            folders.require_no_rival(target / "model_index.json")


def _named(source: Tensors) -> dict[str, Any]:
    if not isinstance(source, torch.nn.Module):
        search = Search(host_counters=True, other_state=_entries, on_other_value=_refuse)
        return by_name(search(source))
    libraries.require_true_state_dict(source.modules())
    _refuse_shards(source)
    with reading_backups():
        state = source.state_dict(keep_vars=True)
    first_names = {id(value): name for name, value in reversed(state.items())}
    return _without_wrapping(
        {name: tensor for name, tensor in state.items() if first_names[id(tensor)] == name}
    )


def _entries(prefix: str, part: torch.nn.Module) -> Named:
    libraries.require_true_state_dict([part])
    return ((joined(prefix, name), value) for name, value in entries_of(part).items())


def _without_wrapping(named: dict[str, Any]) -> dict[str, Any]:
    return by_name((WRAPPING.sub("", name), value) for name, value in named.items())


def _refuse_shards(model: Tensors) -> None:
    """FSDP2's `state_dict` reshards the model, which a save that is refused must not do."""
    for name, tensor in Search()(model):
        if is_dtensor(tensor):
            _refuse(name, tensor)


def _refuse(name: str, value: object) -> NoReturn:
    remedy = "To save only those, pass them in a dict"
    if isinstance(value, torch.Tensor) and is_dtensor(value):
        remedy = "Use copy_state to gather the shards into a whole model, and save that"
    raise ValueError(
        f'tms: cannot save "{name}", which is a {type(value).__name__}; '
        f"safetensors holds only plain tensors. {remedy}"
    )


def _write(named: dict[str, Any], file: Path, packed: bool, metadata: dict[str, str]) -> None:
    for name, value in named.items():
        if not isinstance(value, torch.Tensor) or parts_of(value):
            _refuse(name, value)
    with torch._C._DisableTorchDispatch():
        run_job(ops._begin_saving(named, os.fsencode(file), bool(packed), metadata))
