"""Turning the use of a paused tensor into an exception."""

import functools
import sys
import threading

import torch

from ._library import ops
from ._scope import Calls, Scope


def guard() -> Scope:
    """Inside, an op on a paused tensor raises, and discarded bytes come back as 0xFF.

    It covers this thread and its backward passes. `TMS_GUARD=1` covers every Python thread.
    """
    return Calls(ops.guard_enter, ops.guard_exit)


def _guard_new_threads() -> None:
    """The profile hook is the one thing that Python runs at the start of each thread."""
    profiler = threading.getprofile()

    def arm(*event: object) -> None:
        sys.setprofile(profiler)
        ops.guard_enter()

    threading.setprofile(arm)


def _refuse_if_paused(storage: torch.UntypedStorage, verb: str) -> None:
    if storage.device.type != "meta" and (
        tag := ops._paused_tag_at(storage.data_ptr(), storage.nbytes())
    ):
        raise RuntimeError(
            f'tms: cannot {verb} a tensor of tag "{tag}", which is paused; '
            f"resume it first, or {verb} tms.read_backup(tensor)"
        )


def _refuse_to_save(storage: torch.UntypedStorage) -> None:
    """`torch.save` reads storages without an op, and asks each tagger about them first."""
    _refuse_if_paused(storage, "save")


def _refuse_to_share(method: str) -> None:
    """Sending a CPU tensor to another process copies it to shared memory, without an op."""
    share = getattr(torch.UntypedStorage, method)

    @functools.wraps(share)
    def checked(storage: torch.UntypedStorage, *args: object, **kwargs: object) -> object:
        _refuse_if_paused(storage, "share")
        return share(storage, *args, **kwargs)

    setattr(torch.UntypedStorage, method, checked)


_refuse_to_share("_share_fd_cpu_")
_refuse_to_share("_share_filename_cpu_")

# Torch sorts these by priority, and cannot break a tie.
torch.serialization.register_package(-7_463, _refuse_to_save, lambda storage, location: None)  # type: ignore[arg-type]

if ops._is_guard_requested():
    _guard_new_threads()
