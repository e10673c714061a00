"""Running a library's own `save_pretrained` on a model that may be paused or offloaded."""

import inspect
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeAlias

import torch

from .._access.backup_reads import reading_backups
from .._base.patches import Patch, wrap
from .._base.tensors import Search
from . import libraries

Write: TypeAlias = Callable[[dict[str, Any], Path, dict[str, str]], None]
"""Writes tensors to a file, with metadata."""

_PACKAGES = "safetensors.torch", "transformers.", "diffusers.", "peft."
_NO_SHARDS = 1 << 62

_writers: dict[int, Write] = {}
"""The writer of each thread that is saving."""


def save_pretrained(model: Any, folder: Path, write: Write) -> None:
    """The library decides what the files have, and `write` writes those with tensors."""
    model, thread = libraries.unwrapped(model), threading.get_ident()
    modules: list[torch.nn.Module] = []
    list(Search(on_module=modules.append)(model))
    libraries.require_true_state_dict(modules)
    # Each model gets one file, so that one rename replaces it.
    options: dict[str, Any] = {"max_shard_size": _NO_SHARDS}
    with ExitStack() as stack:
        stack.enter_context(reading_backups())
        if modules and libraries.keeps_own_layout(modules[0]):
            options["save_original_format"] = False
        parameters = inspect.signature(model.save_pretrained).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            options = {name: value for name, value in options.items() if name in parameters}
        _writers[thread] = write
        stack.callback(_writers.pop, thread)
        stack.callback(_diversion.release, thread)
        _diversion.use(thread)
        model.save_pretrained(str(folder), **options)


@Patch
def _diversion(undo: ExitStack) -> None:
    """Wraps safetensors' `save_file` under each name by which a library has imported it."""
    from safetensors.torch import save_file

    for package, module in list(sys.modules.items()):
        if package.startswith(_PACKAGES) and module is not None:
            for name in [name for name, value in vars(module).items() if value is save_file]:
                wrap(undo, module, name, _save_file)
    if logging := sys.modules.get("transformers.utils.logging"):
        wrap(undo, logging, "tqdm", _progress_bar)


def _save_file(
    original: Callable[..., None], tensors: dict[str, Any], filename: Any, metadata: Any = None
) -> None:
    if write := _writers.get(threading.get_ident()):
        return write(tensors, Path(filename), metadata or {})
    return original(tensors, filename, metadata)


def _progress_bar(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return original(
        *args, **kwargs | ({"disable": True} if threading.get_ident() in _writers else {})
    )
