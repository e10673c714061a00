import pytest
import torch

import tms
from machine import MIB
from tensors import empty, noise, same, tagged


def from_file(folder, shared):
    noise(MIB).numpy().tofile(folder / "data")
    return torch.from_file(str(folder / "data"), shared, MIB, dtype=torch.uint8)


@pytest.mark.parametrize(
    "make",
    [
        lambda folder: noise(MIB),
        lambda folder: noise(MIB).share_memory_(),
        lambda folder: from_file(folder, shared=False),
    ],
    ids=["plain", "shared memory", "private file"],
)
def test_a_tensor_is_pinned_where_it_is(make, tmp_path):
    tensor, update = make(tmp_path), noise(MIB)
    address, expected = tensor.data_ptr(), tensor.clone()
    with tms.pin(tensor[5:9]):
        assert (tensor.is_pinned(), tensor[99:].is_pinned(), tensor.data_ptr()) == (1, 1, address)
        assert same(tensor.cuda(non_blocking=True), expected)
        tensor.copy_(update.cuda(), non_blocking=True)
    assert not tensor.is_pinned()
    assert same(tensor, update)


def test_a_shared_file_is_pinned_for_copies_to_the_gpu(tmp_path):
    tensor = from_file(tmp_path, shared=True)
    with tms.pin(tensor):
        assert tensor.is_pinned()
        tensor[:9] = 7
        assert same(tensor.cuda(non_blocking=True), tensor)


def test_the_handle_keeps_the_storage_until_copies_have_finished():
    source = noise(32 * MIB)
    tensor, on_card = source.clone(), empty(32 * MIB, "cuda")
    handle = tms.pin(tensor)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        on_card.copy_(tensor, non_blocking=True)
    del tensor, handle
    assert same(on_card, source)


def test_pinning_twice_and_neighbours_on_a_page():
    page = bytearray(8192)
    first, second, both = (
        torch.frombuffer(page, dtype=torch.uint8, offset=offset, count=count)
        for offset, count in [(0, 64), (64, 64), (0, 128)]
    )
    handles = [tms.pin(first), tms.pin(first), tms.pin(second)]
    with pytest.raises(ValueError, match="overlaps another storage"):
        tms.pin(both)
    states = []
    for handle in handles:
        handle.unpin()
        handle.unpin()
        states.append((first.is_pinned(), second.is_pinned()))
    assert states == [(True, True), (False, True), (False, False)]


@pytest.mark.parametrize("move", [lambda t: t.resize_(2 * MIB), torch.Tensor.share_memory_])
def test_a_tensor_that_moves_leaves_the_pinned_pages_with_the_handle(move):
    source = noise(MIB)
    tensor = source.clone()
    with tms.pin(tensor):
        with pytest.raises(ValueError, match="it is pinned"):
            tms.adopt(tensor, "a")
        move(tensor)
        assert not any(t.is_pinned() for t in [tensor, *(noise(MIB) for _ in range(8))])
    assert same(tensor[:MIB], source)


def test_a_handle_dropped_during_a_capture_is_unpinned_later():
    tensor, static = noise(MIB), empty(8, "cuda")
    handle = tms.pin(tensor)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        static.clone()
        del handle
    tms.pin(tensor).unpin()
    assert not tensor.is_pinned()


def test_what_needs_no_pinning_and_what_cannot_have_it():
    already = noise(64).pin_memory()
    for tensor in already, torch.empty(0):
        tms.pin(tensor).unpin()
    assert already.is_pinned()
    with pytest.raises(ValueError, match="only a dense CPU tensor"):
        tms.pin(empty(8, "cuda"))
    with pytest.raises(ValueError, match="it is in a tag"):
        tms.pin(tagged(noise(8), "cpu"))
