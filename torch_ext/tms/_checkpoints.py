"""Loading safetensors into a tag, and saving tensors that may be paused."""

import os
import time
from pathlib import Path
from typing import TypeAlias

import torch

from . import _switching
from ._arguments import Device, device_of, tag_name
from ._filling import Filling, saved_state
from ._library import ops
from ._logs import logged
from ._tensors import Search, Tensors, by_name, parts_of

PathLike: TypeAlias = str | os.PathLike[str]


@logged
def load(
    path: PathLike,
    tag: str,
    *,
    into: torch.nn.Module | None = None,
    device: Device = None,
    paused: bool = False,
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
        progress: Show a progress bar, which needs tqdm.

    Raises:
        ValueError: The files are not a whole checkpoint, or do not match the module. It lists what
            does not match, and the module stays as it is.
    """
    tag, path = tag_name(tag), Path(path).expanduser()
    path.stat()
    filling = None if into is None else Filling(into)
    target = device_of(device) or (filling and filling.gpu)
    is_new = tag not in ops.tags()
    tensors: dict[str, torch.Tensor] = ops._place_checkpoint(os.fsencode(path), tag, target)
    try:
        if filling:
            filling.match(tensors, tag, paused=paused)
        if not paused:
            _resume(tag, progress)
    except BaseException:
        tensors.clear()
        if is_new and not ops.stats(tag)["live_bytes"]:
            ops.remove(tag)
        raise
    if filling:
        filling.apply(tensors, tag)
    if paused:
        _switching.pause(tag)
    return tensors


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
        path: The file, or a folder that is to get `model.safetensors`.
        packed: Write tms's lossless packed format, which only `load` reads.
    """
    if isinstance(tensors, torch.nn.Module):
        named = {names[0]: tensor for tensor, names in saved_state(tensors)}
    else:
        named = by_name(Search(host_counters=True)(tensors))
    for name, tensor in named.items():
        if parts_of(tensor):
            raise ValueError(
                f'tms: cannot save "{name}", which is a {type(tensor).__name__}; '
                "safetensors holds only plain tensors"
            )
    path = Path(path).expanduser()
    path.parent.stat()
    ops.save(
        named, os.fsencode(path / "model.safetensors" if path.is_dir() else path), bool(packed)
    )
