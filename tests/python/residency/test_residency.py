"""Python's part in `Residency`. The policy is tested in tests/core/residency.rs."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tms
from machine import MIB, run
from tensors import same, tagged, weights

MODEL = 4 * MIB


def models(device, tags="abc"):
    """Paused, by tag, each with what it should hold."""
    sources = {tag: weights(MODEL) for tag in tags}
    pairs = {
        tag: (tagged(source, device, tag, backup="host"), source) for tag, source in sources.items()
    }
    tms.pause()
    return pairs


def test_threads_share_a_budget(device):
    pairs, residency = models(device, "abcd"), tms.Residency(2 * MODEL, device=device)
    tms.reset_peak_stats()

    def serve(tag):
        with residency.use(tag):
            return same(*pairs[tag]) and residency.stats()["resident_bytes"] <= 2 * MODEL

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(serve, "abacadbdcb" * 6))
    stats = residency.stats()
    assert (stats["hits"] + stats["misses"], stats["leases"], stats["waiting"]) == (60, 0, 0)
    assert stats["resumes"] == stats["evictions"] + 2


def test_a_lease_covers_work_that_is_still_queued():
    pairs, residency = models("cuda"), tms.Residency(MODEL)
    source, stream = weights(MODEL).pin_memory(), torch.cuda.Stream()
    with residency.use("a"), torch.cuda.stream(stream):
        pairs["a"][0].copy_(source, non_blocking=True)
    residency.use("b")
    assert tms.is_paused("a")
    assert same(tms.read_backup(pairs["a"][0]), source)


def test_a_wait_can_time_out_or_be_interrupted(device):
    _pairs, residency = models(device), tms.Residency(MODEL, device=device)
    lease = residency.use("a")
    with pytest.raises(RuntimeError, match='tag "a" is leased'):
        tms.pause()
    with pytest.raises(TimeoutError, match=r'tag "b" was not resident within 0\.1 s'):
        residency.use("b", timeout=0.1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt) as _traceback:
        residency.use("b")
    assert residency.stats()["waiting"] == 0
    lease.release()
    lease.release()
    residency.use("b", timeout=60)


def test_the_count_of_pauses_shows_that_contents_were_discarded(device):
    _pairs, residency = models(device), tms.Residency(MODEL, device=device)
    _cache = tagged(weights(MODEL), device, "cache")
    residency.add("cache", may_discard=True)
    counts = []
    for tag in "cache", "cache", "a", "cache":
        with residency.use(tag):
            counts.append(tms.stats("cache")["pauses"])
    assert counts == [0, 0, 1, 1]


def test_bad_arguments_are_named():
    _pairs, residency = models("cpu"), tms.Residency(MODEL - 1, device="cpu")
    with pytest.raises(torch.OutOfMemoryError, match=r"needs 4\.00 MiB on cpu, and the budget is"):
        residency.use("a")
    for call, message in [
        (lambda: residency.use("z"), "unknown tag"),
        (lambda: residency.use("a", timeout=float("nan")), "a timeout must be 0 or more"),
        (lambda: tms.Residency(-1), "a budget cannot be negative"),
        (lambda: tms.Residency(1, idle_timeout=-1), "a timeout must be 0 or more"),
        (lambda: tms.Residency(1, device="meta"), "only CPU and CUDA"),
        (lambda: tms.Residency(1e12, device="cuda").use("a"), "it is on cpu, which this"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_forked_child_leaves_it_alone():
    pairs, residency = models("cpu"), tms.Residency(MODEL, device="cpu")
    lease = residency.use("a")
    if (child := os.fork()) == 0:
        try:
            residency.use("b")
        except RuntimeError as error:
            del lease, residency
            os._exit(0 if "forked" in str(error) else 1)
        os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert same(*pairs["a"])


def test_the_process_exits_with_leases_held_and_waited_for():
    script = """
        import threading, time, torch, tms
        tensors = []
        for tag in "abc":
            with tms.region(tag, backup="host"):
                tensors.append(torch.empty(1 << 24, device="cuda"))
        residency = tms.Residency(2 << 26)
        lease = residency.use("a")
        residency.prefetch("b")
        residency.prefetch("c")
        full = tms.Residency(1 << 26)
        other_lease = full.use("a")
        threading.Thread(target=full.use, args=["c"], daemon=True).start()
        while not full.stats()["waiting"]:
            time.sleep(0.01)
        time.sleep(0.2)
    """
    assert run(script) == ""
