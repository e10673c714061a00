"""Times tms, torch_memory_saver, .to("cpu") and a raw pinned copy, each in its own process.

It needs a GPU with 40 GB, 64 GB of RAM, and `pip install torch-memory-saver==0.0.10 matplotlib`.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import report
from cases import CASES


@functools.cache
def environment_of(tool: str, stand_in: Path | None) -> dict[str, str]:
    """Also checks which of the two packages of one name the tool would get."""
    environment = dict(os.environ)

    def prepend(name: str, *paths: Path) -> None:
        environment[name] = ":".join(filter(None, [*map(str, paths), environment.get(name)]))

    if tool == "stand-in" and stand_in:
        prepend("PYTHONPATH", stand_in)
    elif tool == "peer":
        # Its preloaded library needs the CUDA runtime before torch has loaded one.
        prepend("LD_LIBRARY_PATH", *Path(torch.__path__[0]).parent.glob("nvidia/cu*/lib"))
    else:
        return environment
    script = f"""import os, torch_memory_saver as saver
assert ("stand-in" in (saver.__doc__ or "")) == {tool == "stand-in"}, saver.__file__
with saver.configure_subprocess(): print(os.environ["LD_PRELOAD"])"""
    preload = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    return environment | {"LD_PRELOAD": preload.strip()}


def measure(case: str, tool: str, options: argparse.Namespace) -> tuple[str, report.Samples]:
    environment = dict(environment_of(tool, options.stand_in))
    with tempfile.TemporaryDirectory(dir=options.disk) as environment["TMS_DISK_BACKUP_DIR"]:
        command = [sys.executable, str(Path(__file__).with_name("cases.py")), case, tool]
        output = subprocess.check_output(command, env=environment, text=True)
    result = json.loads(output.splitlines()[-1])
    return result["card"], result["samples"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--skip", nargs="+", default=[], metavar="TOOL", help="peer, to or raw")
    parser.add_argument(
        "--stand-in", type=Path, metavar="DIR", help="where `pip install --target` has put it"
    )
    parser.add_argument("--disk", default="/var/tmp", help="where disk backups go")
    parser.add_argument("--samples", type=Path, help="write every sample to this JSON file")
    parser.add_argument("--chart", type=Path, help="draw the main rows into this SVG file")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")

    skipped = options.skip if options.stand_in else [*options.skip, "stand-in"]
    card, results, failures = "", report.Results(), []
    for case in options.cases:
        for tool in (tool for tool in CASES[case][1] if tool not in skipped):
            print(f"{case}: {tool}", file=sys.stderr, flush=True)
            try:
                card, results.setdefault(case, {})[tool] = measure(case, tool, options)
            except subprocess.CalledProcessError:
                failures.append(f"{case}: {tool}")
            if options.samples:
                options.samples.write_text(json.dumps(results))
    title = f"{card}, torch {torch.__version__}"
    print(title, *report.tables(results), sep="\n\n")
    if options.chart:
        report.draw(results, title, options.chart)
    if failures:
        sys.exit(f"These failed: {', '.join(failures)}")


if __name__ == "__main__":
    main()
