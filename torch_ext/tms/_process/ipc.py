"""Sending a tensor that is in a tag to another process."""

import multiprocessing.queues
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from .._access.methods import Trigger, handles
from .._base.library import ops, unseen

_Storage: Any = torch._C.StorageBase


class Ticket(bytes):
    """Unpickling one imports tms, which the receiver needs in order to map the tensor."""


def _is_feeding_a_queue() -> bool:
    """`Queue.put` returns before this thread sends, and an error here would lose the message."""
    feed = multiprocessing.queues.Queue._feed  # type: ignore[attr-defined]
    return getattr(threading.current_thread(), "_target", None) is feed


def _share(storage: torch.UntypedStorage, share: Callable[[torch.UntypedStorage], Any]) -> Any:
    with ExitStack() as stack:
        stack.callback(unseen, ops._end, unseen(ops._begin_hold, storage))
        if _is_feeding_a_queue() and unseen(ops._paused_tag, storage):
            unseen(ops._open_for_sharing, storage, True)
            stack.callback(unseen, ops._open_for_sharing, storage, False)
        return share(storage)


@handles(_Storage._share_fd_cpu_, Trigger.ALWAYS)
def _share_by_descriptor(storage: torch.UntypedStorage) -> Any:
    return _share(storage, _Storage._share_fd_cpu_)


@handles(_Storage._share_filename_cpu_, Trigger.ALWAYS)
def _share_by_name(storage: torch.UntypedStorage) -> Any:
    return _share(storage, _Storage._share_filename_cpu_)


@handles(_Storage._share_cuda_, Trigger.ALWAYS)
def _share_with_ticket(storage: torch.UntypedStorage) -> Any:
    device, handle, *rest = _share(storage, _Storage._share_cuda_)
    is_ours = handle is not None and handle.startswith(b"tms-ipc-")
    # SGLang's unpickler refuses classes that it does not know. Its workers import the stand-in.
    return device, Ticket(handle) if is_ours and "sglang" not in sys.modules else handle, *rest
