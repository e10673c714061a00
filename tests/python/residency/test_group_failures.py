"""Members of a group that are killed or stopped."""

import os
import random
import signal
import time
from pathlib import Path

import pytest
import torch

import tms
from machine import HAS_GPU, MIB, until
from members import FORK, SIZE, Member, Program, die_with_the_test, until_listed
from tensors import tagged

PAGE = os.sysconf("SC_PAGE_SIZE")


def leave_a_child(_program):
    """As a data loader does. The child has copies of all descriptors."""
    if (child := os.fork()) == 0:
        time.sleep(100)
        os._exit(0)
    return child


def test_a_killed_members_share_returns_with_its_memory(group, device):
    first, second = (Member(group, 1, tag, device) for tag in "ab")
    first.lease("a")
    child = first.run(leave_a_child)
    second.start("use", "b")
    assert not second.pipe.poll(0.3)
    os.kill(first.pid, signal.SIGKILL)
    if device == "cuda" and HAS_GPU:
        # NVIDIA's driver keeps a dead process's memory for as long as a child has its descriptors.
        assert not second.pipe.poll(0.5)
    else:
        assert second.pipe.poll(10)
    os.kill(child, signal.SIGKILL)
    second.finish()


def test_a_stopped_member_costs_a_timeout_that_names_it(group):
    first, second = Member(group, 2, "a"), Member(group, 2, "bc")
    first.use("a")
    until_listed(group, "a", bytes=SIZE, leases=0)
    with first.stopped():
        second.use("b")
        # The stopped member's tag is the first choice, and then the member's own goes instead.
        second.lease("c")
        with pytest.raises(TimeoutError, match=f"process {first.pid} does not respond"):
            second.use("b", 0.3)
        with pytest.raises(TimeoutError, match=f"process {first.pid} has room that is needed"):
            second.use("b", None)
    first.use("a")
    second.use("b")
    assert first.resident() == {}


def prefetch_and_wait(program, tag):
    program.residency.prefetch(tag)
    until(program.resident)


@pytest.mark.parametrize("is_prefetch", [False, True])
def test_a_stopped_member_loses_its_place_in_the_queue(group, is_prefetch):
    holder, earlier, later = (Member(group, 1, tag) for tag in "abc")
    holder.use("a")
    until_listed(group, "a", bytes=SIZE, leases=0)
    with holder.stopped():
        earlier.start("use", "b")
        until_listed(group, "b", waiting=1)
        earlier.stop()
    later.run(prefetch_and_wait if is_prefetch else Program.use, "c")
    os.kill(earlier.pid, signal.SIGCONT)
    earlier.finish()


def work(group, budget, seed, addresses, answers):
    """Each pass checks every byte, and then changes them all. A wrong one ends the process."""
    die_with_the_test()
    torch.set_num_threads(1)
    rng, values, tensors = random.Random(seed), [0, 0], []
    for tag in "01":
        tensors.append(
            tagged(torch.zeros(SIZE // 2 // 8, dtype=torch.int64), "cpu", tag, backup="disk")
        )
        address = tensors[-1].data_ptr()
        tms.pause(tag)
        addresses[int(tag)] = address
    residency = tms.Residency(budget, device="cpu", shared=group, partial=seed % 2 == 0)
    while True:
        chosen = rng.choice([[0], [1], [0], [1], [0, 1]])
        with residency.use(list(map(str, chosen)), timeout=100):
            for index in chosen:
                assert tensors[index].eq(values[index]).all()
                values[index] = rng.getrandbits(60)
                tensors[index].fill_(values[index])
        answers.value += 1
        time.sleep(rng.random() / 200)


class Worker:
    def __init__(self, *arguments):
        self.addresses, self.answers = FORK.RawArray("Q", 2), FORK.RawValue("Q")
        self.process = FORK.Process(target=work, args=(*arguments, self.addresses, self.answers))
        self.process.start()

    def resident(self):
        """The bytes of its tensors that the kernel has in RAM."""
        with Path(f"/proc/{self.process.pid}/pagemap").open("rb", buffering=0) as pages:
            count, starts = SIZE // 2 // PAGE, filter(None, self.addresses)
            entries = b"".join(
                os.pread(pages.fileno(), count * 8, start // PAGE * 8) for start in starts
            )
        return PAGE * sum(flags >> 7 for flags in entries[7::8])


def test_eight_members_that_are_killed_at_random_never_pass_the_budget(group):
    rng, budget = random.Random(17), 14 * MIB
    workers, peak = [Worker(group, budget, seed) for seed in range(8)], 0
    for seed in range(8, 48):
        for _ in range(8):
            time.sleep(rng.random() / 50)
            for worker in workers:
                os.kill(worker.process.pid, signal.SIGSTOP)
            for worker in workers:
                event = os.waitid(os.P_PID, worker.process.pid, os.WSTOPPED | os.WEXITED)
                assert event.si_code == os.CLD_STOPPED
            peak = max(peak, sum(worker.resident() for worker in workers))
            for worker in workers:
                os.kill(worker.process.pid, signal.SIGCONT)
        victim = workers.pop(rng.randrange(8))
        victim.process.kill()
        victim.process.join()
        assert victim.process.exitcode == -signal.SIGKILL
        workers.append(Worker(group, budget, seed))
    goals = [(worker, worker.answers.value + 10) for worker in workers]
    until(lambda: all(worker.answers.value >= goal for worker, goal in goals))
    assert budget - SIZE // 2 < peak <= budget


@pytest.mark.parametrize("harm", [Member.stop, Member.kill])
def test_a_queue_goes_on_past_a_member_that_fails_in_it(group, harm):
    holder, *queue = (Member(group, 1, tag) for tag in "abcde")
    holder.use("a")
    until_listed(group, "a", bytes=SIZE, leases=0)
    with holder.stopped():
        for member, tag in zip(queue, "bcde", strict=True):
            member.start("use", tag)
            until_listed(group, tag, waiting=1)
        harm(queue.pop(1))
    for member in queue:
        member.finish()
    assert sum(len(member.resident()) for member in queue) == 1
