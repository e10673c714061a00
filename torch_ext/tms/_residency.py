"""Letting tms decide which tags are resident."""

import asyncio
import math
import time
from collections.abc import Callable, Coroutine, Generator, Iterable
from typing import Any

import torch

from ._adopt import adopted
from ._base.arguments import Device, Tags, device_of, size, tag_names
from ._base.library import ops
from ._base.logs import forward_log, logged
from ._base.tensors import Tensors, plain_tensors
from ._overlap.overlap import release_abandoned_leases, tags_have_switched
from ._switching.completions import until_over

_SLICE_SECONDS = 0.05
"""A wait is cut into slices, because Python handles signals between calls."""


class Lease:
    """Keeps tags resident until you release it, leave its `with` block or drop it.

    Pausing a leased tag is a `RuntimeError`.
    """

    def __init__(self, handle: torch.ScriptObject, tags: Iterable[str] = ()) -> None:
        self._handle, self._tags, self._is_released = handle, list(tags), False

    def wait_for(self, tensors: Tensors, stream: torch.Stream | None = None) -> None:
        """As `Pending.wait_for`, for a lease that was asked for with `overlap=True`."""
        self._require_held()
        ops.wait_for(ops.wake(self._tags), plain_tensors(tensors), stream)

    def release(self) -> None:
        """GPU work that is queued already still finishes before any pause."""
        self._is_released = True
        ops.lease_release(self._handle)

    def _require_held(self) -> None:
        if self._is_released:
            raise RuntimeError("tms: the lease has been released; call use again for a new one")

    def __enter__(self) -> "Lease":
        self._require_held()
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


class AsyncLease:
    """A lease to come. Use it in `async with`, or await it to get the `Lease`."""

    def __init__(self, acquire: Callable[[], Coroutine[Any, Any, Lease]]) -> None:
        self._acquire = acquire
        self._leases: list[Lease] = []

    def __await__(self) -> Generator[Any, None, Lease]:
        return self._acquire().__await__()

    async def __aenter__(self) -> Lease:
        self._leases.append(lease := await self)
        return lease

    async def __aexit__(self, *exception: object) -> None:
        self._leases.pop().release()


