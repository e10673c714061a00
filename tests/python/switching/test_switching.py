import os
import resource
import threading
import time
from pathlib import Path

import pytest
import torch

import tms
from machine import HAS_GPU, MIB, rss
from tensors import empty, noise, same, tagged, used, weights

BACKUPS = ["host", "disk", "mapped"]


@pytest.mark.parametrize("retain", [False, True])
@pytest.mark.parametrize("backup", BACKUPS)
def test_contents_and_addresses_survive(device, backup, retain):
    sources = [noise(5), noise(3 * MIB + 1), weights(5 * MIB), weights(MIB, torch.float32)]
    tensors = [tagged(source, device, backup=backup, retain=retain) for source in sources]
    addresses = [tensor.data_ptr() for tensor in tensors]
    live = tms.stats("a")["live_bytes"]
    for _ in range(2):
        assert [tms.pause("a").bytes, tms.pause("a").bytes] == [live, 0]
        stats = tms.stats("a")
        assert (tms.is_paused("a"), stats["paused_bytes"], stats["resident_bytes"]) == (1, live, 0)
        assert stats["disk_bytes" if backup == "disk" else "host_bytes"] > 0
        assert [tms.resume().bytes, tms.resume().bytes] == [live, 0]
        assert all(map(same, tensors, sources))
    assert [tensor.data_ptr() for tensor in tensors] == addresses
    is_held = retain and (device, backup) != ("cpu", "mapped")
    assert (tms.stats()["host_bytes"] + tms.stats()["disk_bytes"] > 0) == is_held


@pytest.mark.parametrize("backup", [None, "disk"])
@pytest.mark.alone
def test_the_system_gets_the_memory_back(device, backup):
    source = noise(3 * MIB)
    tensors = [tagged(source, device, backup=backup) for _ in range(160)]
    before = used(device)
    assert tms.pause().bytes == sum(tensor.nbytes for tensor in tensors)
    assert before - used(device) >= 0.99 * 480 * MIB


def test_a_host_backup_costs_the_live_bytes_until_the_resume():
    source = noise(64 * MIB)
    tensors = [tagged(source, "cuda", backup="host", retain=False) for _ in range(3)]
    tms.pause()
    tms.resume()
    del tensors[1]
    tms.pause()
    paused = rss()
    assert tms.stats()["host_bytes"] == 128 * MIB
    tensors.clear()
    assert paused - rss() >= 0.99 * 128 * MIB


def test_an_unknown_tag_lists_the_known_ones(device):
    tagged(noise(8), device, "known")
    for call in tms.pause, tms.resume, tms.stats, tms.is_paused, tms.resume_async, tms.swap:
        with pytest.raises(ValueError, match=r'unknown tag "other"; .* \["known"\]'):
            call("other")


def test_allocating_in_a_paused_tag(device):
    sources = [noise(MIB), noise(MIB)]
    old = tagged(sources[0], device, backup="host")
    tms.pause()
    new = tagged(sources[1], device, backup="host")
    assert same(new, sources[1])
    assert tms.pause().bytes == MIB
    assert tms.stats()["resident_bytes"] == 0
    tms.resume()
    assert all(map(same, [old, new], sources))


@pytest.mark.parametrize("backup", BACKUPS)
def test_freeing_while_paused(device, backup):
    source = noise(16 * MIB)
    gone, stays = (tagged(source, device, backup=backup, retain=False) for _ in range(2))
    tms.pause()
    del gone
    torch.cuda.empty_cache()
    tms.empty_cache()
    assert tms.stats()["host_bytes"] + tms.stats()["disk_bytes"] == 16 * MIB
    assert tms.resume().bytes == 16 * MIB
    assert same(stays, source)


def test_pause_waits_for_a_side_stream():
    source = noise(32 * MIB)
    tensor, pinned = tagged(noise(32 * MIB), "cuda", backup="host"), source.pin_memory()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        tensor.copy_(pinned, non_blocking=True)
    tms.pause()
    tms.resume()
    assert same(tensor, source)


def test_only_what_changed_is_copied(device):
    tensor = tagged(noise(8 * MIB), device, backup="host", retain=True)

    def cycle():
        copied = tms.pause().bytes_copied
        tms.resume()
        return copied

    assert [cycle(), cycle()] == [8 * MIB, 0]
    tensor[:9].copy_(noise(9))
    expected = tensor.to("cpu", copy=True)
    assert cycle() == 2 * MIB
    assert same(tensor, expected)


