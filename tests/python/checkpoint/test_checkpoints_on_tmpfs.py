"""A GPU reads a checkpoint on tmpfs straight from its pages, once the host has read it."""

import json
import mmap
import os
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import tms
from machine import MIB, io_count, until
from tensors import equal, noise, same, weights


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        yield Path(name)


def loaded(folder, **expected):
    """Tensors of odd sizes in two shards. They are paused, and their files have been pinned."""
    expected = expected or {"a": weights(5 * MIB), "b": noise(3 * MIB + 1), "c": noise(9 * MIB - 7)}
    tms.save(dict(list(expected.items())[:-1]), folder / "1.safetensors")
    tms.save(dict(list(expected.items())[-1:]), folder / "2.safetensors")
    shards = dict.fromkeys(expected, "1.safetensors") | {list(expected)[-1]: "2.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    tensors = tms.load(folder, "a", device="cuda")
    for switch in tms.pause, tms.resume, tms.pause:
        switch("a")
    return tensors, expected


def bytes_read_by(function):
    def so_far():
        return io_count("rchar")

    before = so_far()
    function()
    return so_far() - before


def is_mapped(folder):
    return str(folder) in Path("/proc/self/maps").read_text()


def test_the_host_reads_nothing_again(folder):
    # This many batches do not all fit the queue.
    tensors, expected = loaded(folder, a=noise(MIB + 3), b=noise(300 * MIB))
    assert bytes_read_by(tms.resume) < MIB
    assert equal(tensors, expected)
    assert tms.pause("a").bytes_copied == 0


def test_changed_chunks_and_crowded_ones_come_the_usual_way(folder):
    tiny = {f"tiny{number}": noise(100 + number) for number in range(50)}
    tensors, expected = loaded(folder, a=weights(6 * MIB), **tiny, z=weights(16 * MIB))
    tms.resume("a")
    for each in tensors, expected:
        each["z"][-3 * MIB :].copy_(torch.arange(3 * MIB) / 2**30)
    tms.pause("a")
    assert MIB < bytes_read_by(tms.resume) < 5 * MIB
    assert equal(tensors, expected)


def test_a_waiter_gets_checked_bytes_and_keeps_its_write(folder):
    tensors, expected = loaded(folder)
    tms.resume_async("a").wait_for(tensors["a"])
    assert same(tensors["a"], expected["a"])
    tensors["a"].copy_(expected["a"].neg_())
    tms.pause("a")
    tms.resume("a")
    assert equal(tensors, expected)


def write_through_a_mapping(file):
    before = file.stat()
    with file.open("r+b") as opened, mmap.mmap(opened.fileno(), 0) as pages:
        pages[-MIB] ^= 1
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def cut_short(file):
    os.truncate(file, MIB)


@pytest.mark.parametrize("harm", [write_through_a_mapping, cut_short])
def test_a_pinned_file_that_changes_is_named(harm, folder):
    tensors, _ = loaded(folder)
    harm(folder / "2.safetensors")
    pending = tms.resume_async("a")
    for wait in lambda: pending.wait_for(tensors["c"]), lambda: tms.resume("a"):
        with pytest.raises(RuntimeError, match=r'2\.safetensors" has been'):
            wait()
    assert (tms.is_paused("a"), tms.stats("a")["resident_bytes"]) == (True, 0)


def test_a_deleted_file_lasts_as_long_as_its_tensors(folder):
    tensors, expected = loaded(folder)
    for file in folder.iterdir():
        file.unlink()
    tms.resume("a")
    assert equal(tensors, expected)
    assert is_mapped(folder)
    del tensors
    until(lambda: not is_mapped(folder), seconds=30)


def test_a_file_with_holes_is_not_pinned(folder):
    """That would fill the holes with RAM."""
    save_file({"a": torch.zeros(8 * MIB)}, file := folder / "model.safetensors")
    size = file.stat().st_size
    for length in MIB, size:
        os.truncate(file, length)
    tensors = tms.load(file, "a", device="cuda")
    tms.pause("a")
    tms.resume("a")
    assert same(tensors["a"], torch.zeros(8 * MIB))
    assert not is_mapped(folder)
