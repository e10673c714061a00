"""The documented ops that the Python package does not use itself."""

import pytest
import torch

import tms
from machine import MIB, until
from tensors import empty, noise, same, tagged

ops = torch.ops.tms


def paused_models(device):
    expected = noise(2 * MIB)
    tensors = {tag: tagged(expected, device, tag) for tag in "ab"}
    tms.pause()
    return tensors, expected


def test_outside_opts_out_of_a_region(device):
    ops.region_enter("a", None, None, torch.device(device))
    ops.outside_enter()
    outer = empty(MIB, device)
    ops.region_exit()
    inner = empty(MIB, device)
    ops.region_exit()
    assert [tms.tag_of(tensor) for tensor in (outer, inner)] == [None, "a"]


def test_an_overlap_wakes_its_tags_and_leases_them(device):
    tensors, expected = paused_models(device)
    ops.overlap_enter(["a"])
    assert same(tensors["a"], expected)
    with pytest.raises(RuntimeError, match="lease"):
        tms.pause("a")
    ops.overlap_exit()
    assert tms.pause("a").bytes == 2 * MIB


def test_a_request_waits_for_the_lease_that_has_its_room(device):
    tensors, expected = paused_models(device)
    residency = ops.residency(2 * MIB, torch.device(device))
    first, second = ops.residency_use(residency, "a"), ops.residency_request(residency, "b")
    assert not ops.lease_wait(second, 0.05)
    with pytest.raises(RuntimeError, match="was not resident within"):
        ops.residency_use(residency, "b", 0.05)
    assert same(tensors["a"], expected)
    ops.lease_release(first)
    assert ops.lease_wait(second)
    assert tms.is_paused("a")
    assert same(tensors["b"], expected)


def test_tags_are_prefetched_and_leased_together(device):
    tensors, expected = paused_models(device)
    residency = ops.residency(4 * MIB, torch.device(device))
    ops.residency_prefetch(residency, "a")
    until(lambda: not tms.is_paused("a"))
    assert tms.is_paused("b")
    lease = ops.residency_use_all(residency, ["a", "b"])
    assert all(same(tensor, expected) for tensor in tensors.values())
    ops.lease_release(lease)
    assert ops.residency_stats(residency)["leases"] == 0
