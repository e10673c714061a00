"""Copies between DTensors and whole tensors."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tms
from machine import MIB
from ranks import all_raise, on_ranks
from tms._copy import gather


def split(tensor, mesh, *placements):
    return distribute_tensor(tensor.clone(), mesh, placements or [Shard(0)], src_data_rank=None)


@pytest.mark.parametrize("buffer_bytes", [200, 64 * MIB])
def test_any_shapes_and_strides_are_gathered(compute, buffer_bytes):
    gather._BUFFER_BYTES = buffer_bytes

    @on_ranks(2)
    def _(rank):
        torch.manual_seed(0)
        mesh = dist.DeviceMesh.from_group(dist.group.WORLD, compute)
        shapes = [1], [7], [0, 3], [1, 90], [5, 1], [9, 33], [3, 2, 41]
        data = [torch.randn(shape) for shape in shapes] * 3
        placements = [Shard(0), Shard(-1), Replicate()] * len(shapes)
        source = list(map(split, data, [mesh] * len(data), placements))
        tms.adopt(source, "a")
        for dtype, device in (torch.bfloat16, compute), (torch.float32, "cpu"):
            with torch.inference_mode(dtype == torch.float32):
                room = (torch.zeros(*own.shape, 2, dtype=dtype, device=device) for own in data)
                target = [tensor[..., 1] for tensor in room]
            with torch.inference_mode(dtype == torch.bfloat16):
                tms.copy_state(source, target)
            assert all(map(torch.equal, target, (own.to(device, dtype) for own in data)))
            tms.pause()


def test_tied_weights_need_one_name_and_cross_once():
    @on_ranks(2)
    def _(rank):
        data, mesh = torch.arange(4096.0), dist.init_device_mesh("cpu", (2,))
        sent, all_gather = [], dist.all_gather_into_tensor
        dist.all_gather_into_tensor = lambda *args: (sent.append(args[1].nbytes), all_gather(*args))
        shard = split(data, mesh)
        for sources, targets in ("ab", "a"), ("a", "ab"), ("ab", "ab"):
            tied = torch.zeros(4096, dtype=torch.float16)
            tms.copy_state(dict.fromkeys(sources, shard), dict.fromkeys(targets, tied))
            assert torch.equal(tied, data.half())
        assert sent == [4096] * 3


def test_meshes_of_two_dimensions():
    def build(seed):
        torch.manual_seed(seed)
        return torch.nn.Sequential(torch.nn.Linear(6, 14), torch.nn.Linear(14, 5))

    @on_ranks(4)
    def _(rank):
        mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
        parallel = fully_shard(parallelize_module(build(1), mesh["tp"], plan), mesh=mesh["dp"])
        for source in parallel, fully_shard(build(1), mesh=mesh):
            tms.copy_state(source, target := build(2))
            assert all(map(torch.equal, target.parameters(), build(1).parameters()))
        data = torch.arange(13.0)
        tms.copy_state(split(data, mesh, Shard(0), Shard(0)), whole := torch.zeros(13))
        assert torch.equal(whole, data)
        with pytest.raises(ValueError, match="rank 3 could not copy"):
            tms.copy_state(parallel, target[: 2 - rank // 3])


def test_all_ranks_fail_together_and_write_nothing():
    @on_ranks(2)
    def _(rank):
        mesh = dist.init_device_mesh("cpu", (2,))
        source = {"weight": split(torch.ones(4), mesh), "head": split(torch.ones(1), mesh)}
        target = {"weight": torch.zeros(4), "head": torch.zeros(1)}
        with tms.region("asleep", device="cpu"):
            asleep = torch.zeros(1)
        tms.pause()
        for wrong, kind, message in [
            (target | {"weight": torch.zeros(5)}, ValueError, r"shape \[4\] and the target \[5\]$"),
            (target | {"head": asleep}, ValueError, 'head: .*"asleep" is paused'),
            (target | {"head": target["head"].half()}, ValueError, "rank 0 wants .* and rank 1"),
            ({}, ValueError, "rank 1 could not copy: .*\n  weight .*missing from the target"),
            (None, TypeError, "rank 1 could not copy: .*not NoneType"),
        ]:
            with all_raise(kind, message):
                tms.copy_state(source, wrong if rank == 1 else target)
        partial = DTensor.from_local(torch.ones(4), mesh, [Partial()])
        with all_raise(ValueError, '"weight" has the placement Partial'):
            tms.copy_state(source | {"weight": partial}, target)
        assert not any(map(torch.any, target.values()))
        tms.copy_state(source, target)
        assert all(map(torch.all, target.values()))


def test_a_whole_source_needs_no_other_rank():
    @on_ranks(2)
    def _(rank):
        target = split(torch.zeros(5), dist.init_device_mesh("cpu", (2,)))
        if rank == 1:
            tms.copy_state(torch.arange(5.0), target)
        assert target.full_tensor().tolist() == [0, 0, 0, 3, 4]
