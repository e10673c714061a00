"""Giving memory back and taking it again. Every wait here releases the GIL."""

import gc
import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch

from . import _strays
from ._arguments import Tags, size, tag_names
from ._completions import call_when_over, until_over
from ._library import ops
from ._logs import forward_log, logged
from ._overlap import tags_have_switched
from ._tensors import Tensors, plain_tensors


@dataclass(frozen=True)
class Report:
    """What a pause, a resume or a swap did."""

    bytes: int
    """Live bytes that were paused or resumed."""
    bytes_copied: int
    """Bytes that went to or came from backups."""
    seconds: float


_NOTHING = Report(0, 0, 0.0)


@contextmanager
def _switching(tags: list[str]) -> Iterator[None]:
    """Whether or not a switch succeeds, it may have changed its tags and written to the log."""
    try:
        yield
    finally:
        tags_have_switched(tags)
        forward_log()


def pause(*tags: Tags, nbytes: float | None = None) -> Report:
    """Wait for queued work, back `tags` up and give their memory back.

    Each argument is a tag or a list of tags. No arguments means all tags, but an empty list means
    none. If a backup fails, the tags stay resident.

    Args:
        nbytes: Free at least this much and leave the rest in place. It takes from the first tag on,
            and within a tag it takes what is used last.
    """
    names, least = tag_names(*tags), None if nbytes is None else size(nbytes)
    if tags and not names:
        return _NOTHING
    _strays.check_before_pause(names if tags else None)
    with _switching(names):
        return Report(*ops.pause_tags(names, least))


def resume(*tags: Tags) -> Report:
    """Map `tags` at their old addresses and restore their contents. It takes tags as `pause` does.

    Raises:
        torch.OutOfMemoryError: There is no room. The tags stay paused.
    """
    names = tag_names(*tags)
    with _switching(names):
        return Report(*ops.resume_tags(names)) if names or not tags else _NOTHING


def swap(pause: Tags = (), resume: Tags = ()) -> Report:
    """Pause and resume at once. The two sides need not fit in memory together."""
    leaving, arriving = tag_names(pause), tag_names(resume)
    _strays.check_before_pause(leaving)
    with _switching(leaving + arriving):
        return Report(*ops.swap_tags(leaving, arriving))


class Pending:
    """A resume or a swap that may not have finished. Dropping the handle does not stop it.

    In a coroutine, `await pending` does what `wait` does, without blocking the event loop.
    """

    def __init__(self, handle: torch.ScriptObject, tags: Iterable[str] = ()) -> None:
        self._handle, self._tags = handle, list(tags)

    def done(self) -> bool:
        """Whether `wait` would return at once."""
        return bool(ops.is_done(self._handle))

    def wait(self) -> Report:
        """Wait until the data is usable, and raise what `resume` would have."""
        with _switching(self._tags):
            return Report(*ops.wait(self._handle))

    def wait_stream(self, stream: torch.Stream | None = None) -> None:
        """Hold later work on `stream`, by default the current one, until the data is usable.

        The caller waits only until the copies are queued, which for a retained host backup takes
        as long as the mapping.
        """
        if stream is None and not torch.cuda.is_initialized():
            self.wait()
        else:
            ops.wait_stream(self._handle, stream or torch.cuda.current_stream())

    def wait_for(self, tensors: Tensors, stream: torch.Stream | None = None) -> None:
        """`wait_stream` for `tensors` alone, whose copies go ahead of the others.

        The stream is by default the current one of each tensor's device. For a CPU tensor the
        caller waits.
        """
        ops.wait_for(self._handle, plain_tensors(tensors), stream)

    def __await__(self) -> Generator[Any, None, Report]:
        if not self.done():
            yield from until_over(self._subscribe).__await__()
        return self.wait()

    def _subscribe(self, token: int) -> None:
        ops._notify_resumed(self._handle, token)


def _in_background(handle: torch.ScriptObject, tags: list[str]) -> Pending:
    pending = Pending(handle, tags)

    def log_any_failure() -> None:
        try:
            ops.wait(handle)
        except Exception:
            forward_log()

    call_when_over(pending._subscribe, log_any_failure)
    return pending


def resume_async(*tags: Tags) -> Pending:
    """Start a resume and return at once. Later switches of these tags come after it.

    A failure is logged as a warning, whether or not anyone waits for the result.
    """
    names = tag_names(*tags)
    return _in_background(ops.resume_async(names) if names or not tags else ops.wake([]), names)


def swap_async(pause: Tags = (), resume: Tags = ()) -> Pending:
    """Start a swap and return at once, as `resume_async` does."""
    leaving, arriving = tag_names(pause), tag_names(resume)
    _strays.check_before_pause(leaving)
    with _switching(leaving + arriving):
        return _in_background(ops.swap_async(leaving, arriving), leaving + arriving)


@logged
def remove(tag: Tags) -> None:
    """Forget a tag that has no tensors, or a list of them, and give back all that it holds.

    Raises:
        RuntimeError: The tag has tensors, a lease or an open region. It stays as it is.
    """
    names = tag_names(tag)
    # A model that was deleted a moment ago often lives on in a reference cycle.
    if sum(ops.stats(name)["live_bytes"] for name in names):
        gc.collect()
    # A tag that cannot go fails first, so that the others stay too.
    for name in sorted(names, key=lambda name: ops.stats(name)["live_bytes"] == 0):
        ops.remove(name)
        _strays.forget(name)


@logged
def empty_cache() -> None:
    """Give back the memory that no tensor uses, in every tag, on the CPU too."""
    ops.empty_cache()


def configure(
    *,
    disk_backup_dir: str | os.PathLike[str] | None = None,
    packing: Literal["auto", "on", "off"] | None = None,
) -> None:
    """Override `TMS_DISK_BACKUP_DIR` and `TMS_PACKING`. What is not given stays as it is."""
    directory = None if disk_backup_dir is None else os.fsencode(disk_backup_dir)
    ops.configure(directory, None if packing is None else str(packing))
