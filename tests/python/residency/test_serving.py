"""What a long-running server needs: asyncio, several tags at once, and tags that come and go."""

import asyncio
import logging
import random
import threading

import pytest
import torch

import tms
from machine import MIB, rss, until
from tensors import empty, noise, same, tagged

SIZE = 4 * MIB


def models(device, names):
    data = {name: noise(SIZE) for name in names}
    tensors = {name: tagged(data[name], device, name, backup="disk") for name in names}
    tms.pause(names)
    return lambda name: same(tensors[name], data[name])


def test_concurrent_requests_on_one_event_loop_are_all_served(device):
    is_right, residency = models(device, list("abc")), tms.Residency(SIZE, device=device)

    async def request(name):
        async with residency.use_async(name, timeout=60):
            await asyncio.sleep(0.005)
            return is_right(name)

    async def main():
        return await asyncio.gather(*(request("abc"[number % 3]) for number in range(20)))

    assert asyncio.run(main()) == [True] * 20
    assert residency.stats()["leases"] == 0


def test_cancelling_at_any_moment_leaks_no_lease():
    is_right, residency = models("cpu", list("abc")), tms.Residency(SIZE, device="cpu")
    rng = random.Random(12)

    async def request(name):
        async with residency.use_async(name):
            await asyncio.sleep(0.001)
            assert is_right(name)

    async def main():
        tasks = [asyncio.create_task(request(rng.choice("abc"))) for _ in range(200)]
        for task in tasks:
            asyncio.get_running_loop().call_later(rng.random() ** 3 / 10, task.cancel)
        # The errors' tracebacks keep the handles alive, so only a release ends these leases.
        return await asyncio.gather(*tasks, return_exceptions=True)

    outcomes = asyncio.run(main())
    assert {type(outcome) for outcome in outcomes} <= {type(None), asyncio.CancelledError}
    assert (residency.stats()["leases"], residency.stats()["waiting"]) == (0, 0)


def test_an_awaited_lease_times_out_and_fails_as_use_does():
    _, residency = models("cpu", list("ab")), tms.Residency(SIZE, device="cpu")

    async def main():
        with await residency.use_async("a"):
            with pytest.raises(TimeoutError, match='"b"'):
                await residency.use_async("b", timeout=0.02)
            asyncio.get_running_loop().call_later(0.02, residency.close)
            with pytest.raises(RuntimeError, match="closed"):
                await residency.use_async("b")

    asyncio.run(main())


def test_several_tags_come_together(device):
    is_right, residency = models(device, list("abc")), tms.Residency(2.0 * SIZE, device=device)
    with pytest.raises(torch.OutOfMemoryError):
        residency.use(["a", "b", "c"])
    with residency.use("c"), pytest.raises(TimeoutError, match='"a" and "b"'):
        residency.use(["a", "b"], timeout=0.05)
    assert tms.is_paused("a")
    with residency.use(("a", "b")), residency.use([]):
        assert is_right("a")
        assert is_right("b")


def test_a_resume_can_be_awaited(device):
    is_right = models(device, ["a"])

    async def main():
        pending = tms.resume_async(["a"])
        return await asyncio.gather(pending, pending, tms.resume_async([]))

    assert [report.bytes for report in asyncio.run(main())] == [SIZE, SIZE, 0]
    assert is_right("a")


def test_a_failed_background_resume_is_logged_unasked(caplog):
    _kept = models("cuda", ["a"])
    torch.cuda.set_per_process_memory_fraction(0.0)
    tms.resume_async("a")
    warnings = until(
        lambda: [record for record in caplog.records if record.levelno == logging.WARNING]
    )
    assert 'resume "a"' in warnings[0].getMessage()

    async def main():
        await tms.resume_async("a")

    with pytest.raises(torch.OutOfMemoryError):
        asyncio.run(main())


def test_a_tag_is_not_evicted_while_a_thread_loads_into_it(device):
    is_right, residency = models(device, ["b"]), tms.Residency(SIZE, device=device)
    data, is_loading, may_finish, loaded = noise(SIZE), threading.Event(), threading.Event(), []

    def load():
        with tms.region("a", backup="disk", device=device):
            residency.add("a")
            loaded.append(empty(SIZE, device))
            is_loading.set()
            may_finish.wait()
            loaded[0].copy_(data)

    threading.Thread(target=load, daemon=True).start()
    is_loading.wait()
    with pytest.raises(TimeoutError, match="open regions"):
        residency.use("b", timeout=0.2)
    may_finish.set()
    with residency.use("b", timeout=60):
        assert is_right("b")
    with residency.use("a", timeout=60):
        assert same(loaded[0], data)


def test_a_request_that_its_own_thread_s_region_blocks_fails_at_once():
    _tensors = [tagged(noise(4 * MIB), "cpu", tag, backup="disk") for tag in "ab"]
    tms.pause("b")
    residency = tms.Residency(4 * MIB, device="cpu")
    residency.add("a")
    with tms.region("a", backup="disk", device="cpu"), pytest.raises(RuntimeError, match="region"):
        residency.use("b", timeout=100)
    (lease := residency.use("b")).release()
    with pytest.raises(RuntimeError, match="has been released"), lease:
        pass


def test_a_model_is_replaced_and_its_tag_removed(device):
    residency = tms.Residency(SIZE, device=device)
    cycle = [tagged(noise(SIZE), device, "v1", backup="disk")]
    cycle.append(cycle)
    with residency.use("v1"), pytest.raises(RuntimeError, match="lease"):
        tms.remove("v1")
    residency.remove("v1")
    with pytest.raises(RuntimeError, match=r"4\.0+ MiB"):
        tms.remove("v1")
    del cycle
    tms.remove(["v1"])
    assert (tms.tags(), tms.stats()["resident_bytes"]) == ([], 0)
    with pytest.raises(ValueError, match="unknown tag"):
        residency.use("v1")


def test_tags_that_come_and_go_leave_nothing_behind():
    residency = tms.Residency(SIZE, device="cpu")

    def churn(numbers):
        for tag in map("request {}".format, numbers):
            with tms.region(tag, device="cpu"):
                empty(1024, "cpu")
            residency.add(tag)
            tms.remove(tag)
        return rss()

    before = churn(range(2000))
    assert churn(range(2000, 22_000)) - before < MIB


def test_a_list_names_its_tags_and_an_empty_list_names_none(device):
    _kept = [tagged(noise(MIB), device, tag) for tag in "abc"]

    def paused():
        return "".join(filter(tms.is_paused, tms.tags()))

    assert (tms.pause([]).bytes, paused()) == (0, "")
    assert (tms.pause(["a"], "b", {"a"}).bytes, paused()) == (2 * MIB, "ab")
    assert (tms.resume(()).bytes, tms.resume_async([]).wait().bytes, paused()) == (0, 0, "ab")
    assert (tms.resume(tag for tag in "ab").bytes, paused()) == (2 * MIB, "")
