"""Reading one paused tensor."""

import torch

from .._base.library import ops
from .._base.logs import logged
from .._base.tensors import parts_of, plain_tensors, rebuilt
from .._regions.regions import outside
from .copy import copy_state


@logged
def read_backup(tensor: torch.Tensor, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """A paused tensor's contents, copied from its backup into `out` or into a new CPU tensor.

    It copies as `copy_state` does, but keeps the staging for its next call, until the next switch
    or `empty_cache`. A wrapper subclass comes back as a wrapper of the same class.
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
    return rebuilt(tensor, parts) if parts else torch.empty_like(tensor, device="cpu")
