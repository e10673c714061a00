"""Giving memory back and taking it again. Every wait here releases the GIL."""

import gc
import os
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, Literal

import torch

from . import _strays
from ._arguments import Tags, tag_names
from ._completions import call_when_over, until_over
from ._library import ops
from ._logs import forward_log, logged


@dataclass(frozen=True)
class Report:
    """What a pause, a resume or a swap did."""

    bytes: int
    """Live bytes that were paused or resumed."""
    bytes_copied: int
    """Bytes that went to or came from backups."""
    seconds: float


_NOTHING = Report(0, 0, 0.0)


@logged
def pause(*tags: Tags) -> Report:
    """Wait for queued work, back `tags` up and give their memory back.

    Each argument is a tag or a list of tags. No arguments means all tags, but an empty list means
    none. If a backup fails, the tags stay resident.
    """
    names = tag_names(*tags)
    _strays.check_before_pause(names if tags else None)
    return Report(*ops.pause_tags(names)) if names or not tags else _NOTHING


@logged
def resume(*tags: Tags) -> Report:
    """Map `tags` at their old addresses and restore their contents. It takes what `pause` takes.

    Raises:
        torch.OutOfMemoryError: There is no room. The tags stay paused.
    """
    names = tag_names(*tags)
    return Report(*ops.resume_tags(names)) if names or not tags else _NOTHING


@logged
def swap(pause: Tags = (), resume: Tags = ()) -> Report:
    """Pause and resume at once. The two sides need not fit in memory together."""
    leaving, arriving = tag_names(pause), tag_names(resume)
    _strays.check_before_pause(leaving)
    return Report(*ops.swap_tags(leaving, arriving))


class Pending:
    """A resume that may not have finished. Dropping the handle does not stop the resume.

    In a coroutine, `await pending` does what `wait` does, without blocking the event loop.
    """

    def __init__(self, handle: torch.ScriptObject | None) -> None:
        self._handle = handle

    def done(self) -> bool:
        """Whether `wait` would return at once."""
        return self._handle is None or bool(ops.is_done(self._handle))

    @logged
    def wait(self) -> Report:
        """Wait until the data is usable, and raise what `resume` would have."""
        return _NOTHING if self._handle is None else Report(*ops.wait(self._handle))

    def wait_stream(self, stream: torch.Stream | None = None) -> None:
        """Hold later work on `stream`, by default the current one, until the data is usable.

        The caller waits only for the host's part of the resume, which for a retained host backup
        is the mapping.
        """
        if self._handle is None or (stream is None and not torch.cuda.is_initialized()):
            self.wait()
        else:
            ops.wait_stream(self._handle, stream or torch.cuda.current_stream())

    def __await__(self) -> Generator[Any, None, Report]:
        if not self.done():
            yield from until_over(self._subscribe).__await__()
        return self.wait()

    def _subscribe(self, token: int) -> None:
        ops._notify_resumed(self._handle, token)

    def _log_any_failure(self) -> None:
        try:
            ops.wait(self._handle)
        except Exception:
            forward_log()


def resume_async(*tags: Tags) -> Pending:
    """Start a resume and return at once. Later switches of these tags come after it.

    A failure is logged as a warning, whether or not anyone waits for the result.
    """
    names = tag_names(*tags)
    if tags and not names:
        return Pending(None)
    pending = Pending(ops.resume_async(names))
    call_when_over(pending._subscribe, pending._log_any_failure)
    return pending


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
    for name in names:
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
