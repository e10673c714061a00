"""Keeping the tags and the models that are in use resident, within a budget."""

import asyncio
import math
import time
from typing import Any, overload

import torch

from .._base.arguments import Device, Size, device_of, size, tag_names
from .._base.library import ops
from .._base.logs import forward_log, logged
from .._overlap.overlap import release_abandoned_leases, tags_have_switched
from .._switching.completions import until_over
from . import served
from .lease import AsyncLease, Lease
from .newcomer import Newcomer, ample_room, is_model
from .subclass import served_of

_SLICE_SECONDS = 0.05
"""A wait is cut into slices, because Python handles signals between calls."""


class Residency:
    """Keeps the tags that are in use resident, and the least recently used paused.

    It manages each tag that you name in one of its methods, each of which takes a tag or a list of
    tags. A managed tag with no lease and no open region may be evicted at any moment. A model that
    you `add` takes its own lease for each call, and stands for all its tags in these methods.

    Args:
        budget_bytes: The most `resident_bytes` that its tags may have on each device, in pages of 2
            MiB. Activations and a swap's staging of at most 288 MiB lie outside it. A direct
            `resume`, a tag that grows or is added while resident, or memory that another process
            maps can exceed it until idle tags have been evicted.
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
            residency and its leases, and its tags then no longer count. A tag counts for the
            member that has last added it or had to ask for it.
    """

    def __init__(
        self,
        budget_bytes: Size,
        *,
        device: Device = None,
        idle_timeout: float | None = None,
        host_budget_bytes: Size | None = None,
        partial: bool = False,
        shared: str | None = None,
    ) -> None:
        if not isinstance(shared, str | None):
            raise TypeError(f"tms: `shared` takes a name, not {type(shared).__name__}")
        host = None if host_budget_bytes is None else size(host_budget_bytes)
        self._budget, self._device = size(budget_bytes), device_of(device)
        self._handle = ops.residency(
            self._budget, self._device, idle_timeout, host, bool(partial), shared
        )
        self._is_shared, self._is_closed = shared is not None, False
        self._named: set[str] = set()

    def use(self, tag: Any, *, timeout: float | None = None, overlap: bool = False) -> Lease:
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
        tags, seconds = _tags_named_by(tag), _seconds(timeout)
        handle = ops.residency_request_all(self._handle, tags, 0, bool(overlap))
        try:
            if not self._is_hit(handle, tags) and not _wait(handle, seconds):
                raise _timed_out(handle, tags, timeout)
        except BaseException:
            ops.lease_release(handle)
            raise
        return _granted(handle, tags)

    def use_async(
        self, tag: Any, *, timeout: float | None = None, overlap: bool = False
    ) -> AsyncLease:
        """`use` for asyncio, which never blocks the event loop. Write `async with` before it.

        A task that is cancelled gives up its place in the queue, or its lease.
        """
        tags, seconds = _tags_named_by(tag), _seconds(timeout)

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
            served.warn_of_strays(tags)
        return is_hit

    def prefetch(self, tag: Any) -> None:
        """Resume `tag` in the background, once no one is waiting, if idle tags can make room."""
        ops.residency_prefetch_all(self._handle, _tags_named_by(tag))

    @overload
    def add(self, tag: str | list[str], *, may_discard: bool = False) -> None: ...

    @overload
    def add(self, tag: Any, *, may_discard: bool = False) -> str: ...

    @logged
    def add(self, tag: Any, *, may_discard: bool = False) -> str | None:
        """Manage a tag without resuming it, or serve a module or a pipeline and return its tag.

        Each call of a served model, on any thread, waits for room, wakes the model and holds a
        lease until it ends. That covers `forward`, `generate`, `save_pretrained`,
        `load_state_dict`, casts, copying, pickling and the public methods that the architecture or
        your own classes define. It also covers the parts that have a `from_pretrained`, such as an
        encoder or the base of a PEFT model. For anything else, such as a backward pass or
        `resize_token_embeddings`, take a lease with `use`, or with `use_async` for an `async`
        method. A call has no timeout, but one inside a call of another model raises if the two
        cannot fit.

        What an adopted module has got since, such as a LoRA, joins that module's tag. Other tensors
        that are in no tag get a new one, which is named after the model. It starts paused, unless
        the budget has ample room for every tag at once. A model that shares a part with another
        needs the whole tag of that part as well as its own.

        Until it is removed, the model has a subclass of its class as its type, and keeps the
        residency alive. Its copies are ordinary models. Adding it to another residency takes it
        out of this one, as `remove` does. `torch.compile(model)` compiles whole, but a compiled
        function that calls the model has a graph break there.

        Args:
            may_discard: A tag with no backup is evicted only if this is true. A change in
                `tms.stats(tag)["pauses"]` then tells you to fill it again. For a model, it does not
                apply to a tag that another served model needs.

        Raises:
            torch.OutOfMemoryError: It can never fit.
        """
        if not is_model(tag):
            self._manage(tag_names(tag), may_discard)
            return None
        if self._is_closed:
            raise RuntimeError("tms: the residency has been closed")
        newcomer = Newcomer(tag)
        newcomer.require_place(self._device, self._budget)
        tags = newcomer.adopt(self._spare_bytes())
        shared = served.tags_of_others(tag, self._handle)
        own = [name for name in tags if name not in shared]
        self._manage(own if may_discard else tags, may_discard)
        served.serve(newcomer.models, self._handle, tags)
        return (own or tags)[0]

    def _manage(self, tags: list[str], may_discard: bool) -> None:
        for tag in tags:
            ops.residency_add(self._handle, tag, may_discard)
            served.warn_of_strays([tag])

    def _spare_bytes(self) -> int:
        """The part of the budget that would be free even if every tag were resident."""
        live = ops.stats(None)["live_bytes"]
        return 0 if self._is_shared else self._budget - ample_room(live, len(ops.tags()))

    def remove(self, tag: Any) -> None:
        """Stop managing a tag or serving a model. Leases stay good, and waits for the tag fail.

        The tag stays as it is, which may be paused, and its models are ordinary models again.
        Removing a model leaves the residency any tag that another served model needs.
        """
        for name in served.withdraw(tag, self._handle) if is_model(tag) else tag_names(tag):
            served.withdraw_all(self._handle, name)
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
        """Fail all waits and stop. Tags stay as they are, and leases stay good.

        The models that it has served are ordinary models again.
        """
        self._is_closed = True
        ops.residency_close(self._handle)
        served.withdraw_all(self._handle)
        tags_have_switched(None)

    def __enter__(self) -> "Residency":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _granted(handle: torch.ScriptObject, tags: list[str]) -> Lease:
    tags_have_switched(tags)
    return Lease(handle, tags)


def _tags_named_by(tag: Any) -> list[str]:
    if isinstance(tag, list | tuple) and any(map(is_model, tag)):
        return list(dict.fromkeys(name for item in tag for name in _tags_named_by(item)))
    if isinstance(tag, str) or not is_model(tag):
        return tag_names(tag)
    if (own := served_of(tag)) is None:
        raise ValueError(f"tms: this {type(tag).__name__} is not served; add it first")
    return own.tags()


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
