"""A command like `python` that skips the seconds which importing torch takes.

The command hands its arguments, environment and descriptors to a server that has imported torch,
but not tms. A fork of the server runs the program and exits as an interpreter does. If no server
fits the arguments and the environment, the command becomes the real `python`.
"""

import contextlib
import fcntl
import hashlib
import importlib.util
import os
import pickle
import select
import shlex
import signal
import socket
import subprocess
import sys
import types
import warnings
from pathlib import Path

READ_WHILE_TORCH_LOADS = "LD_", "CUDA_", "PYTORCH_", "TORCH_"
MOST_DESCRIPTORS = 64


def address(command, environment):
    settings = sorted(
        item for item in environment.items() if item[0].startswith(READ_WHILE_TORCH_LOADS)
    )
    return str(Path(command).with_name(hashlib.sha256(repr(settings).encode()).hexdigest()[:8]))


def write_command(folder):
    command = Path(folder) / "python"
    client = shlex.join([sys.executable, "-I", "-S", __file__, "ask", str(command)])
    command.write_text(f'#!/bin/sh\nexec {client} "$@"\n')
    command.chmod(0o700)
    return str(command)


def start(command, environment, modules):
    """The server ends when its standard input does."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address(command, environment))
        listener.listen()
        return subprocess.Popen(
            [sys.executable, __file__, "serve", command, str(listener.fileno()), *modules],
            env=environment,
            pass_fds=[listener.fileno()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )


def ask(command, *arguments):
    is_quiet = arguments[0] == "-Wignore"
    program, server = arguments[is_quiet:], address(command, os.environ)
    if not Path(server).exists() or (program[0] != "-c" and program[0].startswith("-")):
        os.execv(sys.executable, [sys.executable, *arguments])
    numbers = [int(entry.name) for entry in Path("/proc/self/fd").iterdir() if entry.exists()]
    request = pickle.dumps((numbers, Path.cwd(), dict(os.environ), is_quiet, program))
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(server)
        socket.send_fds(connection, [request], numbers)
        status = int(connection.recv(16))
    if status < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)


def serve(command, descriptor, *modules):
    sys.executable = command  # The programs' own children are then forks too.
    with socket.socket(fileno=int(descriptor)) as listener:
        connection = accept_in_a_fork(listener, modules)
    with connection:
        request, descriptors, *_ = socket.recv_fds(connection, 1 << 20, MOST_DESCRIPTORS)
        if child := os.fork():
            supervise(child, connection, descriptors)
    run(descriptors, *pickle.loads(request))


def accept_in_a_fork(listener, modules):
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        for name in modules:
            if importlib.util.find_spec(name.partition(".")[0]):
                importlib.import_module(name)
        connection, _ = listener.accept()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return connection
        connection.close()
    os._exit(0)


def supervise(child, connection, descriptors):
    """Reports the program's status, or kills the program if its command has ended."""
    for descriptor in descriptors:
        os.close(descriptor)
    if connection in select.select([os.pidfd_open(child), connection], [], [])[0]:
        os.kill(child, signal.SIGKILL)
    with contextlib.suppress(BrokenPipeError):
        connection.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os._exit(0)


def run(descriptors, numbers, folder, environment, is_quiet, program):
    above = max(numbers + descriptors) + 1
    copies = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, above) for descriptor in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for copy, number in zip(copies, numbers, strict=True):
        os.dup2(copy, number)
        os.close(copy)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    if is_quiet:
        sys.warnoptions.append("ignore")
        warnings.simplefilter("ignore")
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if program[0] == "-c":
        name, source, first, sys.argv = "<string>", program[1], "", ["-c", *program[2:]]
    else:
        name, sys.argv = program[0], list(program)
        main.__file__, source, first = name, Path(name).read_text(), str(Path(name).parent)
    sys.path[:1] = first, *environment["PYTHONPATH"].split(os.pathsep)
    exec(compile(source, name, "exec"), vars(main))


if __name__ == "__main__":
    {"ask": ask, "serve": serve}[sys.argv[1]](*sys.argv[2:])
