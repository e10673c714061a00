"""Using a paused tensor is an error that names its tag, and using an arriving one waits for it."""

import copy
import ctypes
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import architectures
import tms
import wrappers
from architectures import answer
from machine import HAS_GPU, MIB, call, require_torchscript
from tensors import noise, same, tagged


def refused(tag="a"):
    return pytest.raises(
        RuntimeError, match=rf'tag "{tag}", which is paused.*tms\.resume\("{tag}"\)'
    )


def test_a_paused_model_refuses_everything_and_is_unharmed(compute, tmp_path):
    model = architectures.decoder().to(compute)
    expected, state = answer(model), copy.deepcopy(model.state_dict())
    tms.adopt(model, "a")
    loss = model(torch.ones(1, 4, dtype=torch.long, device=compute)).logits.sum()
    tms.pause()
    for touch in (
        lambda: repr(model.lm_head.weight),
        lambda: answer(model),
        lambda: ThreadPoolExecutor().submit(answer, model).result(),
        lambda: copy.deepcopy(model),
        lambda: model.save_pretrained(tmp_path),
        lambda: model.load_state_dict(state),
        lambda: model.lm_head.weight.data_ptr(),
        model.half,
        loss.backward,
    ):
        with refused():
            touch()
    assert {name: tensor.shape for name, tensor in model.state_dict().items()} == {
        name: tensor.shape for name, tensor in state.items()
    }
    assert model.lm_head.weight.t()[1:].is_shared() == (compute == "cuda")
    tms.resume()
    assert torch.equal(answer(model), expected)


def made_by_a_thread(source, device):
    with tms.region("a", device=device, threads=True), ThreadPoolExecutor(1) as pool:
        return pool.submit(source.to, device, copy=True).result()


def made_by_no_op(source, device):
    """This is how compiled code makes its results."""
    make = getattr(torch._C._dynamo.guards, f"_empty_strided_{device}")
    with tms.region("a", device=device):
        tensor = make(tuple(source.shape), (1,), source.dtype)
    return tensor.copy_(source)


def made_under_capture_all(source, device):
    tms.capture_all("a", device=device)
    tensor = ThreadPoolExecutor(1).submit(source.to, device, copy=True).result()
    tms.stop_capture()
    return tensor


def resized(source, device):
    tms.adopt(tensor := source.to(device, copy=True), "a")
    tensor.untyped_storage().resize_(0)
    tensor.untyped_storage().resize_(source.nbytes)
    return tensor.copy_(source)


def aliased_by_dlpack(source, device):
    return torch.from_dlpack(tagged(source, device))


def inside_a_wrapper(source, device):
    tms.adopt(wrapper := wrappers.Quantised(source.to(device, copy=True), torch.ones(1)), "a")
    return wrapper.codes


@pytest.mark.parametrize("pause", [tms.pause, torch.ops.tms.pause])
@pytest.mark.parametrize(
    "make",
    [
        tagged,
        made_by_a_thread,
        made_by_no_op,
        made_under_capture_all,
        resized,
        aliased_by_dlpack,
        inside_a_wrapper,
    ],
)
def test_a_tensor_is_refused_however_it_was_made(make, pause, device):
    view = make(source := noise(MIB), device)[8:]
    pause("a")
    with refused():
        view.to("cpu", copy=True)
    with refused():
        view.data_ptr()
    tms.resume()
    assert same(view, source[8:])


def test_a_tensor_that_no_op_has_seen_has_no_address(device):
    tensor = made_by_no_op(noise(MIB), device)
    tms.pause()
    with refused():
        tensor.data_ptr()


