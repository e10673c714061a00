"""A second process that a test drives step by step."""

import multiprocessing

import torch

from machine import until


class Other:
    """A process that runs a generator function, one step for each call. It starts before CUDA."""

    def __init__(self, script):
        def run():
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
            self._pipe.close()
            steps = script()
            while True:
                theirs.send(steps.send(theirs.recv()))

        self._pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(target=run)
        self.process.start()
        theirs.close()

    def __call__(self, value=None):
        self._pipe.send(value)
        return self._pipe.recv()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        self.process.kill()
        until(lambda: self.process.exitcode is not None)
