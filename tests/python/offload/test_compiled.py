"""Compiled code runs on offloaded weights, and gives what it gives on resident ones."""

import copy
import logging

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import architectures
import tms
from architectures import answer
from machine import HAS_GPU, MIB

BUDGET = 24 * MIB


@pytest.fixture(autouse=True)
def hide_the_fake(monkeypatch):
    """Inductor would start Triton, which cannot run on the fake."""
    if not HAS_GPU:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def decoder():
    """Six blocks of 6.25 MiB."""
    sizes = {"hidden_size": 512, "intermediate_size": 384, "num_hidden_layers": 6}
    return architectures.decoder(use_cache=False, **sizes)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(512, 1024), nn.Linear(1024, 512)
        self.gate = nn.Parameter(torch.randn(128, 512))

    def forward(self, x):
        return x + self.down(self.up(x).relu()) * self.gate


def blocks():
    return nn.Sequential(*(Block() for _ in range(8))).requires_grad_(False)


def compile_each(parts, **options):
    for part in parts:
        part.compile(fullgraph=True, **options)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_blocks_compile_whole_and_their_weights_are_foreseen(backend, compute, caplog):
    twin = copy.deepcopy(model := blocks()).to(compute)
    handle = tms.offload(model, BUDGET, device=compute)
    x = torch.randn(128, 512, device=compute, requires_grad=True)

    def step(each):
        y = each(x)
        return y, *torch.autograd.grad(y.square().sum(), x)

    compile_each([*model, *twin], backend=backend)
    expected = step(twin)
    for _ in range(4):
        misses = handle.stats()["misses"]
        assert all(map(torch.equal, step(model), expected))
    assert handle.stats()["misses"] == misses
    assert handle.stats()["streamed_bytes"] > 0
    assert tms.stats(handle.tag)["peak_resident_bytes"] <= BUDGET
    assert not counters["graph_break"]
    assert all(record.levelno < logging.WARNING for record in caplog.records)

    tms.pause(handle.tag)
    with pytest.raises(RuntimeError, match="the tag is paused"):
        model(x)
    tms.resume(handle.tag)
    handle.remove()
    assert all(map(torch.equal, step(model), expected))


def test_a_graph_ends_where_its_weights_would_not_fit(compute, caplog):
    twin = copy.deepcopy(model := decoder()).to(compute)
    handle = tms.offload(model, BUDGET, device=compute)
    with pytest.raises(Exception, match=r"has room for .* in one graph\. Compile the model"):
        answer(torch.compile(model, fullgraph=True, backend="aot_eager"))
    torch.compiler.reset()
    counters.clear()
    assert torch.equal(answer(torch.compile(model, backend="aot_eager")), answer(twin))
    assert counters["stats"]["unique_graphs"] < 20
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    handle.resize(4 * BUDGET)
    torch.compiler.reset()
    whole = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert torch.equal(answer(whole), answer(twin))


def test_what_compiled_code_writes_to_a_weight_lasts(compute):
    twin = copy.deepcopy(model := blocks()).to(compute)
    tms.offload(model, BUDGET, device=compute)
    torch.compile(lambda weight: weight.mul_(2))(model[0].gate)
    assert torch.equal(model[0].gate, twin[0].gate * 2)


@pytest.mark.gpu
def test_inductor_s_cuda_graphs_are_not_used_for_offloaded_weights():
    twin = copy.deepcopy(model := blocks()).cuda()
    tms.offload(model, BUDGET)
    compile_each(model, mode="reduce-overhead")
    for _ in range(4):
        x = torch.randn(128, 512, device="cuda")
        torch.testing.assert_close(model(x), twin(x), atol=1e-3, rtol=1e-3)


def test_a_compiled_backward_pass_keeps_no_cast_of_a_weight(compute):
    model = nn.Sequential(*(Block() for _ in range(8))).requires_grad_(False)
    twin = copy.deepcopy(model).to(compute)
    x = torch.randn(128, 512, device=compute, requires_grad=True)

    def step(blocks):
        torch.compiler.reset()
        for block in blocks:
            block.compile(fullgraph=True)
        saved = []
        with (
            torch.autocast(compute, torch.bfloat16),
            torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
        ):
            loss = blocks(x).sum()
        casts = [t for t in saved if t.dtype == torch.bfloat16 and t.numel() == 512 * 1024]
        return len(casts), torch.autograd.grad(loss, x)[0]

    casts, expected = step(twin)
    assert casts == 16
    tms.offload(model, BUDGET, device=compute)
    casts, gradient = step(model)
    assert casts == 0
    assert torch.equal(gradient, expected)
