"""tms's own calls, and a pass that wakes its model, hold the tags that they use."""

import asyncio
import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.multiprocessing
from torch import nn

import tms
from machine import MIB, call, until
from tensors import empty, equal, noise, same, tagged


@contextlib.contextmanager
def repeating(step):
    """Another thread runs `step` over and over."""

    def repeat():
        while not is_over.is_set():
            step()

    is_over = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(repeat)
        try:
            yield
        finally:
            is_over.set()
        result.result()


def test_copies_and_saves_survive_the_switches_of_another_thread(device, tmp_path):
    expected = {name: noise(8 * MIB) for name in "xyz"}
    source = {name: tagged(tensor, device) for name, tensor in expected.items()}
    with repeating(lambda: (tms.pause("a"), tms.resume("a"))):
        for _ in range(15):
            target = {name: empty(8 * MIB, device) for name in source}
            tms.copy_state(source, target)
            assert equal(target, expected)
            tms.save(source, tmp_path)
            assert equal(tms.load(tmp_path, "check", device="cpu"), expected)


def test_a_callback_cannot_pause_what_its_own_call_holds():
    def pause_it(shortage):
        with pytest.raises(RuntimeError, match="in use by a call that this thread is inside"):
            tms.pause("a")
        refusals.append(shortage.tag)

    refusals, _first = [], tagged(noise(MIB), "cpu")
    tms.set_limit("a", MIB)
    with tms.on_out_of_memory(pause_it), pytest.raises(torch.OutOfMemoryError):
        tms.adopt(noise(MIB), "a")
    assert refusals == ["a"]


def test_a_summary_survives_tags_that_come_and_go():
    def serve():
        tagged(noise(1024), "cpu", "request")
        tms.remove("request")

    with repeating(serve):
        assert all("(all)" in tms.summary() for _ in range(3000))


def receive(inbox, outbox):
    while (tensor := inbox.get(timeout=60)) is not None:
        outbox.put(tensor.cpu().numpy().tobytes())
        del tensor


def puts_and_pauses(device):
    context = torch.multiprocessing.get_context("spawn")
    inbox, outbox = context.Queue(), context.Queue()
    (child := context.Process(target=receive, args=(inbox, outbox))).start()
    for delay in 0, 0, 0.001, 0.01:
        inbox.put(tensor := tagged(source := noise(24 * MIB), device))
        time.sleep(delay)
        tms.pause()
        assert outbox.get(timeout=60) == source.numpy().tobytes()
        tms.resume()
        assert same(tensor, source)
    inbox.put(None)
    child.join()


def test_a_pause_just_after_a_put_loses_no_message(device):
    call(puts_and_pauses, device)


def waking(tag, device):
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(4))).requires_grad_(False)
    expected = model.to(device)(torch.ones(1024, device=device))
    tms.adopt(model, tag)
    tms.overlap(model)
    return model, lambda: torch.equal(model(torch.ones(1024, device=device)), expected)


@pytest.mark.parametrize("is_paused", [False, True])
def test_a_pass_is_not_paused_half_way(is_paused, compute):
    def try_to_pause(*_):
        with pytest.raises(RuntimeError, match="leased"):
            ThreadPoolExecutor(1).submit(tms.pause, "a").result()

    model, is_right = waking("a", compute)
    assert is_right()
    tms.pause("a" if is_paused else [])
    with model[1].register_forward_hook(try_to_pause):
        assert is_right()
    assert tms.pause("a").bytes > 0


def test_passes_take_turns_within_a_budget(compute):
    checks = [waking(tag, compute)[1] for tag in "abc"]
    budget = tms.stats("a")["resident_bytes"]
    tms.pause()
    tms.reset_peak_stats()
    with tms.Residency(budget, device=compute) as residency, ThreadPoolExecutor(3) as pool:
        residency.add(list("abc"))
        assert all(pool.map(lambda is_right: is_right(), checks * 8))
        assert residency.stats()["leases"] == 0
    assert tms.stats()["peak_resident_bytes"] <= budget


def test_a_pass_under_a_task_s_lease_goes_ahead_of_the_queue():
    is_right, _other = waking("a", "cpu")[1], waking("b", "cpu")
    residency = tms.Residency(tms.stats("a")["resident_bytes"], device="cpu")
    tms.pause()

    async def serve():
        async with residency.use_async("a"):
            waiting = asyncio.ensure_future(residency.use_async("b"))
            await asyncio.to_thread(until, lambda: residency.stats()["waiting"])
            for _ in range(20):
                assert await asyncio.to_thread(is_right)
        (await waiting).release()

    asyncio.run(serve())
    assert (residency.stats()["hits"], residency.stats()["misses"]) == (0, 2)


def test_an_interrupted_pass_gives_up_its_lease():
    def interrupt(*_):
        raise KeyboardInterrupt

    (model, is_right), _other = waking("a", "cpu"), waking("b", "cpu")
    residency = tms.Residency(tms.stats("a")["resident_bytes"], device="cpu")
    tms.pause()
    residency.add("a")
    with model[1].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        is_right()
    residency.use("b", timeout=60).release()
    assert is_right()


def test_an_offload_may_be_removed_while_other_threads_use_it():
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(24))).requires_grad_(False)
    expected = model(inputs := torch.ones(256))
    for _ in range(15):
        handle = tms.offload(model, 4 * MIB, device="cpu")
        with repeating(lambda: torch.testing.assert_close(model(inputs), expected)):
            time.sleep(0.01)
            handle.remove()


def test_a_pass_that_its_own_thread_s_lease_leaves_no_room_raises():
    _first, (_, is_right) = waking("a", "cpu"), waking("b", "cpu")
    residency = tms.Residency(tms.stats("a")["resident_bytes"], device="cpu")
    tms.pause()
    residency.add("b")
    with residency.use("a"), pytest.raises(torch.OutOfMemoryError, match='tags "a", "b"'):
        is_right()
    assert is_right()


def test_a_model_may_pause_itself_after_each_pass():
    model, is_right = waking("a", "cpu")
    model.register_forward_hook(lambda *_: tms.pause("a") and None)
    assert all(is_right() and tms.is_paused("a") for _ in range(2))


def test_a_forked_child_can_run_a_model_that_wakes_itself():
    torch.set_num_threads(1)
    _model, is_right = waking("a", "cpu")
    (child := torch.multiprocessing.get_context("fork").Process(target=is_right)).start()
    child.join()
    assert child.exitcode == 0


def test_a_wait_for_an_arrival_lets_go_of_the_gil():
    small, large = tagged(noise(8), "cpu"), tagged(noise(64 * MIB), "cpu")
    expected, queue = small.tolist(), torch.multiprocessing.get_context("spawn").Queue()
    tms.pause()
    queue.put(large)
    time.sleep(0.01)
    tms.resume_async()
    assert small.tolist() == expected
