"""Real architectures in less memory than their weights take."""

import copy
import ctypes
import gc
import io
import threading

import pytest
import torch

import architectures
import tms
from architectures import WORDS, answer
from machine import MIB, rss

BUDGET = 16 * MIB


def decoder(**options):
    """34 MiB, in matrices of 1 and 1.5 MiB."""
    sizes = {"hidden_size": 512, "intermediate_size": 768, "num_hidden_layers": 4}
    return architectures.decoder(**sizes | options)


def tied():
    return decoder(tie_word_embeddings=True, vocab_size=1024)


def experts(implementation="grouped_mm"):
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 6}
    config = MixtralConfig(vocab_size=WORDS, experts_implementation=implementation, **sizes)
    return MixtralForCausalLM(config).eval()


def experts_one_by_one():
    return experts("eager")


def diffusion():
    return architectures.diffusion(width=192)


def tokens(device):
    return torch.randint(WORDS, (1, 12), generator=torch.Generator().manual_seed(0)).to(device)


def offloaded(build, device, budget=BUDGET):
    """A model that has never been whole on the device, its handle, and a whole twin."""
    model = build()
    twin = copy.deepcopy(model).to(device)
    handle = tms.offload(model, budget, device=device)
    assert handle.stats()["streamed_bytes"] > 0
    return model, handle, twin


@pytest.mark.parametrize("build", [tied, experts, experts_one_by_one, diffusion])
def test_the_answer_is_the_same_within_the_budget(build, compute):
    model, handle, twin = offloaded(build, compute)
    expected = answer(twin)
    for _ in range(3):
        assert torch.equal(answer(model), expected)
    assert tms.stats(handle.tag)["peak_resident_bytes"] <= BUDGET
    assert tms.coverage(model).untagged == {}


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_gives_the_same_tokens_and_foresees_its_weights(cache, compute):
    model, handle, twin = offloaded(tied, compute)
    options = {"max_new_tokens": 6, "do_sample": False, "cache_implementation": cache}
    expected = twin.generate(tokens(compute), disable_compile=True, **options)
    assert model.get_compiled_call(None) == model.__call__ != twin.get_compiled_call(None)
    assert torch.equal(model.generate(tokens(compute), **options), expected)
    before = handle.stats()
    assert torch.equal(model.generate(tokens(compute), **options), expected)
    assert handle.stats()["misses"] == before["misses"] < before["loads"] < handle.stats()["loads"]


@pytest.mark.parametrize("checkpoints", [False, True])
def test_lora_trains_on_an_offloaded_base(checkpoints, compute):
    model, _, twin = offloaded(lambda: architectures.with_lora(decoder()), compute)
    losses = []
    for each in model, twin:
        if checkpoints:
            each.gradient_checkpointing_enable({"use_reentrant": False})
        optimizer = torch.optim.SGD(
            [weight for weight in each.train().parameters() if weight.requires_grad], lr=1e-4
        )
        for _ in range(3):
            loss = each(tokens(compute), labels=tokens(compute)).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    assert losses[:3] == losses[3:]
    assert losses[2] < losses[0]


def test_one_op_may_take_many_weights(compute):
    def build():
        layer = torch.nn.TransformerEncoderLayer(512, 8, 1024, batch_first=True)
        return torch.nn.TransformerEncoder(layer, 4, enable_nested_tensor=False).eval()

    model, handle, twin = offloaded(build, compute)
    batch = torch.randn(2, 8, 512, device=compute)
    with torch.no_grad():
        assert torch.equal(model(batch), twin(batch))
        assert handle.stats()["ring_bytes"] >= 6 * MIB
        with pytest.raises(ValueError, match="too small for the weights of one op"):
            torch._foreach_norm(list(model.parameters()))
        assert torch.equal(model(batch), twin(batch))


def test_threads_share_an_offload(compute):
    model, _, twin = offloaded(decoder, compute)
    expected, results = answer(twin), []

    def serve():
        results.extend(torch.equal(answer(model), expected) for _ in range(3))

    threads = [threading.Thread(target=serve) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True] * 9


@pytest.mark.gpu
def test_a_decode_step_replays_as_a_graph():
    from transformers import StaticCache

    @torch.no_grad()
    def decode(model):
        cache, graph = StaticCache(model.config, max_cache_len=32), torch.cuda.CUDAGraph()
        token = model(tokens("cuda"), past_key_values=cache).logits[:, -1:].argmax(-1)
        with torch.cuda.graph(graph):
            logits = model(token, past_key_values=cache).logits
        for _ in range(4):
            graph.replay()
            token.copy_(logits.argmax(-1))
        return logits.clone()

    model, _, twin = offloaded(tied, "cuda")
    assert torch.equal(decode(model), decode(twin))


