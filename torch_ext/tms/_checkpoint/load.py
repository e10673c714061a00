"""Loading safetensors into a tag."""

import errno
import gc
import os
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

import torch

from .._access.replay import check_replays
from .._base.arguments import Device, device_of, tag_name
from .._base.library import ops
from .._base.logs import logged
from .._overlap.overlap import tags_have_switched
from .._switching import switching
from .filling import Filling
from .interrupts import run_to_its_end, wait_or_cancel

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

    With `into`, the module gets all of the checkpoint or none of it:

    - Weights that are in the tag already keep their addresses. A paused module takes the checkpoint
      as its new backup. A resident one needs room for a second copy during the call, and gets an
      ordinary backup. An offloaded or a sharded module is refused.
    - Names are read as the module's library reads them, and without the prefixes of wrappers.
    - What only the library's loader can get right is refused, also with `strict=False`: tensors
      that it fuses or splits, tied weights that differ in the checkpoint, quantized weights whose
      scales would be left out, and a quantized module.
    - Tied weights stay tied, and the checkpoint needs only one of their names. Two parameters that
      only share their data become separate.
    - The module keeps its dtypes, except for the layers that its library keeps in fp32. A tensor of
      another dtype is converted and gets an ordinary backup, but not by a paused load.
    - Buffers that no checkpoint has move into the tag too. Parameters on the meta device are
      replaced by new objects, so make an optimizer after the load.
    - Tensors that the module does not take leave gaps, which count in `resident_bytes`.

    Args:
        path: A file, the index of a sharded checkpoint, or a folder, which may be a model's folder
            in the hub's cache. A folder with several checkpoints must have one of the usual names.
            A header may have up to 100 MB.
        into: A module that is to get the tensors as its parameters and buffers.
        device: By default the device on which `tag` has the module, or else the module's GPU, or
            else the current GPU if there is one, or else the CPU.
        paused: Read only the headers, and pause the tag. Otherwise the load resumes the tag.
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
    filling = None if into is None else Filling(into, tag, strict=strict, paused=paused)
    target = ops._one_device(device_of(device) or (filling and filling.device))

    def work(is_interrupted: threading.Event) -> dict[str, torch.Tensor]:
        tensors = ops._place_checkpoint(os.fsencode(path), tag, target)
        if filling:
            filling.match(tensors, target, is_interrupted)
        overwrites = filling is not None and filling.overwrites
        with _progress_bar(tag, is_shown=progress and not paused) as show:
            if filling and overwrites:
                if paused:
                    switching.pause(tag)
                filling.overwrite(is_interrupted)
            elif not paused:
                resume(tag, is_interrupted, show)
        tensors = filling.apply() if filling else tensors
        if paused:
            switching.pause(tag)
        elif overwrites:
            switching.resume(tag)
        return tensors

    with removing_if_unused(tag):
        try:
            tensors = run_to_its_end(work)
        finally:
            if filling:
                filling.close()
    check_replays(tag, target)
    return tensors


@contextmanager
def removing_if_unused(tag: str) -> Iterator[None]:
    """If the body fails, a tag that it has made goes again, unless a tensor has stayed in it."""
    is_new = tag not in ops.tags()
    try:
        yield
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)
        if is_new and tag in ops.tags():
            if ops.stats(tag)["live_bytes"]:
                gc.collect()
            if not ops.stats(tag)["live_bytes"]:
                switching.remove(tag)
        raise


def resume(
    tag: str,
    is_interrupted: threading.Event,
    on_progress: Callable[[int], object] = lambda left: None,
) -> None:
    """`tms.resume`, except that it can be stopped."""
    try:
        wait_or_cancel(ops.resume_async([tag]), is_interrupted, on_progress)
    finally:
        tags_have_switched([tag])


@contextmanager
def _progress_bar(tag: str, *, is_shown: bool) -> Iterator[Callable[[int], object]]:
    """Gives a function that is to hear of the bytes that have yet to arrive."""
    if not is_shown:
        yield lambda left: None
        return
    from tqdm.auto import tqdm

    total = ops.stats(tag)["paused_bytes"]
    with tqdm(desc=f"Loading {tag}", total=total, unit="B", unit_scale=True) as bar:
        yield lambda left: bar.update(max(0, total - left - bar.n))
        bar.update(total - bar.n)
