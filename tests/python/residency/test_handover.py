"""Room that passes from one member of a group to another in steps."""

import resource
import time

import pytest
import torch

import tms
from machine import MIB, io_count, until
from members import FORK, SIZE, Member, die_with_the_test, until_listed, use_all
from tensors import noise, same, tagged


def evictions(program):
    return program.residency.stats()["evictions"]


def test_a_request_fills_the_free_room_while_it_waits_for_an_eviction(group, device):
    first = Member(group, 1.5, "a", device)
    second = Member(group, 1.5, "b", device, idle_timeout=0.01)
    first.use("a")
    until_listed(group, "a", bytes=SIZE, leases=0)
    with first.stopped():
        second.start("lease", "b")
        until_listed(group, "b", bytes=SIZE // 2, waiting=1)
    second.finish()
    assert second.resident() == {"b": 8}
    # The lease has needed only half of the other tag's room, so the rest may still be leaving.
    until(lambda: first.resident() == {})
    assert second.run(evictions) == 0


def add_scratch(program, tag):
    program.scratch = tagged(torch.ones(MIB), "cpu", tag, backup=None)


def test_a_request_that_times_out_keeps_nothing_that_cannot_be_evicted(group):
    first, second = Member(group, 2, "a"), Member(group, 2, "b")
    second.run(add_scratch, "b")
    first.use("a")
    until_listed(group, "a", bytes=SIZE, leases=0)
    with first.stopped(), pytest.raises(TimeoutError):
        second.use("b", 0.3)
    assert second.resident() == {"b": 4}


def use_four_blocks(program, tag):
    if tag not in program.tensors:
        program.sources[tag] = noise(64 * MIB).chunk(4)
        with tms.region(tag, backup="disk", device="cpu"):
            program.tensors[tag] = [tensor.clone() for tensor in program.sources[tag]]
    with program.residency.use(tag):
        assert all(map(same, program.tensors[tag], program.sources[tag]))


def allow_discarding(program, tag):
    add_scratch(program, tag)
    program.residency.add(tag, may_discard=True)


@pytest.mark.parametrize(("discards", "left"), [(False, 64 - 40), (True, 64 + 4)])
def test_a_tag_leaves_in_steps_unless_a_failed_step_would_lose_something(group, discards, left):
    first, second = Member(group, 9, ""), Member(group, 9, "bcdefghij")
    first.run(use_four_blocks, "a")
    if discards:
        first.run(allow_discarding, "a")
    resource.prlimit(first.pid, resource.RLIMIT_FSIZE, (40 * MIB, resource.RLIM_INFINITY))
    with pytest.raises(torch.OutOfMemoryError, match=f"process {first.pid}"):
        second.run(use_all, list("bcdefghij"))
    assert (first.resident(), first.run(evictions)) == ({"a": left}, not discards)
    first.run(use_four_blocks, "a")


def reads_for_a_handover(group, count):
    """All members ask for the room again and again, until each has had it three times."""

    def member():
        die_with_the_test()
        tensor = tagged(expected := noise(1000), "cpu")
        tms.pause()
        with tms.Residency(2 * MIB, device="cpu", shared=f"{group}{count}") as residency:
            barrier.wait()
            before = io_count("syscr")
            while residency.stats()["misses"] < 3:
                with residency.use("a", timeout=100):
                    assert same(tensor, expected)
                    time.sleep(0.005)
                    if barrier.n_waiting == count - 1:
                        break
            results.put((io_count("syscr") - before, residency.stats()["misses"]))
            barrier.wait()

    barrier, results = FORK.Barrier(count, timeout=200), FORK.Queue()
    members = [FORK.Process(target=member) for _ in range(count)]
    for process in members:
        process.start()
    total, misses = map(sum, zip(*(results.get(timeout=200) for _ in members), strict=True))
    # The barrier's memory would be reused while the last of them are still at it.
    for process in members:
        process.join()
    assert misses >= 3 * (count - 1)
    return total / misses


def test_a_handover_takes_no_more_looks_at_the_group_in_a_large_one(group):
    # A look reads the record of each member. Waking all who wait would make this about 64 times.
    assert reads_for_a_handover(group, 64) < 2 * 8 * reads_for_a_handover(group, 8)
