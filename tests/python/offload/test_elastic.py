"""With no budget, an offload takes the free memory and gives way."""

import copy

import pytest
import torch
from torch import nn

import tms
from machine import MIB
from tensors import empty, fill_the_card, same


def test_with_room_the_model_is_whole_and_can_be_changed(compute):
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(8)))
    twin, x = copy.deepcopy(model).to(compute), torch.randn(512, device=compute)
    handle = tms.offload(model, device=compute)
    assert handle.stats()["resident_bytes"] == 8 * MIB
    handle.resize(14 * MIB)
    handle.resize(None)
    for each in model, twin:
        each.double()[0].weight.data.mul_(2)
    for _ in range(2):
        assert torch.equal(model(x.double()), twin(x.double()))
    assert handle.stats()["resident_bytes"] == 16 * MIB


MORE_THAN_THE_MARGIN = 330 * MIB


@pytest.mark.alone
@pytest.mark.parametrize("asker", ["torch", "region", "resume", "residency", "op", "offload"])
def test_it_gives_way_to_whatever_runs_out_and_takes_the_room_back(asker):
    def in_a_region():
        with tms.region("cache", backup=None, device="cuda"):
            return empty(MORE_THAN_THE_MARGIN, "cuda")

    def resume():
        tms.resume("cache")
        return paused.pop()

    def lease():
        with tms.Residency("1GB") as residency, residency.use("cache"):
            return paused.pop()

    @torch.library.custom_op("test::hungry", mutates_args=())
    def hungry(weight: torch.Tensor) -> torch.Tensor:
        result = empty(MORE_THAN_THE_MARGIN, "cuda")
        assert same(result[: weight.numel()].copy_(weight), sources[5])
        return result

    def offload():
        weights = [torch.zeros(MORE_THAN_THE_MARGIN // 33, dtype=torch.uint8) for _ in range(33)]
        tms.offload(weights, MORE_THAN_THE_MARGIN, device="cuda")
        return weights

    paused = [in_a_region()] if asker in ("resume", "residency") else []
    tms.pause()
    room, _ballast = empty(410 * MIB, "cuda"), fill_the_card()
    del room
    torch.cuda.empty_cache()
    sources = [torch.full((8 * MIB,), value, dtype=torch.uint8) for value in range(16)]
    tensors = [source.clone() for source in sources]
    handle = tms.offload(tensors, device="cuda")

    def is_whole_after_a_pass():
        assert all(map(same, tensors, sources))
        return handle.stats()["resident_bytes"] == 128 * MIB

    assert is_whole_after_a_pass()
    taken = {
        "torch": lambda: empty(MORE_THAN_THE_MARGIN, "cuda"),
        "region": in_a_region,
        "resume": resume,
        "residency": lease,
        "op": lambda: hungry(tensors[5]),
        "offload": offload,
    }[asker]()
    assert not is_whole_after_a_pass()
    tensors[3].copy_(sources[3].fill_(99))
    assert not is_whole_after_a_pass()
    del taken
    assert any(is_whole_after_a_pass() for _ in range(12))
