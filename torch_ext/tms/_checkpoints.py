"""Loading safetensors into a tag, and saving tensors that may be paused."""

import errno
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

import torch

from . import _adopted, _switching
from ._arguments import Device, device_of, tag_name
from ._copy import other_state
from ._filling import Filling, saved_state
from ._library import ops
from ._logs import logged
from ._replay import check_replays
from ._tensors import Search, Tensors, by_name, parts_of, plain_tensors

PathLike: TypeAlias = str | os.PathLike[str]


@logged
def load(
    path: PathLike,
    tag: str,
    *,
    into: torch.nn.Module | None = None,
    device: Device = None,
    paused: bool = False,
    strict: bool = True,
    progress: bool = False,
) -> dict[str, torch.Tensor]:
    """Load safetensors into `tag`, with the files as its backup, and return the tensors by name.

    A pause copies only what has changed since the load, and never writes to the files.

    Args:
        path: A file, the index of a sharded checkpoint, or a folder.
        into: A module that is to get the tensors as its parameters and buffers. It may be on the
            meta device.
        device: By default the module's GPU, or else the current GPU if there is one, or else the
            CPU.
        paused: Read only the headers, and leave the tag paused.
        strict: Whether the module and the checkpoint must have the same names. Otherwise a tensor
            that the checkpoint lacks keeps its values, and one that the module lacks is left out.
        progress: Show a progress bar, which needs tqdm.

    Raises:
        ValueError: The files are not a whole checkpoint, or do not match the module. It lists what
            does not match, and the module stays as it is.
    """
    tag, path = tag_name(tag), Path(path).expanduser()
    if not path.exists():
        hint = "tms: no such file or folder; huggingface_hub.snapshot_download gives a hub model's"
        raise FileNotFoundError(errno.ENOENT, hint, str(path))
    filling = None if into is None else Filling(into, strict=strict, paused=paused)
    target = device_of(device) or (filling and filling.gpu)
    is_new = tag not in ops.tags()
    tensors: dict[str, torch.Tensor] = {}
    try:
        tensors = ops._place_checkpoint(os.fsencode(path), tag, target)
        if filling:
            filling.match(tensors, tag)
            # The resume would read the module's old tensors too, whose file may be gone. So they go
            # first, once all that could fail has been done.
            if not paused and _paused_in(tag, filling.old):
                ops._preload_around(tag, _paused_in(tag, filling.old))
                tensors, filling = filling.apply(), None
        if not paused:
            _resume(tag, progress)
    except BaseException:
        tensors.clear()
        if filling:
            filling.abandon()
        if is_new and tag in ops.tags() and not ops.stats(tag)["live_bytes"]:
            ops.remove(tag)
        raise
    if filling:
        tensors = filling.apply()
    if into is not None:
        _adopted.follow(list(into.modules()), tag)
    for device in {tensor.device for tensor in tensors.values()}:
        check_replays(tag, device)
    if paused:
        _switching.pause(tag)
    return tensors


def _paused_in(tag: str, tensors: Tensors) -> list[torch.Tensor]:
    dense = (it for it in plain_tensors(tensors) if it.layout == torch.strided)
    return [it for it in dense if ops._paused_tag(it.untyped_storage()) == tag]


def _resume(tag: str, progress: bool) -> None:
    if not progress:
        _switching.resume(tag)
        return
    from tqdm.auto import tqdm

    total = ops.stats(tag)["paused_bytes"]
    with tqdm(desc=f"Loading {tag}", total=total, unit="B", unit_scale=True) as bar:
        pending = _switching.resume_async(tag)
        while not pending.done():
            if (left := ops._outstanding(pending._handle)) >= 0:
                bar.update(max(0, total - left - bar.n))
            time.sleep(0.02)
        pending.wait()
        bar.update(total - bar.n)


@logged
def save(tensors: Tensors, path: PathLike, *, packed: bool = False) -> None:
    """Write resident or paused tensors as one safetensors file, which appears whole or not at all.

    Args:
        tensors: A dict of tensors, or a module. Of a module it writes what `state_dict` has, and
            tied weights only under their first name.
        path: The file, or a folder that is to get `model.safetensors`. A path that ends with a
            slash is a folder, and is created if it is missing.
        packed: Write tms's lossless packed format, which only `load` reads.
    """
    if isinstance(tensors, torch.nn.Module):
        if problem := other_state(tensors):
            raise ValueError(f"tms: {problem}. To save only the tensors, pass them in a dict")
        named = {names[0]: tensor for tensor, names in saved_state(tensors)}
    else:
        _require_only_tensors(tensors)
        named = by_name(Search(host_counters=True)(tensors))
    for name, tensor in named.items():
        if parts_of(tensor):
            raise ValueError(
                f'tms: cannot save "{name}", which is a {type(tensor).__name__}; '
                "safetensors holds only plain tensors"
            )
    file = Path(path).expanduser()
    if os.fspath(path).endswith("/"):
        file.mkdir(parents=True, exist_ok=True)
    if file.is_dir():
        plain, small = file / "model.safetensors", file / "model.safetensors.packed"
        file, other = (small, plain) if packed else (plain, small)
        if other.exists():
            raise ValueError(
                f"tms: {other} exists, and a folder with both forms cannot be loaded. "
                "Delete that file, or save to another folder"
            )
    file.parent.stat()  # A missing folder is a FileNotFoundError.
    ops.save(named, os.fsencode(file), bool(packed))


def _require_only_tensors(source: object, name: object = "") -> None:
    if isinstance(source, Mapping):
        for key, value in source.items():
            _require_only_tensors(value, key)
    elif isinstance(source, list | tuple):
        for value in source:
            if isinstance(value, Mapping):
                _require_only_tensors(value)
    elif name and isinstance(source, int | float | str | bytes):
        raise ValueError(f'tms: cannot save "{name}"; safetensors holds only tensors')
