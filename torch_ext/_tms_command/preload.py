"""The variables that preload a shim into child processes."""

import importlib.util
import os
import re
from pathlib import Path

BACKUPS = {
    "auto": None,
    "none": None,
    "host": "TMS_INIT_ENABLE_CPU_BACKUP",
    "disk": "TMS_INIT_ENABLE_DISK_BACKUP",
    "mapped": "TMS_INIT_ENABLE_MAPPED_BACKUP",
}


def own_shim() -> Path:
    spec = importlib.util.find_spec("tms")
    shim = Path((spec and spec.origin) or "tms/__init__.py").parent / "lib/libtms_preload.so"
    if not shim.is_file():
        raise FileNotFoundError(f"tms: {shim} is missing; install torch-tms again")
    return shim


def preloaded() -> list[str]:
    return [entry for entry in re.split("[ :]", os.environ.get("LD_PRELOAD", "")) if entry]


def variables(shim: Path) -> dict[str, str]:
    """They put `shim` ahead of what is preloaded already."""
    entry, changes = str(shim), {}
    if re.search(r"[:;]|\$\{?(ORIGIN|LIB|PLATFORM)", entry):
        raise ValueError(f"tms: the loader cannot take the path {entry}; install tms elsewhere")
    if " " in entry:
        # LD_PRELOAD has no quoting, but the search path may have spaces.
        entry, folder = shim.name, str(shim.parent)
        known = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
        changes["LD_LIBRARY_PATH"] = ":".join(dict.fromkeys([folder, *known]))
    return {**changes, "LD_PRELOAD": ":".join(dict.fromkeys([entry, *preloaded()]))}
