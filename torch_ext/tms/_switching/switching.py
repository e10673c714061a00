"""Giving memory back and taking it again. Every wait here releases the GIL."""

import atexit
import gc
import operator
import os
import threading
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from typing import Any, Literal

import torch

from .._access import replay
from .._access.methods import storage_of, tags_with_addresses
from .._adopt import adopted, exports
from .._adopt.adopt import keep_unsharded_copies, move_strays
from .._base.arguments import Size, Tags, size, tag_names
from .._base.library import ops, unseen
from .._base.logs import forward_log, logged, warn
from .._base.tensors import Tensors, plain_tensors
from .._overlap.overlap import release_abandoned_leases, tags_have_switched
from .._regions import missed_weights
from .completions import call_when_over, until_over


@dataclass(frozen=True)
class Report:
    """What a pause, a resume or a swap did."""

    bytes: int
    """Live bytes that were paused or resumed."""
    bytes_copied: int
    """Bytes that went to or came from backups."""
    seconds: float

    def __add__(self, other: "Report") -> "Report":
        return Report(*map(operator.add, astuple(self), astuple(other)))


_NOTHING = Report(0, 0, 0.0)


@contextmanager
def _switching(tags: list[str]) -> Iterator[None]:
    """Whether or not a switch succeeds, it may have changed its tags and written to the log."""
    try:
        yield
    finally:
        if ops._take_search_request():
            # Compiled code makes tensors without an op, and the pause has not sealed those.
            for tensor in exports.all_tensors():
                unseen(ops._note_storage, storage_of(tensor))
        tags_have_switched(tags)
        forward_log()


def _before_pause(tags: list[str] | None) -> list[adopted.Adoption]:
    """Returns the adoptions of `tags`. None is all tags."""
    release_abandoned_leases()
    exports.release()
    keep_unsharded_copies()
    adoptions = adopted.adoptions_of(tags)
    missed_weights.check_before_pause(tags, lambda: adopted.modules_of(adoptions))
    return adoptions


def _pause_strays(
    strays: dict[str, list[torch.Tensor]], adoptions: list[adopted.Adoption]
) -> Report:
    """Moves strays into their tags, which are paused, and pauses them too."""
    report = _NOTHING
    for tag, tensors in strays.items():
        move_strays(tensors, tag, adoptions)
        report += Report(*ops.pause_tags([tag]))
    return report


def _pause_first_if_strayed(leaving: list[str], arriving: list[str]) -> Report:
    """Strays can move only once their tags are paused, and a swap may need their room."""
    adoptions = _before_pause(leaving)
    is_valid = bool(adoptions) and set(arriving) <= set(ops.tags()) - set(leaving)
    if not is_valid or not (strays := adopted.find_strays(adoptions)):
        return _NOTHING
    return Report(*ops.pause_tags(leaving)) + _pause_strays(strays, adoptions)


def pause(*tags: Tags, nbytes: Size | None = None) -> Report:
    """Wait for queued work on every stream, back `tags` up and give their memory back.

    Each argument is a tag or a list of tags. No arguments means all tags, but an empty list means
    none. Pausing a paused tag is harmless, and an unknown tag is a `ValueError`. If a backup fails,
    the tags stay resident.

    Args:
        nbytes: Free at least this much more and leave the rest in place, so that the next resume
            has less to copy. It takes from the first tag on. Within a tag it takes tensors with no
            backup first, and then those that are used last. It frees whole extents, which are up to
            a sixteenth of the tag or one large tensor. The whole tag then counts as paused.
    """
    names, least = tag_names(*tags), None if nbytes is None else size(nbytes)
    if tags and not names:
        return _NOTHING
    adoptions = _before_pause(names if tags else None)
    with _switching(names):
        if least is not None or not adoptions:
            return Report(*ops.pause_tags(names, least))
        # Looking through a large module takes about as long as an unchanged pause.
        pending = ops._start_pause(names, [])
        try:
            strays = adopted.find_strays(adoptions)
        finally:
            report = Report(*ops.wait(pending))
        return report + _pause_strays(strays, adoptions)


