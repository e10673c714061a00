"""A pause frees what an adopted module holds now, and `adopt` leaves no array dangling."""

import gc
import io
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import tms
from machine import MIB, require_torchscript, rss
from tensors import noise, same, tagged

SIZE = 4 * 1024 * 1024


def layer(device="cpu"):
    return nn.Linear(1024, 1024, bias=False).to(device)


def swap(tag):
    with tms.region("other", device="cpu"):
        _other = torch.ones(1)
    return tms.swap(pause=tag, resume="other")


@pytest.mark.parametrize("switch", [tms.pause, swap])
@pytest.mark.parametrize("backup", ["auto", None])
def test_a_pause_frees_a_module_that_was_cast(switch, backup, compute):
    tms.adopt(model := nn.Sequential(layer(compute)), "a", backup=backup)
    _old = model.state_dict()
    expected = model.half()[0].weight.detach().clone()
    assert switch("a").bytes == SIZE + SIZE // 2
    assert tms.stats("a")["resident_bytes"] == 0
    tms.resume("a")
    assert torch.equal(model[0].weight, expected)


def test_a_module_is_followed_after_its_wrapper_has_gone():
    tms.adopt(nn.Sequential(model := layer()), "a")
    model.half()
    assert tms.pause().bytes == SIZE // 2


def test_a_pause_frees_sparse_gradients():
    tms.adopt(model := nn.Embedding(1024, 1024, sparse=True), "a")
    (model(torch.arange(1024)) * 2).sum().backward()
    assert tms.pause().bytes >= 2 * SIZE


def test_a_residency_says_that_it_does_not_free_strays():
    tms.adopt(model := layer(), "a")
    model.half()
    with pytest.warns(UserWarning, match="does not free 2.0 MiB.*adopt the module again"):
        tms.Residency(1e9, device="cpu").use("a")


def test_a_part_on_the_meta_device_does_not_stop_a_pause():
    tms.adopt(model := nn.Sequential(layer(), layer()), "a")
    model[0].to("meta")
    assert tms.pause().bytes >= SIZE


def test_a_pause_frees_new_parts_and_gradients(compute):
    tms.adopt(model := nn.Sequential(layer(compute)), "a")
    tms.adopt(elsewhere := layer(compute), "b")
    model.extend([layer(compute), elsewhere])
    model(torch.ones(1024, device=compute)).sum().backward()
    expected = [weight.grad.clone() for weight in model.parameters()]
    assert [tms.pause(tag).bytes for tag in "ab"] == [4 * SIZE, 2 * SIZE]
    tms.resume()
    assert all(map(torch.equal, (weight.grad for weight in model.parameters()), expected))


@pytest.mark.gpu
def test_a_pause_frees_an_rnn_that_cudnn_has_flattened(tmp_path):
    trained, inputs = nn.GRU(512, 512, 2).cuda(), torch.randn(4, 2, 512, device="cuda")
    tms.save(trained, tmp_path)
    tms.load(tmp_path, "a", into=(model := nn.GRU(512, 512, 2, device="meta")))
    with torch.no_grad():
        expected = model(inputs)[0]
        assert tms.pause().bytes >= sum(weight.nbytes for weight in model.parameters())
        tms.resume()
        assert torch.equal(model(inputs)[0], expected)
    assert not tms.coverage(model).untagged


def test_a_pause_moves_nothing_that_a_graph_may_use():
    tms.adopt(model := layer("cuda"), "a")
    model.weight.data = model.weight.detach().clone()
    address = model.weight.data_ptr()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        model.weight.detach().clone()
    with pytest.warns(UserWarning, match="does not free 4.0 MiB.*a CUDA graph"):
        tms.pause()
    assert model.weight.data_ptr() == address


def test_a_pause_says_once_that_shared_memory_stays():
    tms.adopt(model := layer(), "a")
    model.share_memory()
    with pytest.warns(UserWarning, match='tag "a" does not free 4.0 MiB.*another process'):
        tms.pause()
    warnings.simplefilter("error")
    tms.pause()


def test_a_leased_tag_s_strays_stay_where_they_are():
    tms.adopt(model := layer(), "a")
    with tms.Residency(1e9, device="cpu") as residency, residency.use("a"):
        address = model.double().weight.data_ptr()
        for switch in tms.pause, swap:
            with pytest.raises(RuntimeError, match="leased"):
                switch("a")
    assert model.weight.data_ptr() == address


def test_the_ram_of_small_tensors_goes_back_to_the_system():
    before = rss()
    tensors, _fences = zip(*((torch.ones(25_000), torch.ones(8)) for _ in range(2000)), strict=True)
    tms.adopt(tensors, "a")
    tms.pause()
    assert rss() - before < 60 * MIB


def loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    ("make", "export"),
    [
        (torch.clone, np.from_dlpack),
        (torch.clone, lambda tensor: np.from_dlpack(tensor[1:])),
        (nn.Parameter, lambda tensor: np.from_dlpack(tensor.detach())),
        (nn.Parameter, lambda tensor: torch.from_dlpack(torch.utils.dlpack.to_dlpack(tensor))),
        (loaded, np.from_dlpack),
        (loaded, lambda tensor: tensor.numpy()),
    ],
)
def test_an_array_stays_valid_and_its_memory_goes_with_it(make, export):
    tensor = make(torch.full((16 * MIB,), 3.0))
    array = export(tensor)
    tms.adopt(tensor, "a")
    tms.pause()
    assert (array == 3).all()
    before = rss()
    del array
    tms.empty_cache()
    assert before - rss() > 60 * MIB


def test_a_capsule_on_a_gpu_stays_valid():
    tensor = (source := noise(32 * MIB)).cuda()
    capsule = torch.utils.dlpack.to_dlpack(tensor)
    tms.adopt(tensor, "a")
    _reuse = tagged(noise(32 * MIB), "cuda", "b")
    assert same(torch.from_dlpack(capsule), source)


@pytest.mark.parametrize("holder", ["state_dict", "views", "gradients", "graph", "script"])
def test_ordinary_references_keep_no_old_memory(holder):
    model = nn.Linear(4096, 4096).requires_grad_(holder == "gradients")
    inputs = torch.ones(4096, requires_grad=True)
    if holder == "script":
        require_torchscript()
        model = torch.jit.script(model)
    _held = {
        "state_dict": model.state_dict,
        "views": lambda: model.weight.chunk(2),
        "gradients": lambda: model(inputs).sum().backward(),
    }.get(holder, lambda: model(inputs))()
    gc.collect()
    before = rss()
    tms.adopt(model, "a")
    assert rss() - before < 32 * MIB
