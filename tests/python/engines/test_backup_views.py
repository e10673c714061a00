"""The stand-in's `get_cpu_backup(zero_copy=True)`."""

import gc
import random

import pytest
import torch

import tms
from machine import MIB, import_stand_in
from tensors import noise, same, tagged, weights

saver = import_stand_in().torch_memory_saver


def view(tensor):
    return saver.get_cpu_backup(tensor, zero_copy=True)


@pytest.mark.parametrize("retain", [False, True])
def test_a_view_keeps_its_address_and_follows_each_pause(device, retain):
    tensor = tagged(source := weights(5 * MIB + 2), device, backup="host", retain=retain)
    assert view(tensor) is None
    tms.pause()
    held = view(tensor)
    assert same(held, source)
    assert held.is_pinned() or device == "cpu"
    for _ in range(2):
        tms.resume()
        assert same(tensor, source)
        tensor.copy_(changed := weights(source.nbytes))
        assert same(held, source)
        assert view(tensor).data_ptr() == held.data_ptr() if retain else view(tensor) is None
        tms.pause()
        assert view(tensor).data_ptr() == held.data_ptr()
        assert same(held, changed)
        source = changed


def test_a_view_has_the_layout_of_its_tensor(device):
    source = weights(4 * MIB).view(1024, -1)
    tensor = tagged(source, device, backup="host")
    tms.pause()
    part = view(tensor[3:, 5::2].T)
    assert torch.equal(part, source[3:, 5::2].T)
    assert part.data_ptr() == view(tensor)[3, 5].data_ptr()


def test_a_view_outlives_its_tensor_and_its_tag(device):
    tensor = tagged(source := weights(3 * MIB), device, backup="host", retain=True)
    tms.pause()
    held = view(tensor)
    tms.resume()
    del tensor
    successor = tagged(other := weights(3 * MIB), device, backup="host", retain=True)
    tms.pause()
    assert same(view(successor), other)
    del successor
    tms.remove("a")
    gc.collect()
    assert same(held, source)


def test_only_the_viewed_tensors_are_unpacked(device):
    first, _second = (tagged(weights(32 * MIB), device, backup="host") for _ in range(2))
    tms.configure(packing="on")
    tms.pause()
    assert tms.stats()["host_bytes"] < 0.75 * 64 * MIB
    view(first)
    tms.resume()
    tms.pause()
    assert 0.8 * 64 * MIB < tms.stats()["host_bytes"] < 0.9 * 64 * MIB


def test_a_backup_on_disk_is_copied(device):
    tensor = tagged(source := noise(MIB), device, backup="disk")
    tms.pause()
    first, second = view(tensor), view(tensor)
    assert same(first, source)
    assert first.data_ptr() != second.data_ptr()


@pytest.mark.parametrize("seed", range(4))
def test_no_history_loses_a_byte(device, seed):
    rng, live, views = random.Random(seed), [], []
    options = {"backup": "host", "retain": seed % 2 == 0}
    for _ in range(12):
        for _ in range(rng.randrange(1, 5)):
            source = weights(2 * rng.choice([1, 300, 70_000, 600_000, 1_700_000]))
            live.append((tagged(source, device, **options), source))
        for tensor, source in rng.sample(live, len(live) // 3):
            source[: rng.randrange(len(source))] = rng.random()
            tensor.copy_(source)
        tms.pause("a", nbytes=rng.randrange(1, 4 * MIB))
        tms.pause()
        for tensor, source in rng.sample(live, len(live) // 2):
            views.append(view(tensor))
            assert same(views[-1], source)
        live = rng.sample(live, len(live) - len(live) // 4)
        views = rng.sample(views, len(views) // 2)
        assert all(same(tms.read_backup(tensor), source) for tensor, source in live)
        tms.resume()
        assert all(same(tensor, source) for tensor, source in live)


def test_a_tensor_that_was_never_paused_has_no_view(device):
    _other, old = (tagged(noise(4 * MIB), device, backup="host", retain=True) for _ in range(2))
    address = old.data_ptr()
    tms.pause()
    tms.resume()
    del old
    new = tagged(noise(4 * MIB), device, backup="host", retain=True)
    assert (new.data_ptr(), view(new)) == (address, None)


def test_a_checkpoint_can_be_loaded_where_a_viewed_tensor_was(tmp_path):
    tms.save({"weight": (source := noise(32 * MIB))}, tmp_path)
    _other, old = (tagged(noise(32 * MIB), "cuda", retain=True) for _ in range(2))
    address = old.data_ptr()
    tms.pause()
    _held = view(old)
    tms.resume()
    del old
    tms.empty_cache()
    loaded = tms.load(tmp_path, "a", device="cuda", paused=True)["weight"]
    tms.resume()
    assert (loaded.data_ptr(), same(loaded, source)) == (address, True)


def test_a_view_follows_a_pause_that_comes_in_parts(device):
    tensor = tagged(noise(33 * MIB), device, backup="host")
    tms.pause()
    held = view(tensor)
    tms.resume()
    tensor.copy_(source := noise(33 * MIB))
    tms.pause("a", nbytes=1)
    tms.pause()
    assert same(held, source)
    assert view(tensor).data_ptr() == held.data_ptr()
