"""Regions around code that suspends, and around code that starts threads."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tms


def here(device="cpu"):
    """The tag that a new tensor joins."""
    return tms.tag_of(torch.empty(64, device=device))


def region(tag, **options):
    return tms.region(tag, **{"device": "cpu"} | options)


async def look_twice(device="cpu"):
    first = here(device)
    await asyncio.sleep(0.01)
    return {first, here(device)}


async def with_statement(tag):
    with region(tag):
        return await look_twice()


async def decorator(tag):
    return await region(tag)(look_twice)()


async def context_manager(tag):
    @contextlib.contextmanager
    def loading():
        with region(tag):
            yield

    with loading():
        return await look_twice()


async def async_context_manager(tag):
    @contextlib.asynccontextmanager
    async def loading():
        with region(tag):
            await asyncio.sleep(0)
            yield

    async with loading():
        return await look_twice()


async def exit_stack(tag):
    def enter(stack):
        stack.enter_context(region(tag))

    with contextlib.ExitStack() as stack:
        enter(stack)
        return await look_twice()


async def by_hand(tag):
    def enter():
        (scope := region(tag)).__enter__()
        return scope

    scope = enter()
    seen = await look_twice()
    scope.__exit__(None, None, None)
    return seen


async def child_task(tag):
    with region(tag):
        return await asyncio.create_task(look_twice())


async def async_generator(tag):
    async def tags():
        with region(tag):
            yield await look_twice()
            yield await look_twice()

    return {item async for seen in tags() if here() is None for item in seen}


async def decorated_async_generator(tag):
    @region(tag)
    async def tags():
        yield await look_twice()

    return {item async for seen in tags() if here() is None for item in seen}


@pytest.mark.parametrize(
    "use",
    [
        with_statement,
        decorator,
        context_manager,
        async_context_manager,
        exit_stack,
        by_hand,
        child_task,
        async_generator,
        decorated_async_generator,
    ],
)
def test_each_task_has_its_own_region(use):
    async def main():
        return await asyncio.gather(use("a"), use("b"), look_twice(), use("c"))

    assert asyncio.run(main()) == [{"a"}, {"b"}, {None}, {"c"}]
    assert here() is None


def test_tasks_may_share_one_region_object_and_opt_out(device):
    shared = region("shared", device=device)

    async def use(scope, delay):
        with scope:
            await asyncio.sleep(delay)
            return await look_twice(device)

    async def main():
        uses = use(shared, 0), use(tms.outside(), 0.01), use(shared, 0.03), look_twice(device)
        return await asyncio.gather(*uses)

    with region("whole", device=device):
        assert asyncio.run(main()) == [{"shared"}, {None}, {"shared"}, {"whole"}]


def test_a_cancelled_task_leaves_its_region():
    async def main():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(region("a")(asyncio.sleep)(60), 0.01)

    asyncio.run(main())
    tms.remove("a")


def tags_in(tag):
    with region(tag):
        yield here()
        yield here()


def test_a_generator_s_region_does_not_reach_its_caller():
    with region("caller"):
        seen = [(*both, here()) for both in zip(tags_in("a"), tags_in("b"), strict=True)]
    assert seen == [("a", "b", "caller")] * 2
    next(abandoned := tags_in("c"))
    del abandoned
    tms.remove("c")


def test_a_generator_that_changes_threads_needs_the_decorator():
    @region("a")
    def echo():
        try:
            yield here(), (yield here())
        except KeyError:
            yield here()

    decorated, plain = echo(), tags_in("a")
    assert next(decorated) == next(plain) == "a"
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(decorated.send, 5).result() == ("a", 5)
        assert pool.submit(decorated.throw, KeyError()).result() == "a"
        with pytest.raises(RuntimeError, match="another thread has entered"):
            pool.submit(list, plain).result()
    assert here() is None


def test_threads_are_in_a_region_that_asks_until_it_ends(device):
    def nested():
        with ThreadPoolExecutor(1) as inner:
            return inner.submit(here, device).result()

    early, pool, plain, out = (ThreadPoolExecutor(1) for _ in range(4))
    early.submit(here).result()
    with region("a", device=device, threads=True):
        assert pool.submit(here, device).result() == pool.submit(nested).result() == "a"
        assert early.submit(here, device).result() is None
        with tms.outside():
            assert out.submit(here, device).result() is None
    with region("b", device=device):
        assert pool.submit(here, device).result() is plain.submit(here, device).result() is None


def test_a_thread_s_own_run_method_and_regions_still_apply():
    class Loader(threading.Thread):
        def run(self):
            with region("own"):
                self.seen = [here()]
            self.seen.append(here())

    with region("a", threads=True):
        (loader := Loader()).start()
        loader.join()
    assert loader.seen == ["own", "a"]


def test_a_task_s_region_does_not_deadlock_with_a_thread_that_shares_a_generator():
    """`randperm` allocates under the generator's lock, which `manual_seed` takes with the GIL."""

    async def shuffle():
        with region("a"):
            tags = {tms.tag_of(torch.randperm(64)) for _ in range(3000)}
        is_over.set()
        return tags

    def seed():
        while not is_over.wait(0.0001):
            torch.default_generator.manual_seed(0)

    is_over = threading.Event()
    threading.Thread(target=seed, daemon=True).start()
    assert asyncio.run(shuffle()) == {"a"}