@pytest.mark.parametrize(
    "second_storage",
    [
        lambda tensor: torch.from_numpy(tensor.numpy()),
        lambda tensor: torch.from_numpy(np.from_dlpack(tensor)),
        lambda tensor: torch.asarray(torch.utils.dlpack.to_dlpack(tensor)),
        torch._lazy_clone,
    ],
)
def test_a_second_storage_over_the_same_memory_is_refused(second_storage):
    tensor = tagged(source := noise(MIB), "cpu")
    torch.ones(1)  # The observer of outputs ends at the first op after a region.
    alias = second_storage(tensor)
    tms.pause()
    with refused():
        alias.sum()
    tms.resume()
    assert same(alias, source)


def test_a_sparse_tensor_is_refused_and_waited_for():
    with tms.region("a", device="cpu"):
        sparse = torch.eye(2048).to_sparse()
        _ballast = torch.rand(16 * MIB)
    tms.pause()
    with refused():
        sparse.to_dense()
    tms.resume_async()
    assert torch.equal(sparse.to_dense(), torch.eye(2048))


def refuses_compiled_code(compiler, compute):
    wrap = torch.jit.script if compiler == "script" else torch.compile
    model = nn.Sequential(nn.Embedding(64, 32), nn.LayerNorm(32)).to(compute).requires_grad_(False)
    tms.adopt(model, "a")
    run, ids = wrap(model), torch.arange(8, device=compute)
    expected = run(ids)
    tms.pause()
    with refused():
        run(ids)
    tms.resume()
    assert torch.equal(run(ids), expected)


@pytest.mark.parametrize("compiler", ["script", "inductor"])
def test_compiled_code_is_refused(compiler, compute):
    if compiler == "script":
        require_torchscript()
    # Inductor cannot work beside the fake CUDA.
    call(refuses_compiled_code, compiler, compute, cuda=HAS_GPU)


@pytest.mark.gpu
def test_a_triton_kernel_is_refused_and_waits():
    import triton
    import triton.language as tl

    @triton.jit
    def copy_first(source, target):
        tl.store(target, tl.load(source))

    tensor = tagged(source := noise(64 * MIB), "cuda")
    target = torch.zeros_like(tensor[:1])
    kernel = copy_first[1, 1, 1](target, target)
    tms.pause()
    with refused():
        copy_first[1,](tensor, target)
    with pytest.warns(match='tag "a"'), pytest.raises(TypeError):
        kernel[1, 1, 1](tensor, target)
    tms.resume_async()
    copy_first[1,](tensor[-16:], target)
    assert same(target, source[-16:-15])


def test_only_what_a_pause_has_taken_is_refused(device):
    source = noise(20 * MIB)
    first, second = (tagged(source, device) for _ in range(2))
    mapped = tagged(source, device, "mapped", backup="mapped", retain=False)
    tms.pause("a", nbytes=MIB)
    tms.pause("mapped")
    assert all(same(tensor, source) for tensor in (first, mapped, tagged(source, device)))
    with refused():
        same(second, source)


def test_a_failed_pause_leaves_nothing_refused(device, tmp_path):
    tensor = tagged(source := noise(MIB), device, backup="disk")
    tms.configure(disk_backup_dir=tmp_path / "missing")
    with pytest.raises(RuntimeError, match="missing"):
        tms.pause()
    assert same(tensor, source)


def test_a_storage_that_is_freed_while_paused_can_be_used_again(device):
    tms.adopt(tensor := noise(MIB).to(device), "a")
    tms.pause()
    tensor.untyped_storage().resize_(0)
    tensor.untyped_storage().resize_(MIB)
    assert same(tensor.copy_(source := noise(MIB)), source)


def test_a_refused_resize_leaves_the_shape(device):
    tensor = tagged(source := noise(1024), device)
    tms.pause()
    with refused():
        tensor.resize_(64 * MIB)
    tms.resume()
    assert same(tensor, source)


