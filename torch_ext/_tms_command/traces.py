"""`tms report` and `tms replay`."""

import argparse
import json
import os

from tms._base.library import ops
from tms._base.logs import logged
from tms._base.table import size_text

from .page import page


@logged
def report(options: argparse.Namespace) -> None:
    timeline = json.loads(ops._timeline(os.fsencode(options.trace), options.partial))
    output = options.output or options.trace.with_suffix(".html")
    if output.exists() and output.samefile(options.trace):
        raise ValueError(f"tms: the page would overwrite {output}; choose another with --output")
    output.write_text(page(options.trace.name, timeline), encoding="utf-8")
    print(output)


@logged
def replay(options: argparse.Namespace) -> None:
    events, seconds, stats = ops._replay(os.fsencode(options.trace), options.partial)
    live, resident = stats["peak_live_bytes"], stats["peak_resident_bytes"]
    print(f"{events:,} events, {1e9 * seconds / max(events, 1):,.0f} ns each")
    print(f"peak live {size_text(live)}, peak resident {size_text(resident)}", end=" ")
    print(f"({100 * live / max(resident, 1):.1f}%)")
    print(f"{stats['stitches']:,} stitches, {stats['driver_calls']:,} driver calls")
