"""Every way of reaching an offloaded weight gives its bytes or an error, on a GPU's streams too."""

import ctypes
import io
import re
import resource
import signal
import threading
import time

import pytest
import torch

import tms
from machine import HAS_GPU, MIB
from tensors import empty, fill_the_card, noise, same, used, weights
from wrappers import Quantised

BUDGET = 12 * MIB


def offloaded(device, **options):
    """Some of the tensors can be packed. The others take more room than the budget has."""
    sources = [weights(MIB) if index % 4 == 0 else noise(2 * MIB) for index in range(12)]
    tensors = [source.clone() for source in sources]
    return sources, tensors, tms.offload(tensors, BUDGET, device=device, **options)


def all_same(tensors, sources):
    return all(same(*pair) for pair in zip(tensors, sources, strict=True))


def test_ops_views_and_backups_read_the_right_bytes(device):
    sources, tensors, handle = offloaded(device)
    views = [tensor.detach()[128:].view(torch.int16) for tensor in tensors]
    for _ in range(2):
        assert all_same([view.clone() for view in views], [source[128:] for source in sources])
    assert all_same(map(tms.read_backup, tensors), sources)
    assert {tms.tag_of(view) for view in views} == {handle.tag}
    assert tensors[1][:9].tolist() == sources[1][:9].tolist()
    assert tensors[1].new_tensor([1]).device == tensors[1].new(1).device == tensors[1].device
    assert tensors[1].is_shared() == (device == "cuda")
    assert views[1].data_ptr() == tensors[1].untyped_storage().data_ptr() + 128


def test_on_the_cpu_a_raw_address_reads_the_backup():
    sources, tensors, _ = offloaded("cpu")
    for source, tensor in zip(sources, tensors, strict=True):
        raw = ctypes.string_at(tensor.data_ptr(), tensor.nbytes)
        assert raw == source.view(torch.uint8).numpy().tobytes()
    array = tensors[1].numpy()
    assert (array == sources[1].numpy()).all()
    assert not array.flags.writeable


def test_a_read_that_bypasses_the_ops_raises(device):
    _, tensors, _ = offloaded(device)
    for read in tensors[0].__dlpack__, tensors[0].untyped_storage().clone:
        with pytest.raises(RuntimeError, match="only torch's ops can read it"):
            read()


def test_an_older_view_keeps_its_bytes_and_is_reported(device):
    source = noise(8 * MIB)
    tensors = [source.to(device, copy=True) for _ in range(3)]
    older = tensors[0].detach()
    with pytest.warns(UserWarning, match="8 MiB of the offloaded weights are also still"):
        tms.offload(tensors, BUDGET, device=device)
    assert all_same([older, *tensors], [source] * 4)


def test_a_saved_tensor_hook_may_copy_on_its_own_stream():
    tensors = [weights(2 * MIB, torch.float32) for _ in range(12)]
    sources, saved = [tensor.clone() for tensor in tensors], {}
    tms.offload(tensors, BUDGET, device="cuda")
    addresses, side = [tensor.data_ptr() for tensor in tensors], torch.cuda.Stream()
    scale = torch.empty_like(tensors[0], requires_grad=True)

    def pack(tensor):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            saved[tensor.data_ptr()] = tensor.clone()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda _: None):
        for tensor in tensors:
            scale * tensor
    torch.cuda.synchronize()
    assert all_same([saved[address] for address in addresses], sources)


def test_a_thread_that_has_the_gil_waits_for_an_op_that_needs_it():
    sources, tensors, _ = offloaded("cpu")
    has_begun = threading.Event()

    @torch.library.custom_op("test::slow", mutates_args=())
    def slow(tensor: torch.Tensor) -> torch.Tensor:
        has_begun.set()
        time.sleep(0.3)
        return tensor.clone()

    home, thread = tensors[1].data_ptr(), threading.Thread(target=slow, args=[tensors[1]])
    thread.start()
    has_begun.wait()
    assert tensors[1].data_ptr() == home
    assert torch.full((1,), tensors[2][0]).item() == sources[2][0]
    thread.join()