def test_a_forked_child_is_refused_too():
    (tensor := tagged(noise(MIB), "cpu")).numpy()
    tms.pause()
    if (child := os.fork()) == 0:
        with refused():
            tensor[0].item()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def profiles(options):
    paused, offloaded = (nn.Linear(512, 512).requires_grad_(False) for _ in range(2))
    tms.adopt(paused, "a")
    tms.offload(offloaded, 4 * MIB, device="cpu")
    with torch.profiler.profile(**options) as profile:
        tms.pause("a")
        with refused():
            paused(torch.ones(512))
        tms.overlap(paused)
        offloaded(paused(torch.ones(512)))
    assert sum(event.name == "aten::linear" for event in profile.events()) == 3


@pytest.mark.parametrize("option", ["with_stack", "record_shapes"])
def test_the_profiler_may_look_at_sealed_tensors(option):
    call(profiles, {option: True}, cuda=False, KINETO_LOG_LEVEL="99")


@pytest.mark.parametrize("is_queued", [False, True])
def test_a_tag_is_refused_as_soon_as_its_swap_has_been_asked_for(device, is_queued):
    leaving, _arriving = (tagged(noise(32 * MIB), device, tag) for tag in "ab")
    tms.pause("b")
    tms.resume_async("b" if is_queued else [])
    tms.swap_async(pause="a", resume="b")
    with refused():
        leaving.data_ptr()


@pytest.mark.parametrize("backup", ["auto", "disk"])
def test_each_thread_waits_for_what_is_arriving(device, backup):
    sources = [noise(12 * MIB) for _ in range(6)]
    tensors = [tagged(source, device, backup=backup) for source in sources]
    with ThreadPoolExecutor(3) as pool:
        for _ in range(3):
            tms.pause()
            tms.resume_async()
            assert all(pool.map(same, tensors[::-1], sources[::-1]))


def test_an_op_waits_for_another_thread_s_resume(device):
    tensor = tagged(source := noise(64 * MIB), device, backup="disk")
    tms.pause()
    (resumer := threading.Thread(target=tms.resume)).start()
    while not tms.stats("a")["resident_bytes"]:
        pass
    assert same(tensor, source)
    resumer.join()


def test_an_address_waits_for_what_is_arriving():
    tensors = [tagged(source := noise(12 * MIB), "cpu") for _ in range(8)]
    tms.pause()
    tms.resume_async()
    assert ctypes.string_at(tensors[-1].data_ptr(), source.nbytes) == source.numpy().tobytes()


@pytest.mark.filterwarnings("ignore:tms. in the background")
def test_an_op_raises_the_failure_of_the_resume_that_it_waits_for(device, tmp_path):
    tms.save({"weight": noise(64 * MIB)}, file := tmp_path / "model.safetensors")
    weight = tms.load(file, "a", device=device, paused=True)["weight"]
    file.write_bytes(b"")
    tms.resume_async()
    with pytest.raises(RuntimeError, match=r'"a".*(model\.safetensors|is paused)'):
        weight.to("cpu", copy=True)


def test_a_replay_is_refused_while_its_graph_s_memory_is_paused():
    source = noise(MIB)
    static, _unused = (tagged(source, "cuda", tag) for tag in "ab")
    with torch.cuda.graph(plain := torch.cuda.CUDAGraph()):
        out = static.clone()
    with tms.graph(pausable := torch.cuda.CUDAGraph(), tag="pool"):
        _second = out.clone()
    tms.pause("b")
    plain.replay()
    for tag, graph in ("a", plain), ("pool", pausable):
        tms.pause(tag)
        with refused(tag):
            graph.replay()
    out.copy_(noise(MIB))
    tms.resume_async("a")
    plain.replay()
    assert same(out, source)


@pytest.mark.gpu
def test_a_replay_of_compiled_code_is_refused():
    model = nn.Sequential(nn.Embedding(64, 32), nn.LayerNorm(32)).cuda().requires_grad_(False)
    tms.adopt(model, "a")
    run, ids = torch.compile(model, mode="reduce-overhead"), torch.arange(8, device="cuda")
    expected = [run(ids).clone() for _ in range(3)][-1]
    tms.pause()
    with refused():
        run(ids)
    tms.resume()
    assert torch.equal(run(ids), expected)
