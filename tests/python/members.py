"""Processes that share a budget, and that a test drives one call at a time."""

import asyncio
import contextlib
import ctypes
import io
import json
import multiprocessing
import os
import signal
import sys
import time

import tms
from _tms_command import main
from machine import MIB, until
from tensors import noise, same, tagged

SIZE = 8 * MIB
FORK = multiprocessing.get_context("fork")


def die_with_the_test():
    set_parent_death_signal = 1
    ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)


class Program:
    """It has a paused model of SIZE bytes for each letter of `tags`."""

    def __init__(self, group, models, tags, device="cpu", backup="disk", visible=None, **options):
        os.environ.update({"CUDA_VISIBLE_DEVICES": visible} if visible else {})
        self.device, self.backup = device, backup
        self.sources, self.tensors, self.leases = {}, {}, {}
        for tag in tags:
            self.load(tag)
            tms.pause(tag)
        self.residency = tms.Residency(models * SIZE, device=device, shared=group, **options)

    def load(self, tag):
        self.sources[tag] = noise(SIZE)
        self.tensors[tag] = tagged(
            self.sources[tag], self.device, tag, backup=self.backup, retain=False
        )

    def lease(self, tag, timeout=60):
        """Returns when the lease began."""
        self.leases[tag] = self.residency.use(tag, timeout=timeout)
        assert not self.backup or same(self.tensors[tag], self.sources[tag])
        return time.monotonic()

    def release(self, tag):
        self.leases.pop(tag).release()

    def use(self, tag, timeout=60):
        began = self.lease(tag, timeout)
        self.release(tag)
        return began

    def resident(self):
        """The MiB of each tag that has any."""
        sizes = {tag: tms.stats(tag)["resident_bytes"] // MIB for tag in self.tensors}
        return {tag: size for tag, size in sizes.items() if size}

    def run(self, function, *arguments):
        return function(self, *arguments)


def _serve(pipe, arguments, options):
    die_with_the_test()
    program = None
    while True:
        try:
            if program is None:
                program, result = Program(*arguments, **options), None
            else:
                name, rest = pipe.recv()
                result = getattr(program, name)(*rest)
        except Exception as error:
            result = error
        pipe.send(result)
        if program is None:
            return


class Member:
    """A `Program` in another process, with the same methods."""

    def __init__(self, *arguments, **options):
        self.pipe, theirs = FORK.Pipe()
        self.process = FORK.Process(target=_serve, args=(theirs, arguments, options))
        self.process.start()
        self.pid = self.process.pid
        self.finish()

    def start(self, name, *arguments):
        self.pipe.send((name, arguments))

    def finish(self):
        if isinstance(result := self.pipe.recv(), Exception):
            raise result
        return result

    def __getattr__(self, name):
        return lambda *arguments: self.start(name, *arguments) or self.finish()

    def kill(self):
        self.process.kill()
        self.process.join()

    def stop(self):
        """A process's threads run on for a while after the signal has been sent."""
        os.kill(self.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED)

    @contextlib.contextmanager
    def stopped(self):
        self.stop()
        yield
        os.kill(self.pid, signal.SIGCONT)


def use_all(program, tags):
    async def use():
        async with program.residency.use_async(tags, timeout=60):
            pass

    asyncio.run(use())


def command(*arguments):
    sys.argv = ["tms", *arguments]
    with contextlib.redirect_stdout(output := io.StringIO()), contextlib.suppress(SystemExit):
        main()
    return output.getvalue()


def listed(group):
    """Each tag of the group, as `tms ps` shows it."""
    groups = [entry for entry in json.loads(command("ps", "--json")) if entry["group"] == group]
    processes = [process for entry in groups for process in entry["processes"]]
    return {tag["tag"]: tag for process in processes for tag in process["tags"]}


def until_listed(group, tag, **figures):
    until(lambda: figures.items() <= listed(group).get(tag, {}).items())