def test_copies_and_checkpoints_have_the_right_bytes(compute, tmp_path):
    model, _, twin = offloaded(tied, compute)
    expected, file = answer(twin), io.BytesIO()
    torch.save(model.state_dict(), file)
    model.save_pretrained(tmp_path)
    saved, copied = tied().to(compute), tied().to(compute)
    saved.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    tms.copy_state(model, copied)
    loaded = type(model).from_pretrained(tmp_path).to(compute)
    for each in saved, copied, loaded, copy.deepcopy(model):
        assert torch.equal(answer(each), expected)


def test_a_paused_offload_refuses_or_wakes(compute):
    model, handle, twin = offloaded(decoder, compute)
    tms.pause(handle.tag)
    assert tms.stats(handle.tag)["resident_bytes"] == 0
    with pytest.raises(RuntimeError, match="the tag is paused; resume it first"):
        model.model.layers[0].mlp.up_proj.weight.sum()
    tms.overlap(model)
    assert torch.equal(answer(model), answer(twin))


def test_a_residency_takes_turns_among_offloads(compute):
    models = [offloaded(decoder, compute) for _ in range(2)]
    with tms.Residency(BUDGET + MIB, device=compute) as residency:
        for model, handle, twin in models * 2:
            with residency.use(handle.tag):
                assert torch.equal(answer(model), answer(twin))
        assert residency.stats()["evictions"] >= 3


def test_a_model_in_a_paused_tag_is_offloaded_from_its_backup(compute):
    model = decoder().to(compute)
    expected = answer(model)
    tms.adopt(model, "model", backup="disk")
    tms.pause("model")
    tms.reset_peak_stats()
    assert tms.offload(model, BUDGET, device=compute).tag == "model"
    assert torch.equal(answer(model), expected)
    assert not tms.is_paused("model")
    assert tms.stats("model")["peak_resident_bytes"] <= BUDGET


def test_resize_and_remove_keep_the_answer(compute):
    model, handle, twin = offloaded(tied, compute)
    addresses = [weight.data_ptr() for weight in model.parameters()]
    for budget in 60 * MIB, 14 * MIB, 30 * MIB:
        handle.resize(budget)
        assert torch.equal(answer(model), answer(twin))
        assert tms.stats(handle.tag)["resident_bytes"] == handle.stats()["device_bytes"] <= budget
    assert [weight.data_ptr() for weight in model.parameters()] == addresses
    handle.remove()
    assert torch.equal(answer(model), answer(twin))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert "get_compiled_call" not in vars(type(model))
    model.load_state_dict(twin.state_dict())
    assert tms.coverage(model).untagged == {}


def test_on_the_cpu_the_budget_is_ram():
    # By default glibc keeps some of autocast's copies after they are freed.
    m_mmap_threshold = -3
    ctypes.CDLL(None).mallopt(m_mmap_threshold, MIB)
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 4096) for _ in range(8)))
    before = rss()
    tms.offload(model, 80 * MIB, device="cpu")
    with torch.no_grad(), torch.autocast("cpu"):
        for layer in list(model) * 2:
            layer(torch.ones(2048))
        assert rss() - before < (80 - 256 + 64) * MIB


def test_deleting_the_model_frees_everything(device):
    model = decoder()
    handle = tms.offload(model, BUDGET, device=device)
    gc.disable()
    del model
    held = tms.stats(handle.tag)
    assert [held[f"{kind}_bytes"] for kind in ("live", "host", "disk")] == [0, 0, 0]
    assert held["resident_bytes"] <= 2 * MIB
    with pytest.raises(RuntimeError, match="its weights have been deleted"):
        handle.stats()
    tms.remove(handle.tag)


def test_a_second_offload_of_the_whole_model_changes_the_budget():
    model, handle, twin = offloaded(decoder, "cpu")
    with pytest.raises(ValueError, match="offloaded already"):
        tms.offload(model.model.layers[0], 2 * BUDGET)
    assert tms.offload(model, 2 * BUDGET).stats()["budget_bytes"] == 2 * BUDGET
    assert handle.stats()["budget_bytes"] == 2 * BUDGET
    assert torch.equal(answer(model), answer(twin))
