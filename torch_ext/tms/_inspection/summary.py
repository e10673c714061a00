"""The statistics as a table."""

from contextlib import suppress

import torch

from .._base.table import name_text, size_text, table
from .queries import device_stats, is_paused, stats, tags

_SIZES = {
    "live": "live_bytes",
    "peak": "peak_live_bytes",
    "resident": "resident_bytes",
    "host": "host_bytes",
    "disk": "disk_bytes",
}
_COUNTS = {"allocations": "allocations", "stitches": "stitches", "driver calls": "driver_calls"}


def _row(name: str, state: str, figures: dict[str, int]) -> list[str]:
    sizes = [size_text(figures[key]) for key in _SIZES.values()]
    counts = [f"{figures[key]:,}" for key in _COUNTS.values()]
    return [name, state, *sizes, f"{figures['efficiency_percent']}%", *counts]


def summary() -> str:
    """A table of every tag, and who holds the rest of the current CUDA device."""
    rows = [["tag", "state", *_SIZES, "in use", *_COUNTS]]
    for tag in tags():
        # Another thread may have removed the tag since it was listed.
        with suppress(ValueError):
            rows.append(
                _row(name_text(tag), "paused" if is_paused(tag) else "resident", stats(tag))
            )
    rows.append(_row("(all)", "", stats()))
    lines = [table(rows)]
    if torch.cuda.is_initialized():
        held = {key.removesuffix("_bytes"): size_text(n) for key, n in device_stats().items()}
        parts = ", ".join(f"{name} {size}" for name, size in held.items())
        lines += ["", f"cuda:{torch.cuda.current_device()}: {parts}"]
    return "\n".join(lines)
