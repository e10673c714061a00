"""Ops that select rows of an offloaded weight load only those."""

import copy

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import tms
from machine import MIB

EXPERTS, WIDTH = 16, 384
ROW = 2 * WIDTH * WIDTH
WAYS = "eager", "batched_mm", "grouped_mm"
ROWS_OF_A_STEP = 16, 17
"""Two experts from each of eight stacks, and the embedding's row unless that is resident."""


def stacks(device):
    """One of six offloaded stacks of 4.5 MiB, its whole twin, and the handle."""
    twins = [(torch.randn(EXPERTS, WIDTH, WIDTH) * 0.02).bfloat16() for _ in range(6)]
    tensors = [twin.clone() for twin in twins]
    handle = tms.offload(tensors, 16 * MIB, device=device)
    return tensors, twins[0].to(device), handle


def rows_loaded(handle):
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return handle.stats()["row_hits"] + handle.stats()["row_misses"]


def ints(stack, *values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=stack.device)


def inputs(stack):
    return torch.linspace(-1, 1, 8 * WIDTH, device=stack.device).view(8, WIDTH).bfloat16()


def grouped(stack):
    ends = ints(stack, *[0] * 5, *[3] * 9, 8, 8, dtype=torch.int32)
    return functional.grouped_mm(inputs(stack), stack.transpose(1, 2), offs=ends)


