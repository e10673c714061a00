"""Pausing and resuming on all ranks or on none.

The ranks agree through the group's store. A collective would need GPU memory, and the likeliest
failure is that there is none.
"""

import itertools
import json
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ._base.arguments import Tags, tag_names
from ._inspection import queries
from ._switching import switching
from ._switching.switching import Report

__all__ = ["pause", "resume"]

T = TypeVar("T")

_ERRORS: list[type[Exception]] = [torch.OutOfMemoryError, ValueError, TypeError]
_ABANDONED = "abandoned"
_MISSING = "tms: a rank has died, or did not come in time"


def pause(
    *tags: Tags, group: "dist.ProcessGroup | None" = None, timeout: float | None = None
) -> Report:
    """`tms.pause` on every rank of `group`, each with its own tags, or on none.

    If one rank fails, all raise the same error and resume what they paused; what was discarded by
    then is lost. Every rank must make every call. They agree through the group's store, which needs
    no GPU memory. A wait for the others ends after `timeout` seconds, by default the store's, and a
    rank that arrives later fails too.
    """
    return _switch("pause", tags, _Rendezvous(group, timeout))


def resume(
    *tags: Tags, group: "dist.ProcessGroup | None" = None, timeout: float | None = None
) -> Report:
    """`tms.resume` on every rank of `group`. If one fails, all pause again and raise its error."""
    return _switch("resume", tags, _Rendezvous(group, timeout))


def _switch(verb: str, tags: tuple[Tags, ...], rendezvous: "_Rendezvous") -> Report:
    pauses = verb == "pause"
    do = switching.pause if pauses else switching.resume
    undo = switching.resume if pauses else switching.pause
    names: list[str] = []

    def changing() -> list[str]:
        names.extend(tag_names(*tags) if tags else queries.tags())
        return [tag for tag in names if queries.is_paused(tag) != pauses]

    # Nothing is discarded until every rank is here, with tags that it knows.
    changed = rendezvous.agree(verb, changing)
    try:
        return rendezvous.agree(verb, lambda: do(names))
    except BaseException as error:
        failure = error
    try:
        rendezvous.agree(f"undo its {verb}", lambda: undo(changed))
    except Exception as second:
        raise _kind(failure)(f"{failure}\nThe ranks may now differ. {second}") from failure
    raise failure


def _kind(error: BaseException) -> type[Exception]:
    return next((kind for kind in _ERRORS if isinstance(error, kind)), RuntimeError)


class _Rendezvous:
    """The ranks' agreements during one call. Each is decided once, for latecomers too."""

    def __init__(self, group: "dist.ProcessGroup | None", timeout: float | None) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError("tms: call torch.distributed.init_process_group first")
        if dist.get_rank(group) < 0:
            raise ValueError(f"tms: rank {dist.get_rank()} is not in this group")
        members = group or dist.distributed_c10d._get_default_group()
        store: Any = members.get_group_store()
        self._store, self._rank, self._size = store, members.rank(), members.size()
        self._timeout = store.timeout if timeout is None else timedelta(seconds=timeout)
        call = store.add(f"tms/calls/{self._rank}", 1)
        self._names = (f"tms/{call}/{number}" for number in itertools.count())
        self._is_abandoned = False

    def agree(self, verb: str, step: Callable[[], T]) -> T:
        """Returns what `step` did, or raises the error of the lowest rank where it failed."""
        own, results = None, []
        try:
            results.append(step())
        except BaseException as error:
            own = error
        report = [dist.get_rank(), verb, own and [_kind(own).__name__, str(own) or repr(own)]]
        line = json.dumps(report)
        reports = [line] if self._is_abandoned else self._exchange(line)
        if own and not isinstance(own, Exception):
            raise own
        everyone = sorted(map(json.loads, reports))
        for rank, its_verb, failure in everyone:
            if its_verb != everyone[0][1]:
                first = f"rank {everyone[0][0]} wants to {everyone[0][1]}"
                raise RuntimeError(f"tms: {first}, and rank {rank} to {its_verb}")
            if failure:
                kind = next(
                    (known for known in _ERRORS if known.__name__ == failure[0]), RuntimeError
                )
                raise kind(f"tms: rank {rank} could not {verb}: {failure[1]}") from own
        return results[0]

    def _exchange(self, line: str) -> list[str]:
        """Gathers one line from each rank.

        The last rank to arrive publishes the result, and a rank that times out publishes a failure.
        """
        store, name, self._is_abandoned = self._store, next(self._names), True
        keys = [f"{name}/{key}" for key in ("lines", "came", "verdict", "left", "all left")]
        lines, came, verdict, left, all_left = keys
        try:
            store.append(lines, line + "\n")
            if store.add(came, 1) == self._size:
                store.compare_set(verdict, "", store.get(lines).decode())
            with suppress(RuntimeError):
                store.wait([verdict], self._timeout)
            everyone: str = store.compare_set(verdict, "", _ABANDONED).decode()
        except RuntimeError as error:
            raise RuntimeError(_MISSING) from error
        if everyone == _ABANDONED:
            raise RuntimeError(_MISSING)
        self._is_abandoned = False

        with suppress(RuntimeError):
            if store.add(left, 1) == self._size:
                store.set(all_left, "")
            # The first rank may be the store's host, and must not exit while others read.
            if self._rank == 0:
                store.wait([all_left], store.timeout)
                for key in keys:
                    store.delete_key(key)
        return everyone.splitlines()
