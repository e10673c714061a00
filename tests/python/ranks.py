"""Process groups for tests, on the loopback interface."""

import multiprocessing
import os
import tempfile
from contextlib import contextmanager
from datetime import timedelta

import pytest
import torch.distributed as dist


@contextmanager
def _joined(backend, folder, rank, size):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    store, timeout = f"file://{folder}/store", timedelta(seconds=120)
    dist.init_process_group(backend, store, timeout, size, rank)
    yield
    dist.destroy_process_group()


@contextmanager
def one_rank(device):
    """Gives the mesh of a group that has only this process."""
    backend = "nccl" if device == "cuda" else "gloo"
    with tempfile.TemporaryDirectory() as folder, _joined(backend, folder, 0, 1):
        yield dist.init_device_mesh(device, (1,))


def on_ranks(size):
    """Runs the decorated function at once, with its rank, in each of `size` forked processes."""

    def run(function):
        def member(rank):
            with _joined("gloo", folder, rank, size):
                function(rank)
                dist.barrier()

        fork = multiprocessing.get_context("fork")
        members = [fork.Process(target=member, args=[rank], daemon=True) for rank in range(size)]
        with tempfile.TemporaryDirectory() as folder:
            for process in members:
                process.start()
            for process in members:
                process.join()
        assert [process.exitcode for process in members] == [0] * size

    return run


@contextmanager
def all_raise(kind, message):
    """Every rank gets the same error."""
    with pytest.raises(kind, match=message) as raised:
        yield
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, str(raised.value))
    assert len(set(everyone)) == 1
