"""The stand-in as release 0.1.0 had it. A class that derives from `ModuleType` is a module."""

import os
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import torch

_Backend = Literal["mmap", "pinned"] | None
_HookMode = Literal["preload", "torch"]

class TorchMemorySaver:
    def __init__(self) -> None: ...
    def region(
        self,
        tag: str = "default",
        enable_cpu_backup: bool = False,
        enable_disk_backup: bool = False,
        cpu_backup_backend: _Backend = None,
    ) -> AbstractContextManager: ...
    def cuda_graph(
        self,
        cuda_graph: torch.cuda.CUDAGraph,
        pool: Any = None,
        stream: torch.cuda.Stream | None = None,
        capture_error_mode: str = "global",
        tag: str = "default",
        enable_cpu_backup: bool = False,
        cpu_backup_backend: _Backend = None,
    ) -> AbstractContextManager: ...
    def disable(self) -> AbstractContextManager: ...
    def pause(self, tag: str | None = None) -> None: ...
    def resume(self, tag: str | None = None) -> None: ...
    def get_cpu_backup(self, x: torch.Tensor, zero_copy: bool = False) -> torch.Tensor | None: ...
    def set_disk_backup_dir(self, path: str | os.PathLike[str]) -> None: ...
    @property
    def enabled(self) -> bool: ...
    @property
    def hook_mode(self) -> _HookMode: ...
    @hook_mode.setter
    def hook_mode(self, mode: _HookMode, /) -> None: ...
    @property
    def memory_margin_bytes(self) -> int: ...
    @memory_margin_bytes.setter
    def memory_margin_bytes(self, margin: int, /) -> None: ...
    @property
    def retain_cpu_backup(self) -> bool: ...
    @retain_cpu_backup.setter
    def retain_cpu_backup(self, retains: bool, /) -> None: ...

torch_memory_saver: TorchMemorySaver

def configure_subprocess() -> AbstractContextManager: ...
def get_binary_path() -> Path: ...

class binary_wrapper(ModuleType):
    class BinaryWrapper:
        def __init__(self) -> None: ...
        def set_config(
            self,
            *,
            tag: str,
            interesting_region: bool,
            enable_cpu_backup: bool,
            cpu_backup_backend: str | None = None,
            enable_disk_backup: bool = False,
        ) -> None: ...

class entrypoint(ModuleType):
    TorchMemorySaver: type

class hooks(ModuleType):
    class mode_preload(ModuleType):
        def configure_subprocess() -> AbstractContextManager: ...

class utils(ModuleType):
    def get_binary_path() -> Path: ...
    def get_binary_path_from_package(stem: str) -> Path: ...
    def change_env(key: str, value: str) -> AbstractContextManager: ...
