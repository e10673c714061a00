"""`tms run` and `tms env`."""

import argparse
import os
import shlex
import signal
import sys

from . import preload


def _variables(options: argparse.Namespace) -> dict[str, str]:
    variables = preload.variables(preload.own_shim())
    if options.capture_all:
        variables["TMS_INIT_ENABLE"] = "1"
    variables["TMS_INIT_ENABLE_AUTO_BACKUP"] = "0" if options.backup == "none" else "1"
    for kind, name in preload.BACKUPS.items():
        if options.backup and name:
            variables[name] = "1" if kind == options.backup else "0"
    return variables


def run(options: argparse.Namespace) -> None:
    """Becomes the command, whose exit status and signals are therefore the caller's to see."""
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command or not command[0]:
        raise ValueError("tms: give a command, as in: tms run -- python train.py")
    environment = {**os.environ, **_variables(options)}
    # Python ignores these, and the command would inherit that.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        print(f"tms: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


def env(options: argparse.Namespace) -> None:
    for name, value in _variables(options).items():
        sys.stdout.buffer.write(os.fsencode(f"export {name}={shlex.quote(value)}\n"))
