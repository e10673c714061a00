"""`TorchMemorySaver`. All instances share the process's one set of tags."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch

import tms
from tms._access.methods import tags_with_addresses
from tms._base.library import ops
from tms._base.tensors import parts_of, plain_tensors

from ._segments import without_expandable_segments
from .binary_wrapper import BinaryWrapper

Backend = Literal["mmap", "pinned"] | None
HookMode = Literal["preload", "torch"]

_Destination = tuple[str, tms.Backup]

# For each graph that was refused a pool: that pool, the graph's tag and backup, and its own pool.
_substitutes: WeakKeyDictionary[torch.cuda.CUDAGraph, tuple[Any, _Destination, Any]]
_substitutes = WeakKeyDictionary()


def _substitute(pool: Any, destination: _Destination) -> Any:
    """Torch cannot use a pool again once all its graphs have been deleted or reset."""
    for graph, (its_pool, its_destination, substitute) in _substitutes.items():
        with suppress(RuntimeError):
            if (its_pool, its_destination, graph.pool()) == (pool, destination, substitute):
                return substitute
    return torch.cuda.graph_pool_handle()


def _require_backend(backend: object, name: str) -> None:
    if backend is not None and str(backend).strip().strip("'\"").lower() not in (
        "",
        "mmap",
        "pinned",
    ):
        raise ValueError(f'tms: {name} is {backend!r}; use "mmap" or "pinned"')


def _backup(on_cpu: bool, on_disk: bool, backend: Backend) -> tms.Backup:
    _require_backend(backend, "cpu_backup_backend")
    if on_cpu and on_disk:
        raise ValueError("tms: choose enable_cpu_backup or enable_disk_backup, not both")
    if backend and not on_cpu:
        raise ValueError("tms: cpu_backup_backend needs enable_cpu_backup=True")
    return "host" if on_cpu else "disk" if on_disk else None


def _view_of_backup(tensor: torch.Tensor) -> torch.Tensor | None:
    is_plain = not (parts_of(tensor) or tensor.is_conj() or tensor.is_neg() or tensor.is_quantized)
    if not is_plain or tensor.layout != torch.strided or (raw := ops._view_backup(tensor)) is None:
        return None
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return view.set_(raw.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def _known(tag: str | None) -> list[str]:
    return [name for name in tms.tags() if tag in (None, "", name)]


class _TorchMemorySaverImpl:
    """Where frameworks look for the C functions."""

    def __init__(self) -> None:
        name = "TMS_INIT_CPU_BACKUP_BACKEND"
        _require_backend(os.environ.get(name), name)
        self._binary_wrapper = BinaryWrapper()
        # The original reads TMS_RETAIN_CPU_BACKUP once, so a program may unset it later.
        if self._binary_wrapper.cdll.tms_get_retain_cpu_backup():
            self._binary_wrapper.cdll.tms_set_retain_cpu_backup(True)
        # Engines register their tensors with such a device, as they can under the original.
        if any(Path("/sys/class/infiniband").glob("*")):
            ops._prefer_whole_blocks()


class TorchMemorySaver:
    def __init__(self) -> None:
        self._impl: _TorchMemorySaverImpl | None = None
        self._hook_mode: HookMode = "preload"
        self._margin = 0

    @contextmanager
    def region(
        self,
        tag: str = "default",
        enable_cpu_backup: bool = False,
        enable_disk_backup: bool = False,
        cpu_backup_backend: Backend = None,
    ) -> Iterator[None]:
        """Inside, this thread's new tensors join `tag`."""
        backup = _backup(enable_cpu_backup, enable_disk_backup, cpu_backup_backend)
        tags_with_addresses.add(tag)
        with self._backend(cpu_backup_backend), tms.region(tag, backup=backup, retain=False):
            yield

    @contextmanager
    def cuda_graph(
        self,
        cuda_graph: torch.cuda.CUDAGraph,
        pool: Any = None,
        stream: torch.cuda.Stream | None = None,
        capture_error_mode: str = "global",
        tag: str = "default",
        enable_cpu_backup: bool = False,
        cpu_backup_backend: Backend = None,
    ) -> Iterator[None]:
        """`torch.cuda.graph`, with the graph's memory in `tag`."""
        backup = _backup(enable_cpu_backup, False, cpu_backup_backend)
        tags_with_addresses.add(tag)
        options = {"stream": stream, "capture_error_mode": capture_error_mode}
        with self._backend(cpu_backup_backend), ExitStack() as stack:

            def capture(pool: Any) -> None:
                stack.enter_context(
                    tms.graph(
                        cuda_graph, tag=tag, backup=backup, retain=False, pool=pool, **options
                    )
                )

            try:
                if backup and pool and ops._pool_discards(getattr(pool, "id", pool)):
                    raise ValueError("the pool has no backup")
                capture(pool)
            except ValueError:
                # The pool has other graphs' memory. Sharing less of it is always safe.
                capture(substitute := _substitute(pool, (tag, backup)))
                _substitutes[cuda_graph] = pool, (tag, backup), substitute
                ops._substitute_pool(getattr(pool, "id", pool), substitute)
            yield

    @contextmanager
    def disable(self) -> Iterator[None]:
        """Inside, tensors are torch's own. What they have freed goes back at the end."""
        self._ensure_initialized()
        try:
            with tms.outside(), without_expandable_segments():
                yield
        finally:
            ops._empty_torch_cache()

    def pause(self, tag: str | None = None) -> None:
        """Of all tags by default. An unknown tag has nothing to pause."""
        self._ensure_initialized()
        if tags := _known(tag):
            tags_with_addresses.update(tags)
            tms.pause(*tags)

    def resume(self, tag: str | None = None) -> None:
        self._ensure_initialized()
        if tags := _known(tag):
            tms.resume(*tags)

    def get_cpu_backup(self, x: torch.Tensor, zero_copy: bool = False) -> torch.Tensor | None:
        """The contents of `x` at its last pause, or None if it is resident and they are gone.

        With `zero_copy` they are a view of the backup, if that is in RAM, and otherwise a copy.
        """
        self._ensure_initialized()
        if zero_copy and (view := _view_of_backup(x)) is not None:
            return view
        storages = (part.untyped_storage() for part in plain_tensors(x))
        if any(map(ops._paused_tag, storages)):
            return tms.read_backup(x)
        with tms.outside():
            return None if (view := _view_of_backup(x)) is None else view.clone()

    def set_disk_backup_dir(self, path: str | os.PathLike[str]) -> None:
        """It is created if it is missing."""
        self._ensure_initialized()
        Path(path).mkdir(parents=True, exist_ok=True)
        tms.configure(disk_backup_dir=path)

    @property
    def enabled(self) -> bool:
        return True

    @property
    def hook_mode(self) -> HookMode:
        """Tensors are handled alike in both."""
        return self._hook_mode

    @hook_mode.setter
    def hook_mode(self, mode: HookMode) -> None:
        if mode not in ("preload", "torch"):
            raise ValueError(f'tms: hook_mode is {mode!r}; use "preload" or "torch"')
        self._hook_mode = mode

    @property
    def memory_margin_bytes(self) -> int:
        """An allocation in a region runs out of memory rather than leave less than this free."""
        return self._margin

    @memory_margin_bytes.setter
    def memory_margin_bytes(self, margin: int) -> None:
        if not 0 <= margin < 2**64:
            raise ValueError(f"tms: memory_margin_bytes cannot be {margin}")
        self._cdll.set_memory_margin_bytes(int(margin))
        self._margin = int(margin)

    @property
    def retain_cpu_backup(self) -> bool:
        """Whether host backups outlive a resume, so that a pause copies only what has changed."""
        return bool(self._cdll.tms_get_retain_cpu_backup())

    @retain_cpu_backup.setter
    def retain_cpu_backup(self, retains: bool) -> None:
        self._cdll.tms_set_retain_cpu_backup(retains)

    def _ensure_initialized(self) -> _TorchMemorySaverImpl:
        self._impl = self._impl or _TorchMemorySaverImpl()
        return self._impl

    @property
    def _cdll(self) -> Any:
        return self._ensure_initialized()._binary_wrapper.cdll

    @contextmanager
    def _backend(self, backend: Backend) -> Iterator[None]:
        before = self._cdll.tms_get_cpu_backup_backend()
        self._cdll.tms_set_cpu_backup_backend(backend.encode() if backend else before)
        try:
            yield
        finally:
            self._cdll.tms_set_cpu_backup_backend(before)
