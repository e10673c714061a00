"""Partial pauses, and what other threads can do while a switch is running."""

import resource
import threading
import time

import pytest
import torch

import tms
from machine import MIB
from tensors import empty, noise, same, tagged, used


def test_a_partial_pause_frees_what_it_is_asked_for(device):
    sources = [noise(16 * MIB) for _ in range(6)]
    tensors = [tagged(tensor, device, backup="disk") for tensor in sources]
    assert tms.pause("a", nbytes=0).bytes == 0
    assert not tms.is_paused("a")
    freed = tms.pause("a", nbytes=2e7).bytes
    assert 2e7 <= freed <= 32 * MIB
    assert tms.is_paused("a")
    assert tms.stats("a")["resident_bytes"] == 96 * MIB - freed
    with tms.guard():
        assert same(tensors[0], sources[0])
        with pytest.raises(RuntimeError, match="which is paused"):
            tensors[5].clone()
    assert all(map(same, map(tms.read_backup, tensors), sources))
    assert tms.resume("a").bytes == freed
    assert all(map(same, tensors, sources))


def test_a_partial_pause_says_when_it_falls_short():
    tensor = tagged(noise(MIB), "cpu", backup="disk")
    with pytest.warns(UserWarning, match="had only"):
        assert tms.pause("a", nbytes=1e9).bytes == tensor.nbytes
    for size in -1, 0.5, float("nan"):
        with pytest.raises(ValueError, match="tms: "):
            tms.pause("a", nbytes=size)


def test_a_partial_residency_moves_only_what_does_not_fit(device):
    sources = [noise(16 * MIB) for _ in range(4)]
    models = {}
    for tag in "abc":
        models[tag] = [
            tagged(tensor, device, tag, backup="disk", retain=True) for tensor in sources
        ]
        tms.pause(tag)
    residency = tms.Residency(11 * 16 * MIB, device=device, partial=True)
    for turn, tag in enumerate("abc" * 3):
        assert tms.stats(tag)["paused_bytes"] == (64 if turn < 3 else 16) * MIB
        with residency.use(tag):
            assert all(map(same, models[tag], sources))
    assert tms.stats()["resident_bytes"] == 11 * 16 * MIB


def test_frees_allocations_and_queries_go_on_during_a_switch(device):
    source = noise(256 * MIB)
    kept = tagged(source, device, backup="disk")

    def finish_before_a_pause():
        """If any of the calls waited for the pause, the loop would end after its first turn."""
        doomed = [tagged(source[:4096], device, backup="disk") for _ in range(3)]
        switch = threading.Thread(target=tms.pause, args=["a"])
        switch.start()
        while tms.stats("a")["paused_bytes"] == 0:
            time.sleep(0.001)
        while doomed and not tms.is_paused("a"):
            doomed.pop()
            with tms.region("a", backup="disk", device=device):
                empty(4096, device)
            tms.summary()
        switch.join()
        tms.resume("a")
        assert same(kept, source)
        return not doomed

    # On a busy machine a pause may end first by chance, but calls that wait would lose every time.
    assert any(finish_before_a_pause() for _ in range(5))


def test_a_mapped_tensor_may_be_written_during_a_background_resume():
    old, new = noise(32 * MIB), noise(32 * MIB)
    mapped, other = (tagged(old, "cuda", backup=backup) for backup in ("mapped", "disk"))
    for source in new, old, new:
        tms.pause("a")
        pending = tms.resume_async("a")
        mapped.copy_(source)
        pending.wait()
        assert same(mapped, source)
    assert same(other, old)


def test_a_mapped_tensor_may_be_written_during_a_swap_that_pauses_it():
    source = noise(32 * MIB)
    mapped = tagged(noise(32 * MIB), "cuda", backup="mapped")
    _other = tagged(source, "cuda", "b", backup="disk")
    tms.pause("b")
    pending = tms.swap_async(pause="a", resume="b")
    assert tms.is_paused("a")
    mapped.copy_(source)
    pending.wait()
    assert same(mapped, source)


def test_small_allocations_in_many_pauses_share_their_pages(device):
    source, tensors = noise(1024), []
    for cycle in range(100):
        if cycle == 10:
            before = used(device)
        tensors.append(tagged(source, device, backup="disk"))
        tms.resume("a")
        tms.pause("a")
    tms.resume("a")
    assert tms.stats("a")["resident_bytes"] <= 6 * MIB
    assert device == "cuda" or used(device) - before < 32 * MIB
    assert all(same(tensor, source) for tensor in tensors)


def test_tags_on_disk_share_their_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    tensors = []
    for tag in range(200):
        tensors.append(tagged(torch.arange(tag, tag + 64), "cpu", str(tag), backup="disk"))
        tms.pause(str(tag))
    tms.resume()
    assert [int(tensor[0]) for tensor in tensors] == list(range(200))