class Residency:
    """Keeps the tags that are in use resident, and the least recently used paused.

    It manages each tag that you name in one of its methods, each of which takes a tag or a list of
    tags. A managed tag with no lease and no open region may be evicted at any moment.

    Args:
        budget_bytes: The most `resident_bytes` that its tags may have on each device, in pages of 2
            MiB. Activations and a swap's staging of at most 328 MiB lie outside it. A direct
            `resume`, a tag that grows, or memory that another process maps can exceed it until idle
            tags have been evicted.
        device: By default every CUDA device if there is one, and otherwise the CPU.
        idle_timeout: A tag that has had no lease for this many seconds is paused.
        host_budget_bytes: Beyond this much RAM, the coldest backups move to disk. One switch's
            backups can exceed it until they have moved, and misses wait meanwhile.
        partial: A request evicts only as much as it needs, and takes what a pass reaches last.
        shared: All of this user's processes that give this name, of 1 to 255 bytes, share the
            budget and one queue, and evict each other's idle tags. They must have the same budget
            and release of tms. The group has one device, by default the current GPU, which is
            matched by UUID. Tag names, `partial`, `idle_timeout`, `host_budget_bytes` and `stats`
            concern each process alone. A member leaves when it calls `close`, or drops the
            residency and its leases, and its tags then no longer count. A tag in two residencies of
            a group counts twice.
    """

    def __init__(
        self,
        budget_bytes: float,
        *,
        device: Device = None,
        idle_timeout: float | None = None,
        host_budget_bytes: float | None = None,
        partial: bool = False,
        shared: str | None = None,
    ) -> None:
        if not isinstance(shared, str | None):
            raise TypeError(f"tms: `shared` takes a name, not {type(shared).__name__}")
        host = None if host_budget_bytes is None else size(host_budget_bytes)
        self._handle = ops.residency(
            size(budget_bytes), device_of(device), idle_timeout, host, bool(partial), shared
        )
        self._named: set[str] = set()

    def use(self, tag: Tags, *, timeout: float | None = None, overlap: bool = False) -> Lease:
        """Wait until `tag` is resident. Several tags become resident together or not at all.

        Requests are served in order, except that one that fits may pass one that is waiting for a
        long lease. Ctrl-C ends a wait. A direct pause on another thread delays a miss, and so does
        a graph capture, which makes it fail after 10 seconds.

        Args:
            overlap: Return as soon as the resume has begun. Each op then waits for the tensors that
                it is given, and raises if the resume fails.

        Raises:
            TimeoutError: The wait took more than `timeout` seconds, or a process with room that is
                needed does not respond.
            torch.OutOfMemoryError: The tags can never fit. This is raised at once.
        """
        tags, seconds = tag_names(tag), _seconds(timeout)
        handle = ops.residency_request_all(self._handle, tags, 0, bool(overlap))
        try:
            if not self._is_hit(handle, tags) and not _wait(handle, seconds):
                raise _timed_out(handle, tags, timeout)
        except BaseException:
            ops.lease_release(handle)
            raise
        return _granted(handle, tags)

    def use_async(
        self, tag: Tags, *, timeout: float | None = None, overlap: bool = False
    ) -> AsyncLease:
        """`use` for asyncio, which never blocks the event loop. Write `async with` before it.

        A task that is cancelled gives up its place in the queue, or its lease.
        """
        tags, seconds = tag_names(tag), _seconds(timeout)

        async def acquire() -> Lease:
            handle = ops.residency_request_all(
                self._handle, tags, id(asyncio.current_task()), bool(overlap)
            )
            try:
                if not self._is_hit(handle, tags):
                    release_abandoned_leases()
                    limit = seconds if math.isfinite(seconds) else None
                    await until_over(lambda token: ops._notify_leased(handle, token), limit)
                    forward_log()
                    if not _is_granted(handle, 0.0):
                        raise _timed_out(handle, tags, timeout)
            except BaseException:
                ops.lease_release(handle)
                raise
            return _granted(handle, tags)

        return AsyncLease(acquire)

    def _is_hit(self, handle: torch.ScriptObject, tags: list[str]) -> bool:
        """Also looks for strays, unless this is a hit on known tags, which has to be quick."""
        is_hit = _is_granted(handle, 0.0)
        if not is_hit or not self._named.issuperset(tags):
            self._named.update(tags)
            _warn_of_strays(tags)
        return is_hit

    def prefetch(self, tag: Tags) -> None:
        """Resume `tag` in the background, once no one is waiting, if idle tags can make room."""
        ops.residency_prefetch_all(self._handle, tag_names(tag))

    def add(self, tag: Tags, *, may_discard: bool = False) -> None:
        """Manage `tag` without resuming it.

        A tag with no backup is evicted only if `may_discard`. A change in
        `tms.stats(tag)["pauses"]` then tells you to fill it again.
        """
        for name in tag_names(tag):
            ops.residency_add(self._handle, name, may_discard)
            _warn_of_strays([name])

    def remove(self, tag: Tags) -> None:
        """Stop managing `tag`, which stays as it is. Its leases stay good, and its waits fail."""
        for name in tag_names(tag):
            ops.residency_remove(self._handle, name)
            self._named.discard(name)
            tags_have_switched([name])

    @logged
    def stats(self) -> dict[str, int]:
        """Its current `resident_bytes`, `leases` and `waiting`, and what it has done.

        The counts are of `hits`, `misses`, `resumes`, `evictions` and `spills`.
        """
        return dict(ops.residency_stats(self._handle))

    @logged
    def close(self) -> None:
        """Fail all waits and stop. Tags stay as they are, and leases stay good."""
        ops.residency_close(self._handle)
        tags_have_switched(None)

    def __enter__(self) -> "Residency":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _warn_of_strays(tags: list[str]) -> None:
    cause = "a Residency cannot move tensors that may be in use; adopt the module again"
    adopted.find_strays(adopted.adoptions_of(tags), cause)


def _granted(handle: torch.ScriptObject, tags: list[str]) -> Lease:
    tags_have_switched(tags)
    return Lease(handle, tags)


def _seconds(timeout: float | None) -> float:
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"tms: a timeout must be 0 or more, not {timeout}")
    return math.inf if timeout is None else timeout


def _timed_out(handle: torch.ScriptObject, tags: list[str], timeout: float | None) -> TimeoutError:
    names = " and ".join(f'"{tag}"' for tag in tags)
    return TimeoutError(
        f"tms: tag {names} was not resident within {timeout} s; {ops._lease_obstacles(handle)}"
    )


def _is_granted(handle: torch.ScriptObject, seconds: float) -> bool:
    is_granted, timeout = ops._lease_wait(handle, seconds)
    if timeout:
        raise TimeoutError(timeout)
    return bool(is_granted)


@logged
def _wait(handle: torch.ScriptObject, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        release_abandoned_leases()
        if _is_granted(handle, min(left, _SLICE_SECONDS)):
            return True
    return False
