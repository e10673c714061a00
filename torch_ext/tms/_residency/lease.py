"""What a residency grants."""

from collections.abc import Callable, Coroutine, Generator, Iterable
from typing import Any

import torch

from .._base.library import ops
from .._base.tensors import Tensors, plain_tensors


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
