"""Whole models, generating and training."""

import os

import pytest
import torch

import tms
from machine import HAS_GPU, MIB, rss
from tensors import noise, tagged, used


def test_llama_gives_the_same_logits_after_every_cycle(compute):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=4096,
        hidden_size=256,
        intermediate_size=1024,
        num_hidden_layers=4,
        num_attention_heads=4,
    )
    tokens = torch.randint(4096, (2, 24), device=compute)
    with tms.region("weights", backup="host", retain=True, device=compute), torch.device(compute):
        model = transformers.LlamaForCausalLM(config).to(torch.bfloat16).eval()
    cache = transformers.StaticCache(config=config, max_cache_len=64)
    with tms.region("kv_cache", backup=None, device=compute):
        cache.early_initialization(2, 4, 64, torch.bfloat16, torch.device(compute))

    @torch.no_grad()
    def logits():
        cache.reset()
        model(tokens[:, :-1], past_key_values=cache)
        return model(tokens[:, -1:], past_key_values=cache).logits

    expected = logits()
    assert tms.tag_of(cache.layers[0].keys) == "kv_cache"
    for _ in range(20):
        with tms.guard():
            tms.pause()
        assert tms.stats()["resident_bytes"] == tms.stats("kv_cache")["host_bytes"] == 0
        tms.resume()
        assert torch.equal(logits(), expected)


def train(device, interrupt):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(256, 1024), torch.nn.GELU(), torch.nn.Dropout()]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(1024, 256)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    losses = []
    for _ in range(5):
        loss = model(torch.randn(64, 256, device=device)).square().mean()
        interrupt()
        loss.backward()
        interrupt()
        optimizer.step()
        gradient = model[0].weight.grad
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, [tms.tag_of(t) for t in (gradient, optimizer.state[model[0].weight]["exp_avg"])]


def test_a_trainer_pauses_in_the_middle_of_a_step(compute):
    def cycle():
        tms.pause()
        assert tms.stats()["resident_bytes"] == 0
        tms.resume()

    expected, _ = train(compute, lambda: None)
    tms.capture_all("trainer", backup="host", device=compute)
    assert train(compute, cycle) == (expected, ["trainer", "trainer"])


def test_backward_leaves_a_plain_region_only_on_cuda(compute):
    with tms.region("a", device=compute):
        _, tags = train(compute, lambda: None)
    assert tags == ["a" if compute == "cpu" else None, "a"]


@pytest.mark.alone
def test_many_cycles_leave_memory_and_descriptors_flat(device):
    tensors = [
        tagged(noise(64 << 10), device, str(n), backup=backup, retain=retain)
        for n, (backup, retain) in enumerate([(None, 0), ("host", 0), ("host", 1), ("disk", 0)])
    ]

    def cycles(count):
        for _ in range(count):
            tms.pause()
            tms.resume()
        return used(device), rss(), len(os.listdir("/proc/self/fd"))  # noqa: PTH208

    before = cycles(20)
    after = cycles(1000 if HAS_GPU or device == "cpu" else 100)
    assert after[0] - before[0] < 2 * MIB
    assert after[1] - before[1] < 4 * MIB
    assert after[2] == before[2]
    assert tms.stats()["live_bytes"] == sum(tensor.nbytes for tensor in tensors)
