"""tms leaves torch as it is for other tensors, and each patch goes with its last user."""

import copy
import ctypes
import gc
import sys
import threading

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode, fake_tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

import tms
from machine import MIB, run
from tensors import noise, tagged

WIDTH = 256


def snapshot():
    """Everything that tms ever patches, with the C functions behind two hooked methods."""
    owners = torch.Tensor, torch.UntypedStorage, torch.cuda.CUDAGraph, threading.Thread
    owners += nn.Module, nn.Parameter
    found = [dict(vars(owner)) for owner in (*owners, fake_tensor.FakeTensorConverter)]
    hooks = vars(torch.nn.modules.module)
    found += [dict(table) for name, table in hooks.items() if name.endswith("_registration_hooks")]
    found += [dict(sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks)]
    get_function = ctypes.pythonapi.PyCFunction_GetFunction
    get_function.restype, get_function.argtypes = ctypes.c_void_p, [ctypes.py_object]
    found += [get_function(torch.empty(0).data_ptr), get_function(torch._C._to_dlpack)]
    return [*found, list(torch.serialization._package_registry), threading.getprofile()]


def test_importing_patches_nothing():
    script = """
        import pathlib
        source = pathlib.Path(%r).read_text()
        exec(source[: source.index("import tms")])
        exec(source[source.index("def snapshot") : source.index("def test_")])
        before = snapshot()
        import tms
        print(snapshot() == before)
    """
    assert run(script % __file__, TMS_GUARD="1") == "True"


@pytest.mark.parametrize("ending", ["remove", "delete"])
def test_each_patch_goes_with_its_last_user(device, ending):
    before = snapshot()
    with tms.region("a", device=device, threads=True):
        model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8)))
        assert snapshot() != before
    handles = [tms.offload(model, 24 * MIB, tag="a", device=device), tms.overlap(model)]
    while ending == "remove" and handles:
        handles.pop().remove()
        assert "numpy" not in vars(torch.Tensor) or handles
    del model, handles
    gc.collect()
    tms.remove("a")
    assert snapshot() == before


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, how, x):
        return how(self, x)


def attend(block, x):
    hidden, bias = block.first(x).view(1, 2, -1, 16), block.second.weight
    return flex_attention(hidden, hidden, hidden, lambda score, b, h, q, k: score + bias[q, k])


def recompute(block, x):
    with torch.enable_grad():
        x = x.clone().requires_grad_()
        return torch.autograd.grad(checkpoint(block.first, x, use_reentrant=False).sum(), x)[0]


def fake(block, x):
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        shape = block.second(mode.from_tensor(x) @ mode.from_tensor(block.first.weight)).shape
    return torch.tensor(shape)


TRANSFORMS = {
    "cond": lambda block, x: torch.cond(x.sum() > 0, block.first, block.second, (x,)),
    "flex_attention": attend,
    "vmap": lambda block, x: torch.vmap(block.first)(x),
    "grad": lambda block, x: torch.func.grad(lambda x: block.first(x).sum())(x),
    "checkpoint": recompute,
    "compile": lambda block, x: torch.compile(block.first, backend="aot_eager")(x),
    "make_fx": lambda block, x: make_fx(block.first)(x)(x),
    "fake": fake,
}


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_torch_s_transforms_work_with_every_feature_on(name, compute):
    twin = Block().to(compute).requires_grad_(False)
    how, x = TRANSFORMS[name], torch.randn(16, WIDTH, device=compute)
    expected, woken, offloaded = twin(how, x), copy.deepcopy(twin), copy.deepcopy(twin)
    tms.adopt(woken, "woken")
    tms.offload(offloaded, 16 * MIB, device=compute)
    _other = tagged(noise(MIB), compute, "other")
    for model in woken, offloaded:
        tms.overlap(model)
    with tms.guard(), tms.region("scratch", device=compute, threads=True):
        for is_paused in False, True:
            tms.pause("other", *["woken", "offload"] * is_paused)
            for model in woken, offloaded, twin:
                torch.testing.assert_close(model(how, x), expected)


def test_a_model_that_wakes_itself_can_be_traced():
    tms.adopt(model := nn.Linear(WIDTH, WIDTH), "a")
    expected = model(x := torch.ones(WIDTH))
    tms.overlap(model)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert model(x).shape == expected.shape
    tms.pause()
    assert torch.equal(make_fx(model)(x)(x), expected)


def test_a_region_s_extent_does_not_depend_on_names():
    def batches():
        with tms.region("a", device="cpu"):
            while True:
                yield torch.ones(8)

    class Loader:
        def __enter__(self):
            self.batches = batches()
            return next(self.batches)

        def __exit__(self, *exception):
            self.batches.close()

    def begin(scope):
        scope.__enter__()

    def steps():
        begin(scope := tms.region("a", device="cpu"))
        yield torch.ones(8)
        scope.__exit__(None, None, None)

    with Loader() as inside:
        assert (tms.tag_of(inside), tms.tag_of(torch.ones(8))) == ("a", None)
    for inside in steps():
        assert (tms.tag_of(inside), tms.tag_of(torch.ones(8))) == ("a", None)
