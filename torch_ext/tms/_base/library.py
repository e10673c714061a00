"""Loads the native library, which defines `torch.ops.tms`."""

import atexit
import ctypes
import importlib.metadata
import json
import os
import shlex
import sys
from pathlib import Path
from typing import Any

import torch

_PREFIX = Path(__file__).resolve().parents[1]

cmake_prefix_path: str = str(_PREFIX)
"""For `-DCMAKE_PREFIX_PATH`, so that `find_package(tms)` finds this copy and its torch."""


def _source() -> str:
    """Where pip got this copy, in a form that pip takes."""
    try:
        record = importlib.metadata.distribution("torch-tms").read_text("direct_url.json")
    except importlib.metadata.PackageNotFoundError:
        record = None
    origin = json.loads(record or "{}")
    if "vcs_info" in origin:
        return f"git+{origin['url']}@{origin['vcs_info']['commit_id']}"
    return str(origin["url"]) if "dir_info" in origin else "PATH_OR_GIT_URL_OF_TMS"


def _describe(version: str, has_cuda: bool) -> str:
    return f"torch {version} {'with' if has_cuda else 'without'} CUDA"


def _find_library() -> Path:
    """A build from source has one library, and the wheel has a folder for each kind of torch."""
    pip = [sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-deps"]
    folders = {}
    for manifest in sorted((_PREFIX / "lib").rglob("build.json")):
        build = json.loads(manifest.read_text())
        folders[_describe(build["torch"], build["cuda"] == "ON")] = manifest.parent
    if not folders:
        raise ImportError(f"tms has not been built. In its checkout, run: {shlex.join(pip)} .")
    found = _describe(".".join(torch.__version__.split(".")[:2]), torch.version.cuda is not None)
    if found not in folders:
        command = shlex.join([*pip, "--force-reinstall", "--no-cache-dir", _source()])
        raise ImportError(
            f"tms was built for {', '.join(folders)}, and this is {found}. Run: {command}"
        )
    return folders[found] / "libtms.so"


library_path: str = str(_find_library())
"""The library that has the C entry points."""


def _handle(name: str) -> int | None:
    """Of a library that is loaded already."""
    try:
        return int(ctypes.CDLL(name, os.RTLD_NOLOAD)._handle)
    except OSError:
        return None


def _load() -> Any:
    for path in _PREFIX / "lib/libtms_core.so", Path(library_path):
        if _handle(path.name) not in (None, _handle(str(path))):
            raise ImportError(
                f"another copy of tms than the one in {_PREFIX} is loaded already. "
                "Start the program with this environment's own `tms run`, or with no LD_PRELOAD."
            )
    torch.ops.load_library(library_path)
    return torch.ops.tms


ops = _load()
# Otherwise a daemon thread that is inside an op at exit would abort the process.
atexit.register(ops._park_at_exit)

_TRACER = torch._C.DispatchKeySet(torch._C._dispatch_key_parse("Tracer"))


def unseen(op: Any, *arguments: object) -> Any:
    """Calls one of tms's ops, hidden from tracers and from modes such as `FakeTensorMode`."""
    with (
        torch._C._ExcludeDispatchKeyGuard(_TRACER),
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
    ):
        return op(*arguments)