def resume(*tags: Tags) -> Report:
    """Map `tags` at their old addresses and restore their contents. It takes tags as `pause` does.

    Raises:
        torch.OutOfMemoryError: There is no room. The tags stay paused.
    """
    names = tag_names(*tags)
    with _switching(names):
        return Report(*ops.resume_tags(names)) if names or not tags else _NOTHING


def swap(pause: Tags = (), resume: Tags = ()) -> Report:
    """Pause and resume at once, copying both ways. The two sides need not fit together."""
    leaving, arriving = tag_names(pause), tag_names(resume)
    with _switching(leaving + arriving):
        first = _pause_first_if_strayed(leaving, arriving)
        return first + Report(*ops.swap_tags(leaving, arriving))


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
        _unwaited.discard(self)
        with _switching(self._tags):
            return Report(*ops.wait(self._handle))

    def wait_stream(self, stream: torch.Stream | None = None) -> None:
        """Hold later work on `stream`, by default the current one, until the data is usable.

        The caller waits only until the copies are queued. That takes a few milliseconds with a
        retained host backup, and otherwise nearly as long as the copies.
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
        _unwaited.discard(self)
        if not self.done():
            yield from until_over(self._subscribe).__await__()
        return self.wait()

    def _subscribe(self, token: int) -> None:
        ops._notify_resumed(self._handle, token)


_unwaited: set[Pending] = set()
_reporting = threading.RLock()
"""An exit waits for a warning that another thread is giving, and does not repeat it."""


def _forget_unwaited() -> None:
    global _reporting
    _reporting = threading.RLock()
    _unwaited.clear()


os.register_at_fork(after_in_child=_forget_unwaited)


def _report_failure(pending: Pending) -> None:
    """Warns if the switch has failed, unless someone is to hear of that from `wait`."""
    try:
        ops.wait(pending._handle)
    except Exception as error:
        with _reporting:
            forward_log()
            if pending in _unwaited:
                try:
                    warn(f"in the background, {str(error).removeprefix('tms: ')}")
                finally:
                    _unwaited.discard(pending)
    finally:
        _unwaited.discard(pending)


@atexit.register
def _report_failures() -> None:
    """The thread that reports a failure does not run once the interpreter has begun to exit."""
    for pending in list(_unwaited):
        _report_failure(pending)


def _in_background(handle: torch.ScriptObject, tags: list[str]) -> Pending:
    _unwaited.add(pending := Pending(handle, tags))
    call_when_over(pending._subscribe, lambda: _report_failure(pending))
    return pending


def resume_async(*tags: Tags) -> Pending:
    """Start a resume and return at once. Later switches of these tags come after it.

    Torch's ops wait for the tensors that they are given. Tensors with a `"mapped"` backup move
    before the call returns. If the resume fails before anyone has begun to wait for it, tms warns
    of the failure.
    """
    names = tag_names(*tags)
    return _in_background(ops.resume_async(names) if names or not tags else ops.wake([]), names)


def swap_async(pause: Tags = (), resume: Tags = ()) -> Pending:
    """Start a swap and return at once, as `resume_async` does."""
    leaving, arriving = tag_names(pause), tag_names(resume)
    with _switching(leaving + arriving):
        _pause_first_if_strayed(leaving, arriving)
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
        missed_weights.forget(name)
        adopted.forget(name)
        replay.forget(name)
        tags_with_addresses.discard(name)


@logged
def empty_cache() -> None:
    """Give back the memory that no tensor uses, in every tag, on the CPU too.

    It skips tags that are being switched. `torch.cuda.empty_cache()` does the same.
    """
    exports.release()
    ops.empty_cache()


def configure(
    *,
    disk_backup_dir: str | os.PathLike[str] | None = None,
    packing: Literal["auto", "on", "off"] | None = None,
) -> None:
    """Override `TMS_DISK_BACKUP_DIR` and `TMS_PACKING`. What is not given stays as it is."""
    directory = None if disk_backup_dir is None else os.fsencode(disk_backup_dir)
    ops.configure(directory, None if packing is None else str(packing))
