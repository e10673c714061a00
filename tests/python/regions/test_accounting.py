"""Sharing a card, and its statistics, with torch's own allocator."""

import pytest
import torch

import tms
from machine import MIB, run
from tensors import empty, fill_the_card, free_bytes, noise, same, tagged


def scope(tag):
    return tms.region(tag) if tag else tms.outside()


@pytest.mark.parametrize("tags", [("a", "a"), ("a", "b"), ("a", None), (None, "a")])
@pytest.mark.alone
def test_sixty_then_seventy_percent_of_the_card(tags):
    room = free_bytes()
    for tag, share in zip(tags, [0.6, 0.7], strict=True):
        with scope(tag):
            assert tms.tag_of(empty(int(room * share), "cuda")) == tag
    assert torch.cuda.memory_stats()["num_ooms"] == 0
    torch.cuda.empty_cache()
    assert (torch.cuda.memory_reserved(), tms.stats()["resident_bytes"]) == (0, 0)


@pytest.mark.parametrize("backup", ["host", "disk"])
@pytest.mark.alone
def test_a_full_card_pauses_and_refuses_a_resume_until_there_is_room(backup):
    source = noise(64 * MIB)
    tensor = tagged(source, "cuda", backup=backup)
    hoard = fill_the_card()
    tms.pause()
    hoard += fill_the_card()
    with pytest.raises(torch.OutOfMemoryError, match=r'cannot resume "a" \(64.00 MiB\)'):
        tms.resume()
    assert (tms.is_paused("a"), tms.stats()["resident_bytes"]) == (True, 0)
    # Only into torch's cache.
    del hoard[0]
    tms.resume()
    assert same(tensor, source)


def test_the_accelerator_interface_counts_and_trims_tags():
    with tms.region("a"):
        tensor = empty(32 * MIB, "cuda")
    assert torch.accelerator.memory_allocated() == torch.accelerator.memory_reserved() == 32 * MIB
    del tensor
    torch.accelerator.empty_cache()
    assert tms.stats("a")["resident_bytes"] == 0


def test_totals_and_peaks_are_those_of_the_sum():
    def read():
        gauges = [torch.cuda.memory_allocated, torch.cuda.max_memory_allocated]
        return [gauge() // MIB for gauge in [*gauges, torch.cuda.memory_reserved]]

    empty(40 * MIB, "cuda")
    torch.cuda.empty_cache()
    with tms.region("a"):
        ours = empty(32 * MIB, "cuda")
    assert read() == [32, 40, 32]
    theirs = empty(20 * MIB, "cuda")
    del theirs
    with tms.region("a"):
        empty(16 * MIB, "cuda")
    assert read() == [32, 52, 68]
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == 4
    tms.pause()
    assert read() == [0, 52, 20]
    assert torch.cuda.max_memory_reserved() == 68 * MIB
    torch.cuda.reset_peak_memory_stats()
    tms.resume()
    assert read() == [ours.nbytes // MIB, 32, 52]


def test_the_snapshot_lists_resident_blocks():
    def blocks():
        segments = torch.cuda.memory_snapshot()
        assert sum(s["total_size"] for s in segments) == torch.cuda.memory_reserved()
        found = [block for segment in segments for block in segment["blocks"]]
        return {(b["address"], b["requested_size"]) for b in found if b["state"] != "inactive"}

    tensors = [tagged(noise(size), "cuda") for size in (1000, 3 * MIB, 5 * MIB)]
    del tensors[1]
    assert blocks() == {(tensor.data_ptr(), tensor.nbytes) for tensor in tensors}
    tms.pause()
    assert blocks() == set()


def test_the_profiler_sees_tagged_tensors(device):
    empty(1, device)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        tensor = tagged(torch.empty(0), device)
        with tms.region(device=device):
            tensor = empty(3 * MIB, device)
    field = "cpu_memory_usage" if tensor.is_cpu else "device_memory_usage"
    assert max(getattr(event, field) for event in profile.events()) == 3 * MIB


@pytest.mark.parametrize("tags", [("a", None), (None, "a"), ("a", "b")])
def test_the_memory_fraction_and_observers_apply_to_the_sum(tags):
    fraction = 100 * MIB / torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(fraction)
    failures = []
    torch._C._cuda_attach_out_of_memory_observer(lambda device, size, *_: failures.append(size))
    with scope(tags[0]):
        first = empty(60 * MIB, "cuda")
    with scope(tags[1]):
        with pytest.raises(torch.OutOfMemoryError):
            empty(50 * MIB, "cuda")
        del first
        empty(50 * MIB, "cuda")
    assert failures == [50 * MIB]
    assert torch.cuda.memory_stats()["num_ooms"] == 1
    assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(fraction)


@pytest.mark.parametrize(("value", "segments"), [("1", "1"), ("0", "2")])
def test_nccl_finds_no_segment_of_a_tag_to_register(value, segments):
    script = """
        import torch, tms
        with tms.region():
            ours = torch.empty(1 << 23, device="cuda")
        torchs = torch.empty(1 << 23, device="cuda")
        print(len(torch.cuda.memory_snapshot()))
    """
    assert run(script, TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK=value) == segments
