"""A process that keeps the tensor that it is sent. It does not import tms."""

import contextlib
import ctypes
import os
import sys

import torch
import torch.multiprocessing


def _serve(pipe):
    kept = []
    actions = {
        "keep": lambda tensor: kept.__setitem__(slice(None), [tensor]),
        "read": lambda: kept[0].cpu().numpy().tobytes(),
        "zero": lambda: kept[0].copy_(torch.zeros_like(kept[0], device="cpu")).cpu().numel(),
        "read_by_way_of_a_peer": lambda: kept[0].to("cuda:1").to("cuda:0").cpu().numpy().tobytes(),
        "is_within_reach_on_the_fake": lambda: (
            ctypes.CDLL(None).fakeCanReach(1, ctypes.c_void_p(kept[0].data_ptr())) & 1
        ),
        "drop": kept.clear,
        "pid": os.getpid,
        "has_tms": lambda: "tms" in sys.modules,
    }
    while request := pipe.recv():
        answer = actions[request[0]](*request[1:])
        del request
        pipe.send(answer)


class Receiver:
    def __init__(self):
        context = torch.multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=[theirs], daemon=True)
        self.process.start()
        theirs.close()

    def __getattr__(self, action):
        def ask(*arguments):
            self.pipe.send((action, *arguments))
            return self.pipe.recv()

        return ask


@contextlib.contextmanager
def started():
    receiver = Receiver()
    yield receiver
    if receiver.process.is_alive():
        receiver.pipe.send(None)
        receiver.process.join()
        assert receiver.process.exitcode == 0
