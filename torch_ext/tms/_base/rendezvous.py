"""Having the ranks of a group succeed or fail together.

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

T = TypeVar("T")

_ERRORS: list[type[Exception]] = [torch.OutOfMemoryError, ValueError, TypeError]
_ABANDONED = "abandoned"
_MISSING = "tms: a rank has died, or did not come in time"


def kind_of(error: BaseException) -> type[Exception]:
    return next((kind for kind in _ERRORS if isinstance(error, kind)), RuntimeError)


class Rendezvous:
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

    def agree(
        self, verb: str, step: Callable[[], T], describe: Callable[[T], str] = lambda result: ""
    ) -> T:
        """Returns what `step` did, or raises the error of the lowest rank where it failed.

        It is an error too if the ranks `describe` their results differently.
        """
        own, description = None, ""
        try:
            description = describe(result := step())
        except BaseException as error:
            own = error
        failure = own and [kind_of(own).__name__, str(own) or repr(own)]
        line = json.dumps([dist.get_rank(), verb, description, failure])
        reports = [line] if self._is_abandoned else self.gather(line)
        if own and not isinstance(own, Exception):
            raise own
        everyone = sorted(map(json.loads, reports))
        first_rank, first_verb, first_description, _ = everyone[0]
        first = f"tms: rank {first_rank} wants to {first_verb}"
        for rank, its_verb, its_description, its_failure in everyone:
            if its_verb != first_verb:
                raise RuntimeError(f"{first}, and rank {rank} to {its_verb}")
            if its_failure:
                name, message = its_failure
                kind = next((known for known in _ERRORS if known.__name__ == name), RuntimeError)
                raise kind(f"tms: rank {rank} could not {verb}: {message}") from own
            if its_description != first_description:
                raise ValueError(f"{first} {first_description}, and rank {rank} {its_description}")
        return result

    def gather(self, line: str) -> list[str]:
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
