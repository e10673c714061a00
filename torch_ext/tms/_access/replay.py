"""Checking a CUDA graph's memory before each replay, which runs no op.

Torch has no hook for a capture or a replay, so their methods are wrapped while a GPU has tags.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

import torch

from .._base.library import ops, unseen
from .._base.patches import Patch, wrap

_uses: WeakKeyDictionary[torch.cuda.CUDAGraph, torch.ScriptObject] = WeakKeyDictionary()


def _begin(original: Callable[..., Any], graph: Any, /, *args: Any, **kwargs: Any) -> Any:
    uses = unseen(ops._begin_capture)
    result = original(graph, *args, **kwargs)
    _uses[graph] = uses
    return result


def _end(original: Callable[..., Any], graph: Any, /, *args: Any, **kwargs: Any) -> Any:
    if graph in _uses and not unseen(ops._end_capture, _uses[graph]):
        del _uses[graph]
    return original(graph, *args, **kwargs)


def _replay(original: Callable[..., Any], graph: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (uses := _uses.get(graph)) is not None:
        unseen(ops._before_replay, uses)
    return original(graph, *args, **kwargs)


@Patch
def _checks(undo: ExitStack) -> None:
    wrap(undo, torch.cuda.CUDAGraph, "capture_begin", _begin)
    wrap(undo, torch.cuda.CUDAGraph, "capture_end", _end)
    wrap(undo, torch.cuda.CUDAGraph, "replay", _replay)


def check_replays(tag: str, device: torch.device | None) -> None:
    """Says that `tag` may get memory on `device`, which by default is the GPU if there is one."""
    if torch.cuda.is_available() if device is None else device.type == "cuda":
        _checks.use(tag)


def forget(tag: str) -> None:
    _checks.release(tag)
