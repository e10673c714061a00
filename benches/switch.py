"""Times tms, a plain-torch baseline and torch_memory_saver ("peer"), each in its own process.

It needs a GPU with 40 GB, 64 GB of RAM, and `pip install torch-memory-saver==0.0.10 matplotlib`.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import torch

import report
from cases import CASES
from tools import TOOLS

COMPARED = [*TOOLS, "accelerate"]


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


def measure(
    case: str, tool: str, options: argparse.Namespace
) -> Iterator[tuple[str, report.Samples]]:
    """Runs a case in a new process, and yields the card's name and the samples as they come."""
    environment = dict(environment_of(tool, options.stand_in))
    command = [sys.executable, str(Path(__file__).with_name("cases.py")), case, tool]
    with (
        tempfile.TemporaryDirectory(dir=options.disk) as environment["TMS_DISK_BACKUP_DIR"],
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process,
    ):
        for line in process.stdout or ():
            if line.startswith('{"card"'):
                result = json.loads(line)
                yield result["card"], result["samples"]
            else:
                print(line, end="", file=sys.stderr)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--tools", nargs="+", choices=COMPARED, default=COMPARED)
    parser.add_argument(
        "--stand-in", type=Path, metavar="DIR", help="where `pip install --target` has put it"
    )
    parser.add_argument("--disk", default="/var/tmp", help="where disk backups go")
    parser.add_argument("--samples", type=Path, help="write every sample to this JSON file")
    parser.add_argument("--chart", type=Path, help="draw the main rows into this SVG file")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")

    skipped = set(COMPARED) - set(options.tools) | (set() if options.stand_in else {"stand-in"})
    title, results, failures = "", report.Results(), []
    for case in options.cases:
        for tool in (tool for tool in CASES[case][1] if tool not in skipped):
            print(f"{case}: {tool}", file=sys.stderr)
            try:
                for card, samples in measure(case, tool, options):
                    title = f"{card}, torch {torch.__version__}"
                    results.setdefault(case, {}).setdefault(tool, {}).update(samples)
                    for step, values in samples.items():
                        print(f"  {step}: {median(values):,.2f}", file=sys.stderr)
                    if options.samples:
                        options.samples.write_text(json.dumps({"title": title, "results": results}))
            except subprocess.CalledProcessError as error:
                print(f"  failed with status {error.returncode}", file=sys.stderr)
                failures.append(f"{case}: {tool}")
    report.present(results, title, options.chart)
    if failures:
        sys.exit(f"These failed: {', '.join(failures)}")


if __name__ == "__main__":
    main()
