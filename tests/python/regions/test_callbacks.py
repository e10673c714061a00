"""Limits, out-of-memory callbacks and observers."""

import ctypes
import threading

import pytest
import torch

import tms
from machine import MIB, run
from tensors import empty, noise, same, tagged


def test_a_limit_caps_the_live_bytes_of_one_tag(device):
    tms.set_limit("a", 4 * MIB)
    first = tagged(noise(3 * MIB), device)
    tms.pause()
    with pytest.raises(torch.OutOfMemoryError, match=r"has 3\.00 MiB and a limit of 4\.00 MiB"):
        tagged(noise(2 * MIB), device)
    tagged(noise(8 * MIB), device, "b")
    del first
    tagged(noise(4 * MIB), device)
    tms.set_limit("a", None)
    tagged(noise(8 * MIB), device)
    with pytest.raises(ValueError, match="cannot be negative"):
        tms.set_limit("a", -1)


def test_a_callback_frees_something_and_the_allocation_succeeds(device):
    tms.set_limit("a", 4 * MIB)
    cache, shortages = [tagged(noise(MIB), device) for _ in range(4)], []

    def evict(shortage):
        shortages.append(shortage)
        return cache.pop() is not None

    with tms.on_out_of_memory(evict):
        tensor = tagged(noise(2 * MIB), device)
    assert shortages == [tms.Shortage("a", tensor.device, 2 * MIB)] * 2
    with pytest.raises(torch.OutOfMemoryError):
        tagged(noise(MIB), device)


def test_a_callback_pauses_a_tag_for_torch_and_for_a_resume():
    torch.cuda.set_per_process_memory_fraction(100 * MIB / torch.cuda.mem_get_info()[1])
    source = noise(60 * MIB)
    first, asked = tagged(source, "cuda", "first", backup="host"), []

    def pause_all(shortage):
        asked.append((shortage.tag, shortage.bytes))
        return tms.pause().bytes > 0

    with tms.on_out_of_memory(pause_all):
        empty(50 * MIB, "cuda")
        second = tagged(source, "cuda", "second")
        tms.resume("first")
    assert asked == [(None, 50 * MIB), ("first", second.nbytes)]
    assert same(first, source)


def throws(_):
    raise KeyError("oops")


@pytest.mark.parametrize(
    "callback",
    [throws, lambda _: True, lambda _: empty(1 << 50, "cpu")],
    ids=["throws", "insists", "allocates"],
)
def test_a_bad_callback_leaves_an_ordinary_error(callback):
    errors = []

    def fail():
        with tms.region(device="cpu"), pytest.raises(torch.OutOfMemoryError) as error:
            empty(1 << 50, "cpu")
        errors.append(error)

    with tms.on_out_of_memory(callback):
        threads = [threading.Thread(target=fail) for _ in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert len(errors) == 4


def test_observers_hear_everything_in_order_whatever_they_do(device):
    events = []
    tms.capture_all("a", device=device)
    with tms.observe(throws), tms.observe(lambda _: empty(8, device)), tms.observe(events.append):
        tensor = empty(MIB, device)
        place = ("a", tensor.device, tensor.data_ptr(), MIB)
        del tensor
        # This one is freed while the exception is on its way.
        with pytest.raises(ZeroDivisionError):
            [empty(MIB, device), 1 / 0]
    empty(MIB, device)
    assert events == [tms.MemoryEvent(kind, *place) for kind in ("allocate", "free")] * 2


def test_callbacks_that_are_never_closed_do_not_trouble_the_exit():
    script = """
        import torch, tms
        tms.capture_all(device="cpu")
        tms.observe(lambda event: print(event.kind))
        tms.on_out_of_memory(print)
        tensor = torch.empty(3)
    """
    assert run(script) == "allocate"


def test_an_observer_may_close_subscriptions_and_the_process_may_fork():
    script = """
        import os, sys, threading, torch, tms
        tms.capture_all(device="cpu")
        inside, forked = threading.Event(), threading.Event()
        def observer(event):
            inside.set()
            forked.wait()
            other.close()
            own.close()
        other, own = tms.observe(bool), tms.observe(observer)
        torch.empty(3)
        inside.wait()
        if os.fork() == 0:
            sys.exit()
        forked.set()
        print(os.wait()[1])
    """
    assert run(script) == "0"


def test_a_callback_from_c_leaves_python_s_in_place():
    calls, kind = [], ctypes.CFUNCTYPE(ctypes.c_int)
    set_callback = ctypes.CDLL(tms.library_path).tms_set_out_of_memory_callback
    with tms.on_out_of_memory(lambda _: calls.append("python")), tms.region("a", device="cpu"):
        tms.set_limit("a", 0)
        for callback in kind(lambda: calls.append("c") or 0), None:
            set_callback(callback)
            with pytest.raises(torch.OutOfMemoryError):
                torch.empty(8)
    assert calls == ["python", "c", "python"]