def test_a_pickle_keeps_devices_and_ties(device):
    sources, tensors, _ = offloaded(device)
    file = io.BytesIO()
    torch.save([tensors[1].detach(), tensors[1].detach()], file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert file.tell() < 3 * MIB
    assert all(tensor.device.type == device and same(tensor, sources[1]) for tensor in loaded)


WRITES = [
    lambda tensors, other: tensors[1].zero_(),
    lambda tensors, other: tensors[2].__setitem__(0, 1),
    lambda tensors, other: torch.add(other, 1, out=tensors[3]),
    lambda tensors, other: torch._foreach_add_([other.clone(), *tensors[5:8]], 3),
    lambda tensors, other: tensors[9].add_(tensors[10]),
    lambda tensors, other: tensors[4].mul_(2),
]


def test_every_kind_of_write_lasts(compute):
    sources, tensors, handle = offloaded(compute)
    other, addresses = noise(2 * MIB), [tensor.data_ptr() for tensor in tensors]
    for budget in 2 * BUDGET, 64 * MIB:
        handle.resize(budget)
        for write in WRITES:
            write(sources, other)
            write(tensors, other.to(compute))
            assert all_same(tensors, sources)
    assert all_same(map(tms.read_backup, tensors), sources)
    assert [tensor.data_ptr() for tensor in tensors] == addresses


@pytest.mark.parametrize("backup", ["auto", "disk"])
def test_a_copy_into_weights_lasts_through_a_pause(device, backup):
    sources, tensors, handle = offloaded(device, backup=backup)
    views, budget = [tensor.detach() for tensor in tensors], 18 * MIB
    handle.resize(budget)
    sources = [weights(MIB) if index % 4 == 0 else noise(2 * MIB) for index in range(12)]
    tms.copy_state(sources, tensors)
    tensors[1].data[5:9].copy_(sources[1][5:9].copy_(noise(4)))
    tms.pause(handle.tag)
    with pytest.raises(RuntimeError, match="the tag is paused; resume it first"):
        tensors[1].copy_(noise(2 * MIB))
    tms.resume(handle.tag)
    assert all_same(views * 2, sources * 2)
    assert tms.stats(handle.tag)["peak_resident_bytes"] <= budget


def test_a_write_that_cannot_be_stored_is_kept_whole():
    sources, tensors, handle = offloaded("cpu")
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    for each in tensors, sources:
        each[1].add_(1)
    with pytest.warns(UserWarning, match="store a weight.*stays whole, beyond the budget"):
        tms.stats()
    assert all_same(tensors, sources)
    assert tms.tag_of(tensors[1]) == handle.tag


def test_an_op_that_hides_its_write_is_refused():
    sources, tensors, _ = offloaded("cpu")

    @torch.library.custom_op("test::hidden_write", mutates_args=())
    def hidden_write(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.zero_().clone()

    with pytest.raises(RuntimeError, match="whose schema says that it only reads"):
        hidden_write(tensors[1])
    assert all_same(tensors, sources)


def test_a_custom_op_reads_weights_by_their_addresses():
    sources, tensors, _ = offloaded("cpu")

    @torch.library.custom_op("test::first_byte", mutates_args=())
    def first_byte(tensor: torch.Tensor) -> torch.Tensor:
        return torch.tensor(ctypes.string_at(tensor.data_ptr(), 1)[0])

    assert [first_byte(tensors[number]) for number in (1, 2, 3)] == [
        sources[number][0] for number in (1, 2, 3)
    ]


@pytest.mark.alone
def test_the_budget_covers_the_set_up():
    # The driver takes memory of its own for the first kernels and streams.
    offloaded("cuda", tag="first")
    room = empty(BUDGET + 4 * MIB, "cuda")
    ballast = fill_the_card()
    del room
    torch.cuda.empty_cache()
    before = used("cuda")
    sources, tensors, handle = offloaded("cuda")
    assert all_same(tensors, sources)
    # NVIDIA's driver takes 0.5 MiB for each of an offload's five streams, in pages of 2 MiB.
    assert used("cuda") - before <= BUDGET + (4 * MIB if HAS_GPU else 0)
    with pytest.raises(torch.OutOfMemoryError):
        handle.remove()
    assert handle.stats()["device_bytes"] == BUDGET
    assert all_same(tensors, sources)
    del ballast
    handle.remove()
    assert all_same(tensors, sources)


def test_a_budget_that_is_too_small_names_the_least_and_changes_nothing(device):
    module = torch.nn.Linear(2048, 2048)
    weight = module.weight.detach().clone()
    with pytest.raises(ValueError, match=r"too small for the largest weight \(16.00 MiB") as error:
        tms.offload(module, 4e6, device=device)
    assert (tms.tags(), module.weight.device.type) == ([], "cpu")
    least = int(re.search(r"(\d+) bytes", str(error.value))[1])
    handle = tms.offload(module, least, device=device)
    with pytest.raises(ValueError, match=f"the least that would do is {least} bytes"):
        handle.resize(least - 1)
    assert same(module.weight.detach(), weight)


def test_bad_arguments_are_named(device):
    _, tensors, handle = offloaded(device)
    for cause, call in {
        "offloaded already": lambda: tms.offload(tensors, BUDGET),
        "has an offload already": lambda: offloaded(device, tag=handle.tag),
        'must be "host" or "disk"': lambda: offloaded(device, backup="mapped"),
        "no weights to offload": lambda: tms.offload(torch.nn.ReLU(), BUDGET),
        '"weight", which is on the meta': lambda: tms.offload(
            torch.nn.Linear(1, 1, device="meta"), 1
        ),
        "not a dense tensor": lambda: tms.offload(torch.eye(4).to_sparse(), BUDGET),
        "cannot be negative": lambda: handle.resize(-1),
        "remove the offload first": lambda: tms.adopt(tensors, "other"),
    }.items():
        with pytest.raises(ValueError, match=cause):
            call()


def test_a_wrapper_is_offloaded_by_its_parts(device):
    source = noise(8 * MIB)
    wrappers = [Quantised(source.clone(), torch.ones(1)) for _ in range(3)]
    handle = tms.offload(wrappers, 14 * MIB, device=device)
    assert handle.stats()["streamed_bytes"] == 24 * MIB
    assert all(
        wrapper.device.type == device and same(wrapper.codes, source) for wrapper in wrappers
    )


def captured(tensors):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, [tensor.clone() for tensor in tensors]


def test_graphs_and_eager_ops_take_turns():
    sources, tensors, handle = offloaded("cuda")
    handle.resize(16 * MIB)
    assert all_same(tensors * 2, sources * 2)
    (forward, outputs), (backward, reversed_outputs) = captured(tensors), captured(tensors[::-1])
    for index in 0, 5, 11:
        forward.replay()
        eager = tensors[index].clone()
        backward.replay()
        assert same(tensors[index].clone(), sources[index])
        assert same(eager, sources[index])
        tms.pause(handle.tag)
        tms.resume(handle.tag)
    assert all_same(outputs + reversed_outputs, sources + sources[::-1])

    for call in handle.remove, lambda: handle.resize(2 * BUDGET), lambda: tensors[1].copy_(eager):
        with pytest.raises(RuntimeError, match="a CUDA graph depends on its memory"):
            call()
    del forward, backward
    misses = handle.stats()["misses"]
    assert all_same(tensors * 3, sources * 3)
    assert handle.stats()["misses"] - misses < 6
    handle.resize(2 * BUDGET)


def test_a_graph_cannot_stream_from_disk():
    sources, tensors, _ = offloaded("cuda", backup="disk")
    with pytest.raises(RuntimeError, match="stream from a disk"):
        captured(tensors)
    assert all_same(tensors, sources)


@pytest.mark.gpu
def test_a_triton_kernel_is_refused():
    import triton
    import triton.language as tl

    @triton.jit
    def copy_first(source, target):
        tl.store(target, tl.load(source))

    _, tensors, _ = offloaded("cuda")
    target = torch.empty_like(tensors[1])
    with pytest.raises(RuntimeError, match="offloaded"):
        copy_first[1,](tensors[1], target)
    torch.cuda.synchronize()
