"""Page-locking a CPU tensor where it is."""

import torch

from .._base.library import ops
from .._base.logs import logged
from .._base.tensors import Search, Tensors, unwrapped


class Pin:
    """Keeps memory alive and page-locked until you unpin it, leave its `with` block or drop it."""

    def __init__(self, tensor: Tensors) -> None:
        if torch.cuda.is_available():
            torch.cuda.init()
        self._handles = [ops.pin(part) for _, part in unwrapped(Search()(tensor))]

    def unpin(self) -> None:
        """Wait for copies in flight and give this hold up. Doing so twice is harmless."""
        for handle in self._handles:
            ops.unpin(handle)

    def __enter__(self) -> "Pin":
        return self

    def __exit__(self, *exception: object) -> None:
        self.unpin()


@logged
def pin(tensor: Tensors) -> Pin:
    """Page-lock the whole storage of a CPU tensor, or of several, with no second copy.

    - A tensor may be pinned twice, and so may neighbours that share a page. Two storages that
      overlap in part may not, and nor may a tensor that is in a tag.
    - Resizing the storage or calling `share_memory_()` moves the tensor to memory that is not
      pinned.
    - A read-only mapping, or a shared mapping of a file on disk, is pinned only for copies to a
      GPU, because Linux lets no device write to it.
    - Pinning a private mapping of a file gives the process its own copy of each page.
    """
    return Pin(tensor)