class SumsEveryRow(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return args[0].sum(0) if op is torch.ops.aten.index.Tensor else op(*args, **kwargs or {})


def under_a_mode(stack):
    picks = ints(stack, 9)
    with SumsEveryRow():
        return stack[picks]


READS = {
    "index": (3, lambda stack: stack[ints(stack, 9, -1, 2, 9)]),
    "32 bits": (2, lambda stack: stack[ints(stack, 7, -9, 12, dtype=torch.int32)]),
    "two indices": (2, lambda stack: stack[ints(stack, 9, 11), ints(stack, 5, 300)]),
    "a view": (2, lambda stack: stack[5::2, 7:][ints(stack, [0], [-1])]),
    "index_select": (2, lambda stack: stack.index_select(0, ints(stack, 14, 8))),
    "embedding": (
        2,
        lambda stack: functional.embedding(ints(stack, 400, 6000), stack.flatten(0, 1)),
    ),
    "select": (1, lambda stack: functional.linear(inputs(stack), stack[11])),
    "a slice": (2, lambda stack: inputs(stack) @ stack[11:13]),
    "grouped_mm": (2, grouped),
    "a mask": (0, lambda stack: stack[torch.arange(EXPERTS, device=stack.device) > 12]),
    "another dimension": (0, lambda stack: stack[:, ints(stack, 9)]),
    "columns": (0, lambda stack: stack.index_select(2, ints(stack, 9))),
    "indices with gaps": (0, lambda stack: stack[ints(stack, 9, 0, 13)[::2]]),
    "no indices": (0, lambda stack: stack[ints(stack)]),
    "many indices": (0, lambda stack: stack[ints(stack, *range(EXPERTS)).repeat(3)]),
    "two rows as arguments": (0, lambda stack: stack[9] @ stack[13]),
    "beyond the view": (0, lambda stack: torch.as_strided_copy(stack[0], [4], [ROW])),
    "a mode": (0, under_a_mode),
}


def test_an_op_gets_the_rows_that_it_selects_or_else_all(compute):
    tensors, twin, handle = stacks(compute)
    for name, (rows, read) in READS.items():
        # A new working set has only the first rows in its caches, and other bytes in its ring.
        for other in tensors[1:3]:
            other.clone()
        for _ in range(8):
            tensors[0][ints(twin, 0)]
        before = rows_loaded(handle)
        assert torch.equal(read(tensors[0]), read(twin)), name
        assert rows_loaded(handle) - before == rows, name


def test_an_index_beyond_the_rows_raises_as_it_does_without_tms():
    tensors, twin, _ = stacks("cpu")
    for index in EXPERTS, -EXPERTS - 1, 1 << 40:
        with pytest.raises(IndexError, match="out of bounds"):
            tensors[0][ints(twin, 3, index)]
    assert torch.equal(tensors[0][ints(twin, 3)], twin[3:4])


def test_a_write_to_one_row_keeps_the_others_and_reaches_the_cache(compute):
    twins = [torch.randn(EXPERTS, WIDTH, WIDTH).bfloat16().to(compute) for _ in range(8)]
    tensors = [twin.clone() for twin in twins]
    tms.offload(tensors, 24 * MIB, device=compute)
    picks = ints(twins[0], 9, 10)
    for value in range(2):
        for _ in range(3):
            assert all(torch.equal(a[picks], b[picks]) for a, b in zip(tensors, twins, strict=True))
        tensors[0][9].copy_(twins[0][9].fill_(value))
    assert torch.equal(tensors[0], twins[0])


def test_a_graph_loads_its_row_again_after_eager_ops_and_a_pause():
    tensors, twin, handle = stacks("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        row = tensors[0][13].clone()
    for turn in range(3):
        graph.replay()
        assert torch.equal(row.cpu(), twin[13].cpu())
        assert torch.equal(tensors[0].cpu(), twin.cpu())
        for index in range(7, 12):
            assert torch.equal(tensors[0][index].cpu(), twin[index].cpu())
        if turn == 1:
            tms.pause(handle.tag)
            tms.resume(handle.tag)
    assert rows_loaded(handle) == 18


def test_a_whole_read_after_the_last_graph_waits_for_the_row_loads_before_it():
    tensors, twin, handle = stacks("cuda")
    handle.resize(20 * MIB)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tensors[1][3].clone()
    tensors[0][14].clone()
    del graph
    assert torch.equal(tensors[0].clone().cpu(), twin.cpu())


def test_slices_are_cheap_again_soon_after_a_write():
    tensors, _, handle = stacks("cpu")
    tensors[0].mul_(2)
    before = handle.stats()["bytes_copied"]
    for index in range(48):
        tensors[index % 6][index % EXPERTS].clone()
    assert handle.stats()["bytes_copied"] - before < 48 * MIB


def mixture(way, device):
    """An offloaded model with 48 MiB of experts, its whole twin, and the handle."""
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    sizes = {"hidden_size": 256, "moe_intermediate_size": 512, "num_hidden_layers": 4}
    counts = {"num_experts": 16, "num_experts_per_tok": 2, "num_attention_heads": 4}
    config = Qwen3MoeConfig(vocab_size=512, experts_implementation=way, **sizes, **counts)
    model = Qwen3MoeForCausalLM(config).bfloat16().eval()
    twin = copy.deepcopy(model).to(device)
    return model, twin, tms.offload(model, 28 * MIB, device=device)


@pytest.mark.parametrize("way", WAYS)
@torch.no_grad()
def test_a_step_of_a_mixture_loads_only_its_experts(way, compute):
    model, twin, handle = mixture(way, compute)
    for length in 24, 1, 1, 1, 24, 1, 1:
        before = rows_loaded(handle), handle.stats()["bytes_copied"]
        tokens = torch.randint(512, (1, length)).to(compute)
        assert torch.equal(model(tokens).logits, twin(tokens).logits)
    assert rows_loaded(handle) - before[0] in ROWS_OF_A_STEP
    assert handle.stats()["bytes_copied"] - before[1] <= 9 * MIB
    assert handle.stats()["device_bytes"] <= 28 * MIB


@pytest.mark.parametrize("way", WAYS)
def test_gradients_pass_through_frozen_experts(way, compute):
    model, twin, _ = mixture(way, compute)
    start = torch.randn(1, 2, 256).bfloat16().to(compute).requires_grad_()
    losses = [own.requires_grad_(False)(inputs_embeds=start).logits.sum() for own in (model, twin)]
    assert torch.equal(*(torch.autograd.grad(loss, start)[0] for loss in losses))


@pytest.mark.gpu
@pytest.mark.parametrize("way", WAYS[1:])
@torch.no_grad()
def test_a_replay_follows_the_router(way):
    from transformers import StaticCache

    model, twin, handle = mixture(way, "cuda")
    own, other = (StaticCache(model.config, max_cache_len=32) for _ in range(2))
    token = torch.zeros(1, 1, dtype=torch.int64, device="cuda")
    for _ in range(3):
        model(token, past_key_values=own), twin(token, past_key_values=other)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = model(token, past_key_values=own).logits
    before = rows_loaded(handle)
    for step in range(20):
        token.fill_(step * 7)
        graph.replay()
        assert torch.equal(logits, twin(token, past_key_values=other).logits)
    assert (rows_loaded(handle) - before) / 20 in ROWS_OF_A_STEP
