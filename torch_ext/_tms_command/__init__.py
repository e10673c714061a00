"""The `tms` command. Apart from the `tms` package, it starts without loading torch."""

import argparse
import importlib
import signal
import sys
from pathlib import Path

from .preload import BACKUPS


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tms")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="name")

    def add(module: str, name: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(module=module)
        return command

    run = add("launch", "run", "run a program with the preload shim")
    env = add("launch", "env", 'print the same set-up, for eval "$(tms env)"')
    for command in run, env:
        command.add_argument("--capture-all", action="store_true", help='all joins tag "default"')
        command.add_argument("--backup", choices=BACKUPS, help="what a pause does with it")
    run.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND")

    add("doctor", "doctor", "check this machine and its settings")

    ps = add("groups", "ps", "list the processes that share a budget, and their tags")
    evict = add("groups", "evict", "pause the idle tags of a group")
    evict.add_argument("group", metavar="GROUP")
    for command in ps, evict:
        command.add_argument("--json", action="store_true", help="print JSON, not a table")

    report = add("traces", "report", "draw a trace as an HTML page")
    report.add_argument("-o", "--output", type=Path, help="by default TRACE with .html")
    for command in report, add("traces", "replay", "run a trace against the heap, with no GPU"):
        command.add_argument("trace", type=Path, metavar="TRACE")
        command.add_argument("--partial", action="store_true", help="accept a truncated trace")

    pack = add("checkpoints", "pack", "write safetensors in the lossless packed format")
    for command in pack, add("checkpoints", "unpack", "give back the original of a packed file"):
        command.add_argument("source", type=Path, metavar="SOURCE", help="a file or a folder")
        command.add_argument("target", metavar="TARGET", help="it may be the source")
    return parser


def main() -> None:
    options = _parser().parse_args()
    try:
        getattr(importlib.import_module(f".{options.module}", __name__), options.name)(options)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        sys.exit(f"tms: {str(error).removeprefix('tms: ')}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
