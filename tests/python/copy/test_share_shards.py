"""Copies from the handles of `share_state` to tensors that several ranks have shards of."""

import copy
import gc
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import tms
from other_process import Other
from ranks import on_ranks
from tensors import equal


def whole(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(*(torch.nn.Linear(*shape) for shape in [(7, 7), (7, 7), (7, 1)]))
    model[1].weight = model[0].weight
    model.register_buffer("scale", torch.rand(3))
    return model


@pytest.mark.parametrize("size", [1, 2])
def test_fp32_shards_reach_whole_bf16_tensors_in_a_process_of_no_group(size):
    def reader():
        target, handle = whole(0).bfloat16(), (yield)
        while True:
            tms.copy_state(handle, target)
            handle = yield {name: tensor.tolist() for name, tensor in target.state_dict().items()}

    with Other(reader) as other:
        other()

        @on_ranks(size)
        def _(rank):
            model, mesh = whole(1), dist.init_device_mesh("cpu", (size,))
            fully_shard(model[2], mesh=mesh)
            tms.adopt(fully_shard(model, mesh=mesh), "trainer")
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for is_paused in False, True:
                model(torch.ones(7)).backward()
                optimizer.step()
                tms.copy_state(model, expected := whole(2).bfloat16())
                with torch.no_grad():
                    model(torch.ones(7))  # The root now shows unsharded copies.
                handle = tms.share_state(model)
                tms.distributed.pause(["trainer"] * is_paused)
                if rank == size - 1:
                    state = expected.state_dict()
                    assert other(handle) == {name: own.tolist() for name, own in state.items()}
                dist.barrier()


def test_a_handle_to_shards_lasts_through_passes_until_any_rank_replaces_one():
    @on_ranks(2)
    def _(rank):
        model, mesh = whole(1), dist.init_device_mesh("cpu", (2,))
        fully_shard(model[2], mesh=mesh)
        tms.adopt(fully_shard(model, mesh=mesh), "trainer")
        handle, old = tms.share_state(model), model.state_dict()

        def copy(*_):
            tms.copy_state(handle, target := whole(2))
            assert equal(target.state_dict(), whole(1).state_dict())

        model[2].register_forward_pre_hook(copy)  # All weights are unsharded then.
        loss = model(torch.ones(7))
        copy()
        loss.backward()
        copy()
        dist.barrier()
        if rank == 1:
            model[0].bias = torch.nn.Parameter(old["0.bias"] + 1)
        dist.barrier()
        with pytest.raises(RuntimeError, match=r'replaced "0\.bias"'):
            copy()
        dist.barrier()


@pytest.mark.parametrize("how", ["foreach", "fused", "compiled"])
def test_ranks_that_are_at_different_steps_are_an_error(how):
    @on_ranks(2)
    def _(rank):
        model, hooks = whole(1), sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks
        before, mesh = dict(hooks), dist.init_device_mesh("cpu", (2,))
        tms.adopt(fully_shard(model, mesh=mesh), "trainer")
        optimizer = torch.optim.Adam(model.parameters(), **{how: True} if how != "compiled" else {})
        step = (
            torch.compile(optimizer.step, backend="eager") if how == "compiled" else optimizer.step
        )
        handle, target = tms.share_state(model), whole(1)
        for _ in range(2):
            model(torch.ones(7)).backward()
            old = copy.deepcopy(target.state_dict())
            if rank == 0:
                step()
            dist.barrier()
            with pytest.raises(RuntimeError, match="some ranks have stepped"):
                tms.copy_state(handle, target)
            assert equal(target.state_dict(), old)
            dist.barrier()
            if rank == 1:
                step()
            tms.copy_state(model, expected := whole(2))
            tms.copy_state(handle, target)
            assert equal(target.state_dict(), expected.state_dict())
        dist.barrier()
        if how != "compiled":  # The compiler keeps what it has seen.
            del model, optimizer, step
            gc.collect()
            assert hooks == before


def test_shards_of_two_dimensions_reach_shards_of_another_layout():
    @on_ranks(4)
    def _(rank):
        def split(tensor, mesh, *placements):
            return distribute_tensor(tensor.clone(), mesh, placements, src_data_rank=None)

        square, line = (dist.init_device_mesh("cpu", shape) for shape in [(2, 2), (4,)])
        data = torch.arange(35.0).view(5, 7)
        layouts = (Shard(0), Shard(1)), (Replicate(), Shard(1)), (Shard(0), Shard(0))
        tms.adopt(source := [split(data, square, *layout) for layout in layouts], "a")
        target = [split(-data, line, Shard(dim)) for dim in (0, 0, 1)]
        tms.copy_state(handle := tms.share_state(source), target)
        assert all(torch.equal(tensor.full_tensor(), data) for tensor in target)
        with pytest.raises(ValueError, match=r"2: the source has shape \[5, 7\]"):
            tms.copy_state(handle, [data.clone(), data.clone(), torch.zeros(7, 5)])
        with pytest.raises(ValueError, match=r'rank 3 could not share.*"3": it is in no tag'):
            tms.share_state(source + [data] * (rank == 3))