def test_packing_is_on_for_a_gpu_and_can_be_turned_off():
    tensor = tagged(weights(8 * MIB), "cuda", backup="host", retain=False)
    assert 0.69 < tms.pause().bytes_copied / tensor.nbytes < 0.71
    tms.resume()
    tms.configure(packing="off")
    assert tms.pause().bytes_copied == tensor.nbytes
    with pytest.raises(ValueError, match='is "fast"; use "auto", "on" or "off"'):
        tms.configure(packing="fast")


def test_swap_needs_room_for_one_side():
    sources = [weights(64 * MIB), weights(64 * MIB)]
    first = tagged(sources[0], "cuda", "first", backup="host")
    tms.pause()
    second = tagged(sources[1], "cuda", "second", backup="host", retain=True)
    torch.cuda.set_per_process_memory_fraction(70 * MIB / torch.cuda.mem_get_info()[1])
    with pytest.raises(torch.OutOfMemoryError, match='cannot resume "first"'):
        tms.resume("first")
    assert tms.swap(pause="second", resume=["first"]).bytes == 128 * MIB
    assert same(first, sources[0])
    assert torch.ops.tms.swap("first", "second") == 128 * MIB
    assert same(second, sources[1])


@pytest.mark.parametrize("retain", [False, True])
def test_a_background_resume_is_waited_for_by_the_host_or_a_stream(retain):
    source = weights(32 * MIB)
    tensor, copy = tagged(source, "cuda", backup="host", retain=retain), source.cuda().zero_()
    tms.pause()
    pending = tms.resume_async("a")
    assert (pending.wait().bytes, pending.done()) == (32 * MIB, True)

    tms.pause()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        tms.resume_async().wait_stream()
        copy.copy_(tensor)
    stream.synchronize()
    assert same(copy, source)


def test_python_runs_while_a_pause_waits():
    tensor = tagged(noise(256 * MIB), "cpu", backup="disk")
    ticks = 0
    pause = threading.Thread(target=tms.pause)
    pause.start()
    while pause.is_alive():
        ticks += not tms.is_paused("a")
        time.sleep(0.001)
    assert ticks > 4
    assert tms.stats()["paused_bytes"] == tensor.nbytes


@pytest.mark.parametrize("trouble", ["missing", "read-only", "full"])
def test_a_failed_disk_backup_leaves_the_tag_resident(device, trouble, tmp_path):
    source = noise(4 * MIB)
    tensor = tagged(source, device, backup="disk")
    directories = {"missing": tmp_path / "none", "read-only": "/proc/sys", "full": tmp_path}
    tms.configure(disk_backup_dir=directories[trouble])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if trouble == "full":
        resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, limits[1]))
    with pytest.raises(RuntimeError, match=f'pause "a" .*disk backup in "{directories[trouble]}"'):
        tms.pause()
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not tms.is_paused("a")
    assert same(tensor, source)

    tms.configure(disk_backup_dir=tmp_path)
    tms.pause()
    assert list(tmp_path.iterdir()) == []


def test_too_little_host_ram_leaves_the_tag_resident():
    source = noise(256 * MIB)
    tensor = tagged(source, "cpu", backup="host")
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (mapped + 100 * MIB, limits[1]))
    with pytest.raises(torch.OutOfMemoryError, match="too little RAM for the backup"):
        tms.pause()
    resource.setrlimit(resource.RLIMIT_AS, limits)
    assert not tms.is_paused("a")
    assert same(tensor, source)


@pytest.mark.alone
def test_a_hundred_tiny_tags_cost_little(device):
    empty(1, device)
    before = used(device)
    tensors = [tagged(noise(4), device, str(tag)) for tag in range(100)]
    assert used(device) - before < len(tensors) * 3 * MIB


@pytest.mark.skipif(HAS_GPU, reason="only the fake CUDA can pretend to be an integrated GPU")
def test_a_gpu_that_shares_the_hosts_memory_may_take_the_page_cache():
    os.environ["FAKE_CUDA_INTEGRATED"] = "1"
    tensor = tagged(source := noise(8 * MIB), "cuda", backup="host")
    tms.pause()
    tms.resume()
    assert same(tensor, source)
