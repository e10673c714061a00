"""All ranks or none. Some tests run this file under torchrun."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import tms
from machine import MIB, environment, python
from ranks import all_raise, on_ranks
from tensors import empty, free_bytes, noise, same, tagged


def fails_alike(switch, kind, message):
    """Every rank gets the same error, and every tag is as it was."""
    before = {tag: tms.is_paused(tag) for tag in tms.tags()}
    with all_raise(kind, message):
        switch()
    assert {tag: tms.is_paused(tag) for tag in tms.tags()} == before


def four_ranks():
    dist.init_process_group("gloo")
    rank, source = dist.get_rank(), noise(4 * MIB)
    saved = tagged(source, "cpu", "weights", backup="disk")
    cache = tagged(source, "cpu", "cache")
    _idle = tagged(source, "cpu", "idle", backup="host")
    tms.pause("idle")

    unknown = "cache" if rank != 3 else "typo"
    fails_alike(lambda: tms.distributed.pause(unknown), ValueError, "rank 3 .* unknown tag")
    switch = tms.distributed.pause if rank != 1 else tms.distributed.resume
    fails_alike(switch, RuntimeError, "rank 0 wants to pause, and rank 1 to resume")
    assert same(cache, source)

    tms.configure(disk_backup_dir="/no/such/folder" if rank >= 2 else "")
    fails_alike(tms.distributed.pause, RuntimeError, "rank 2 could not pause: .* disk backup")
    assert same(saved, source)
    tms.configure(disk_backup_dir="")

    assert tms.distributed.pause().bytes == 8 * MIB
    if rank == 1:
        os.environ["TMS_GUARD"] = "maybe"
    fails_alike(tms.distributed.resume, ValueError, "rank 1 could not resume: .*TMS_GUARD")
    os.environ["TMS_GUARD"] = "0"

    odd = dist.new_group([1, 3])
    if rank % 2:
        tms.distributed.resume("weights", group=odd)
    else:
        with pytest.raises(ValueError, match="is not in this group"):
            tms.distributed.resume("weights", group=odd)
    assert tms.is_paused("weights") == (rank % 2 == 0)
    tms.distributed.resume()
    assert same(saved, source)

    def pause_with_a_latecomer():
        if rank == 2:
            dist.barrier()
        try:
            tms.distributed.pause(timeout=1)
        finally:
            if rank != 2:
                dist.barrier()

    cache.copy_(source)
    fails_alike(pause_with_a_latecomer, RuntimeError, "did not come in time")
    assert same(cache, source)
    assert tms.distributed.pause("cache").bytes == 4 * MIB


def nccl():
    dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
    source = noise(256 * MIB)
    tensor = tagged(source, "cuda", backup="host")
    dist.all_reduce(tensor, async_op=True)
    tms.distributed.pause()
    ballast = empty(free_bytes() - 128 * MIB, "cuda")
    fails_alike(tms.distributed.resume, torch.OutOfMemoryError, "rank 0 could not resume")
    del ballast
    tms.distributed.resume()
    dist.all_reduce(tensor)
    assert same(tensor, source)


def torchrun(scenario, ranks, **options):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks)]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    variables = environment(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", **options)
    program = ["--no-python", python(), __file__, scenario.__name__]
    subprocess.run([*command, *local, *program], env=variables, check=True)


def test_four_gloo_ranks():
    torchrun(four_ranks, 4, cuda=False)


@pytest.mark.gpu
@pytest.mark.alone
def test_nccl():
    torchrun(nccl, 1)


def test_a_swap_is_on_all_ranks_or_none(device):
    @on_ranks(2)
    def _(rank):
        source, swap = noise(4 * MIB), tms.distributed.swap
        saved = tagged(source, device, "saved", backup="disk")
        arriving = tagged(source, device, "arriving", backup="host")
        cache = tagged(source, device, "cache", backup=None)
        tms.pause("arriving")
        wrong = "arriving" if rank == 0 else "cache"
        fails_alike(lambda: swap("cache", wrong), ValueError, "rank 1 .* on both sides")
        assert same(cache, source)
        tms.configure(disk_backup_dir="/no/such/folder" * rank)
        fails_alike(lambda: swap("saved", "arriving"), RuntimeError, "rank 1 could not swap")
        assert same(saved, source)
        tms.configure(disk_backup_dir="")
        assert swap(pause=["saved", "cache"], resume="arriving").bytes == 12 * MIB
        assert (tms.is_paused("saved"), same(arriving, source)) == (True, True)


def test_it_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        tms.distributed.pause()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    dist.destroy_process_group()
